from concurrent.futures import ThreadPoolExecutor

import pytest
from tiny import chat

from tutelage.data.rows import Row
from tutelage.errors import UserError
from tutelage.rl import math_worker
from tutelage.rl.episodes import Episode
from tutelage.rl.rewards import Rewards


def paid(specs, answer, expected="7", **record):
    row = Row("a.csv:4", chat("Q"), None, None, record, expected=expected)
    return Rewards(specs if isinstance(specs, list) else [specs], [row]).checked([row], [Episode([], 0, answer)])[0]


@pytest.mark.parametrize("check", ["exact", "number"])
@pytest.mark.parametrize(
    "answer", ["", "17", "6 or 7", "7 or 6", "5, 6, 7", "6-7", "-7", "0.7", "7.5", "1/7", "7" * 5000]
)
def test_an_empty_wrong_or_hedged_answer_earns_nothing(check, answer):
    assert paid(check, answer) == 0


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("3 + 4 = 7.", "7"),
        ("She has 3 and buys 4.\nSo she has $7.00 in all", "3 + 4 = <<3+4=7>>7\n#### 7"),
        ("#### 1,200\nThat took 2 steps", "1200"),
        ("So \\boxed{-3}, in 2 steps", "-3"),
        ("Half, or 1/2", "0.5"),
        ("答案是7。", "7"),
        ("Было 3, стало 7", "7"),
        ("A: 7 €", "7"),
    ],
)
def test_the_final_number_is_found(answer, expected):
    assert paid("number", answer, expected) == 1


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"So \boxed{\frac{3}{4}}.", "0.75", "3"),
        (r"\boxed{\dfrac34}", r"\frac{3}{4}", r"\boxed{\frac{3}{7}}"),
        (r"It is $\frac{3}{4}$ of the cake.", "3/4", "4"),
        (r"The share is \frac{3}{4}.", r"Thus $\boxed{\frac{6}{8}}$.", "4"),
        (r"\boxed{1{,}000}", "1000", "1"),
        (r"It costs \$1{,}000 in all", r"1,\!000", "0"),
        (r"\boxed{2\sqrt{2}}", r"\sqrt{8}", "2"),
        (r"\boxed{x = -\frac{1}{2}}", "-0.5", "0.5"),
        (r"\boxed{18 \text{ dollars}}", "18", "1"),
        (r"\boxed{18 dollars}", "#### 18", "1"),
        (r"\boxed{90^\circ}", "90", "9"),
        (r"\boxed{50\%}", "50", "5"),
        (r"\boxed{3 \times 10^{5}}", "300000", "3"),
        (r"\boxed{(1, 2)}", r"\left( 1, 2 \right)", "(3, 2)"),
        ("It is 2^5", "32", "5"),
        ("She had $5 and now has $7.", "7", "5"),
        ("**7**", "7", "77"),
        ("7 m", "7", "77"),
        ("2 + 2 = 4 = 4", "4", "2"),
    ],
)
def test_a_formula_is_compared_by_its_value(answer, right, wrong):
    assert (paid("number", answer, right), paid("number", answer, wrong)) == (1, 0)


@pytest.mark.parametrize("answer", [r"\boxed{3+4}", "3 + 4", r"\boxed{6, 7}", r"\boxed{6 or 7}", r"\boxed{7"])
def test_a_sum_left_undone_or_a_boxed_hedge_earns_nothing(answer):
    assert paid("number", answer) == 0


def test_an_answer_is_never_run_and_cannot_hang_any_thread(monkeypatch, tmp_path):
    monkeypatch.setattr(math_worker, "TIMEOUT", 1.0)
    monkeypatch.chdir(tmp_path)
    answers = [r"\boxed{9^{9^{9^{9}}}}", "9^9^9^9", r"\boxed{open('ran', 'w').write('7')}", r"\boxed{\frac{14}{2}}"]
    with ThreadPoolExecutor(1) as pool:
        assert list(pool.map(lambda answer: paid("number", answer), answers, timeout=120)) == [0, 0, 0, 1]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("spec", ["exact:reward_model.ground_truth", "number:reward_model", "number:sums.1"])
def test_a_reference_may_be_nested(spec):
    record = {"reward_model": {"style": "rule", "ground_truth": ["42"]}, "sums": [41, 42]}
    assert [paid(spec, answer, None, **record) for answer in ("42", "41")] == [1, 0]


def test_the_other_checks():
    assert paid("exact", " Card  Arrival.\n", "card arrival") == paid("exact:truth", "0", None, truth=0) == 1
    assert [paid("regex:[A-D]:\\d", text) for text in ("B:1\n", "A:1 B:2", "")] == [1, 0, 0]
    assert [paid("json", text) for text in ('{"a": 1}', "[1]", "{}", "1", "[NaN]", "{", "[" * 9999)] == [1, 1] + [0] * 5


def test_rewards_are_weighed_together_and_a_function_gets_the_users_record(tmp_path):
    (tmp_path / "helper_of_mine.py").write_text("TEN = 10")
    (tmp_path / "mine.py").write_text("from helper_of_mine import TEN\ndef f(completion, row): return TEN * row['n']")
    specs = ["0.5*exact", "-2 * regex:\\d*", f"{tmp_path}/mine.py:f", (100, lambda completion, row: completion == "7")]
    assert paid(specs, "7", n=3) == 0.5 - 2 + 30 + 100


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (lambda completion, row: row["missing"], r"a.csv:4: .* raised KeyError \('missing'\) at test_rewards.py"),
        (lambda completion, row: float("nan"), "a.csv:4: .* returned nan"),
        (lambda completion, row: None, "a.csv:4: .* returned None"),
        (lambda completion, row: "1", "a.csv:4: .* returned '1'"),
        ("exact:truth", "a.csv:4 has no answer"),
        ("regex:(", "not valid"),
        ("exakt", "is not a folder, file.py:function, exact"),
        ("nowhere.py:f", "no file nowhere.py"),
    ],
)
def test_a_faulty_reward_is_named(spec, message):
    with pytest.raises(UserError, match=message):
        paid(spec, "7")
