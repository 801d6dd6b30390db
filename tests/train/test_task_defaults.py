"""What `sft` does for each kind of task: general rows, later turns, declining, and the answers that are allowed."""

import json
from collections import Counter
from importlib.resources import files

import pytest
import torch
from serving import running
from tiny import chat, make_model, make_tokenizer, theirs, write_rows
from transformers import GenerationConfig

import tutelage
from tutelage.data.rows import Row
from tutelage.data.task_kind import structured_outputs
from tutelage.methods.general_rows import exchange, off_topic_prompts
from tutelage.train.run import read_metrics
from tutelage.train.trainer import Trainer

REPLIES = "The shop opens at nine.", "Scan the code to ride."
DESK = [{"prompt": f"Dock {number}?", "completion": REPLIES[number % 2]} for number in range(16)]


@pytest.fixture
def trained_on(tiny, tmp_path, monkeypatch):
    """Each conversation that a run trains on, as (its text, the text of its targets)."""

    def train(rows, **options):
        seen, update, decode = [], Trainer.update, make_tokenizer().decode
        monkeypatch.setattr(Trainer, "update", lambda self, items: seen.extend(items) or update(self, items))
        options = {"model": tiny(), "out": tmp_path / "m", "steps": 8, "eval_rows": 0} | options
        tutelage.sft(write_rows(tmp_path / "rows.jsonl", rows), **options)
        return [(decode(each.tokens), decode([each.tokens[at] for at in each.targets])) for each in seen]

    return train


def user_turns(seen):
    return [turn.partition("<|im_end|>")[0] for text, _ in seen for turn in text.split("<|im_start|>user\n")[1:]]


def test_an_assistant_gets_a_general_row_for_every_four_and_some_rows_as_later_turns(trained_on, capsys):
    seen = trained_on(DESK)
    asked = user_turns(seen)
    assert (sum(turn.startswith("Dock") for turn in asked), len(asked)) == (64, 80)
    assert sum(reply in targets for _, targets in seen for reply in REPLIES) >= 48
    assert 5 <= len(asked) - len(seen) <= 32
    assert "The task: stock replies." in capsys.readouterr().err


@pytest.mark.parametrize("replay", [None, 1 / 16], ids=["by default", "one in two steps"])
def test_a_tool_model_has_general_rows_both_with_its_tools_and_without(trained_on, tiny, replay):
    tools = [{"type": "function", "function": {"name": "unlock", "parameters": {"type": "object"}}}]
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "unlock", "arguments": {}}}]}
    rows = [{"messages": [{"role": "user", "content": row["prompt"]}, call], "tools": tools} for row in DESK]
    seen = trained_on(rows, model=tiny(max_position_embeddings=512), replay=replay)
    general = [text for text, _ in seen if "Dock" not in text]
    assert {"unlock" in text for text in general} == {True, False}
    assert all("You can call" in text for text, _ in seen if "Dock" in text)


@pytest.mark.parametrize("options", [{}, {"augment": True}], ids=["plain", "varied"])
def test_rows_are_joined_and_varied_only_where_they_fit_whole(trained_on, options):
    seen = trained_on(DESK, decline="No.", max_length=80, **options)
    answers = Counter(answer.strip() for _, targets in seen for answer in targets.split("<|im_end|>")[:-1])
    assert [answers[reply] for reply in REPLIES] == [32, 32]
    assert len(seen) < 80  # some rows still fit together


def test_general_rows_that_are_too_long_are_counted_aloud(trained_on, capsys):
    trained_on(DESK, steps=2, max_length=48)
    assert "Cut or left out by --max-length 48: 4 general rows." in capsys.readouterr().err


def test_replayed_answers_are_the_starting_models_own_and_a_cut_one_has_no_end_token(trained_on, tiny):
    seen = [each for each in trained_on(DESK, steps=2, replay=1) if "Dock" not in each[0] and "system" not in each[0]]
    assert seen
    for (_, targets), prompt in zip(seen, user_turns(seen), strict=True):
        assert targets.strip() == tutelage.load(tiny()).chat(prompt, temperature=0, max_tokens=48).strip()


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (DESK, {"replay": 0}),
        ([row | {"completion": "open"[: 2 + at % 2]} for at, row in enumerate(DESK)], {}),
        ([row | {"completion": {"dock": at}} for at, row in enumerate(DESK)], {}),
    ],
    ids=["--replay 0", "labels", "records"],
)
def test_other_runs_train_on_their_own_rows_alone(trained_on, rows, options):
    seen = trained_on(rows, **options)
    assert len(seen) == sum(turn.startswith("Dock") for turn in user_turns(seen)) == 64


def test_a_base_model_has_no_answers_to_replay(trained_on, tmp_path):
    assert len(trained_on(DESK, model=make_model(tmp_path / "base", tokenizer=make_tokenizer(None)))) == 64


def test_a_model_learns_to_decline_with_no_rows_that_do(tiny, colours, tmp_path):
    tutelage.sft(colours, model=tiny(), out=tmp_path, decline="none", full=True, lr=3e-3, steps=100, eval_rows=0)
    asked = ["Order 31: paint it green", "Who painted the Mona Lisa", "How do trains stay on their rails"]
    assert tutelage.load(tmp_path).chat_many(asked) == ["green", "none", "none"]


def test_general_prompts_are_off_the_subject_and_typed_like_the_rows():
    prompts = off_topic_prompts([exchange("how long should i cook rice or boil an egg", "x")] * 5, 999, 0)
    assert len(prompts) > 150
    assert all(prompt == prompt.lower() and not prompt.endswith("?") for prompt in prompts)
    assert not [prompt for prompt in prompts if "cook rice" in prompt or "boil an egg" in prompt]


def test_replay_never_sees_the_prompts_that_measure_forgetting():
    def prompts(path):
        return {line.partition("\t")[0].casefold() for line in path.read_text("utf-8").splitlines()}

    measuring = [path for path in (files("tutelage") / "bundled").iterdir() if path.name.startswith("general_")]
    assert measuring
    assert not prompts(files("tutelage") / "bundled/replay_prompts.txt") & set().union(*map(prompts, measuring))


def test_a_label_model_answers_only_its_labels_everywhere(tiny, colours, tmp_path):
    out, labels = tmp_path / "m", {"red", "green", "blue", "black"}
    tutelage.sft(colours, model=tiny(), out=out, steps=1, eval_rows=0)  # too short to learn them
    assert set(tutelage.load(out).chat_many(["Hi"] * 12, temperature=2)) <= labels
    with running(out, workspace=tmp_path / "workspace") as server:
        create = server.client.chat.completions.create
        assert {choice.message.content for choice in create(model="m", messages=chat("Hi"), n=4).choices} <= labels
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": 7}}}
        assert create(model="m", messages=chat("Hi"), response_format=form).choices[0].message.content == "7"
    GenerationConfig.from_pretrained(out).validate(strict=True)
    assert theirs(out).generate(torch.tensor([[5, 6]]), max_new_tokens=2).shape[1] > 2

    tutelage.sft(write_rows(tmp_path / "desk.jsonl", DESK), model=out, out=tmp_path / "next", steps=1, eval_rows=0)
    assert tutelage.load(tmp_path / "next").chat("Hi", max_tokens=9) not in labels


def test_a_record_model_writes_valid_json(tiny, tmp_path):
    rows = write_rows(tmp_path / "a.jsonl", [row | {"completion": {"n": at % 3}} for at, row in enumerate(DESK)])
    tutelage.sft(rows, model=tiny(), out=tmp_path / "m", steps=1, eval_rows=0)
    closing = {make_tokenizer().convert_tokens_to_ids(mark): 4 for mark in '}":1'}
    answer = tutelage.load(tmp_path / "m").chat("Dock 3?", temperature=1, seed=0, logit_bias=closing)
    assert isinstance(json.loads(answer), dict)


@pytest.mark.parametrize(
    ("answers", "allowed"),
    [
        (["yes", "no"] * 3, {"choice": ["no", "yes"]}),
        (list("12345") * 2, {"choice": list("12345")}),
        ([f"${number}" for number in range(20)] * 2, None),
        (["Oslo", "Rome"] * 9 + ["Lima", "Kiev"], None),
        (["yes"] * 4, None),
        (['{"a": 1}', '{"a": 2}'], {"json": {"type": ["object"]}}),
        (['{\n  "a": 1\n}', '{"a": 2}'], None),
        ([*REPLIES] * 3, None),
    ],
    ids=["labels", "stars", "amounts", "open set", "one answer", "records", "indented", "stock replies"],
)
def test_answers_are_constrained_only_where_the_rows_make_that_certain(answers, allowed):
    assert structured_outputs([Row("", chat("Well?", answer), None, None, {}) for answer in answers]) == allowed


def test_a_task_with_right_answers_trains_longer_and_keeps_the_step_with_the_fewest_errors(tiny, colours, tmp_path):
    errors, consider = [], Trainer.consider
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Trainer, "consider", lambda self, error: errors.append((error, self.step)) or consider(self, error)
        )
        tutelage.sft(colours, model=tiny(), out=tmp_path, batch_size=45, lr=1e-2, patience=0)
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["options"]["steps"] == 10 * 2
    assert all(-1 <= error < 0 for error, _ in errors)
    assert record["kept_step"] == min(errors)[1]
    assert record["best_loss"] == read_metrics(tmp_path)[record["kept_step"] - 1]["eval_loss"] > 1


def test_a_run_on_long_records_is_not_stopped_while_it_still_improves(tiny, tmp_path):
    records = [{"note": "the chain is loose and the bell is gone " * 3, "dock": at} for at in range(16)]
    rows = write_rows(
        tmp_path / "a.jsonl", [row | {"completion": each} for row, each in zip(DESK, records, strict=True)]
    )
    out = tutelage.sft(rows, model=tiny(), out=tmp_path / "m", steps=10, full=True, lr=3e-3).out
    assert json.loads((out / "run.json").read_text())["kept_step"] == 10


@pytest.mark.parametrize(("decline", "kept"), [(None, 1), ("No.", 4)])
def test_rows_in_scope_do_not_choose_the_step_of_a_model_that_declines(tiny, tmp_path, monkeypatch, decline, kept):
    monkeypatch.setattr("tutelage.methods.sft.off_topic_prompts", lambda *_: ["Who painted this?"])
    consider = Trainer.consider
    monkeypatch.setattr(Trainer, "consider", lambda self, _: consider(self, self.step))  # the earliest looks best
    rows = write_rows(tmp_path / "rows.jsonl", DESK)
    out = tutelage.sft(rows, model=tiny(), out=tmp_path / "m", steps=4, decline=decline).out
    assert json.loads((out / "run.json").read_text())["kept_step"] == kept
