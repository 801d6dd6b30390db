import random

import pytest
from tiny import chat

from tutelage.console import Terminal
from tutelage.data.augment import with_typos
from tutelage.data.rows import Row
from tutelage.options import SftOptions
from tutelage.train.plan import Schedule, choose_rows


def rows_of(*prompts):
    return [Row(f"a:{line}", chat(prompt, f"Answer {line}"), None, None, {}) for line, prompt in enumerate(prompts)]


def prompts_of(rows):
    return {row.messages[0]["content"].lower().strip() for row in rows}


@pytest.mark.parametrize("seed", range(5))
def test_held_out_rows_share_no_prompt_with_training_and_none_is_lost(seed):
    rows = rows_of(*(form.format(n) for n in range(40) for form in ("Why {}?", "WHY {}? ", "why {}?")))
    train, held = choose_rows(rows, None, SftOptions(out="x", seed=seed))
    assert (len(train), len(held)) == (108, 12)
    assert not prompts_of(train) & prompts_of(held)


def test_a_training_row_that_is_in_the_eval_data_is_left_out_aloud(capsys):
    train, _ = choose_rows(rows_of("a", "b", "c"), rows_of("B"), SftOptions(out="x"), Terminal())
    assert prompts_of(train) == {"a", "c"}
    assert "Left out: 1 training row" in capsys.readouterr().err


def test_max_rows_samples_the_whole_file():
    train, _ = choose_rows(rows_of(*map(str, range(1000))), None, SftOptions(out="x", max_rows=50))
    assert len(train) == 50
    assert {int(prompt) // 250 for prompt in prompts_of(train)} == {0, 1, 2, 3}


def test_each_epoch_takes_every_row_once_in_a_new_order():
    schedule = Schedule(10, 0, SftOptions(out="x", steps=6, batch_size=4))
    first, second = ([i for step in steps for i in schedule.indices(step)] for steps in ([1, 2, 3], [4, 5, 6]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_typos_fall_only_on_the_users_ordinary_words():
    text = "Please refund order AB1234 to anna@example.com 谢谢 " * 30
    question, answer = with_typos(chat(text, text), random.Random(0))
    assert answer["content"] == text != question["content"]
    assert question["content"].count("AB1234 to anna@example.com 谢谢") == 30
