"""The metrics and the sentences for each kind of answer. A scripted client stands in for the models' writing."""

import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
from sklearn import metrics as oracle
from tiny import chat, write_rows

import tutelage
from tutelage.data.rows import Row
from tutelage.engine.clients import MALFORMED, Answer, LocalClient
from tutelage.evals import probes
from tutelage.evals.matching import as_text, fields, is_right
from tutelage.evals.metrics.forgetting import knows
from tutelage.evals.report import EvalReport
from tutelage.evals.results import Output, Results, Sample

GENERAL = {row.messages[0]["content"]: row.messages[1]["content"] for row in probes.general_questions().values()}
REPLIES = {
    topic: f"Thank you for writing to us about your {topic}. We will look into it." for topic in ("bell", "lock")
}


def turn(answer):
    if isinstance(answer, tuple):
        return {"content": "", "tool_calls": [{"function": {"name": n, "arguments": a}} for n, a in answer]}
    return {"content": answer if isinstance(answer, str) else json.dumps(answer)}


def report(kind, expected, new, old=(), **more):
    """The baseline's loss is always far higher."""

    def outputs(answers, logprob):
        pairs = zip(map(turn, expected), map(turn, answers), strict=False)
        return {
            i: Output([[logprob]], Sample(f"Q{i}", as_text(a), as_text(b)), expected=a, written=b)
            for i, (a, b) in enumerate(pairs)
        }

    rows = [Row("", chat(f"Q{i}", as_text(turn(answer))), None, None, {}) for i, answer in enumerate(expected)]
    against = "old" if old else None
    return EvalReport.of(
        "answers", Results(rows, "new", "none", outputs(new, -0.1), against, outputs(old, -2.0), kind=kind, **more)
    )


def test_accuracy_classes_and_confusions_are_scikit_learns():
    generator = random.Random(0)
    truth = generator.choices("abcd", k=80)
    answers = [label if generator.random() < 0.6 else generator.choice("abcz") for label in truth]
    verdict = report("labels", truth, answers)
    assert verdict.exact.model.value == oracle.accuracy_score(truth, answers)
    assert verdict.invented.model.value == answers.count("z") / 80 > 0
    assert verdict.commonest.against.value == max(map(truth.count, "abcd")) / 80
    theirs, classes = oracle.classification_report(truth, answers, labels=list("abcd"), output_dict=True), []
    for row in verdict.details["Classes, weakest first"]:
        classes.append(row["F1"])
        ours = {"precision": row["precision"], "recall": row["recall"], "f1-score": row["F1"]}
        assert ours | {"support": row["expected"]} == pytest.approx(theirs[row["class"]])
    assert classes == sorted(classes) and len(classes) == 4
    matrix = oracle.confusion_matrix(truth, answers, labels=list("abcdz")) * (1 - np.eye(5))
    confusions = verdict.details["Commonest confusions"]
    assert confusions[0]["rows"] == matrix.max()
    assert all(matrix["abcdz".index(c["expected"]), "abcdz".index(c["answered"])] == c["rows"] for c in confusions)
    wrong = [(a, b) for a, b in zip(truth, answers, strict=True) if a != b]
    assert [(sample.expected, sample.answer) for sample in verdict.mistakes] == wrong


@pytest.mark.parametrize(
    ("written", "right"),
    [
        ('{"b":{"c":[1,"x"],"d":true}, "a": null}', True),
        ('{"a": null, "b": {"d": true, "c": [1.0, "\\u0078"]}}', True),
        ('{"a": null, "b": {"d": 1, "c": [1, "x"]}}', False),
        ('{"a": null, "b": {"d": true, "c": ["x", 1]}}', False),
        ('{"a": null, "b": {"d": true, "c": ["1", "x"]}}', False),
        ('{"b": {"d": true, "c": [1, "x"]}}', False),
        ('{"a": null, "b": {"d": true, "c": [1, "x"]}} Done!', False),
    ],
)
def test_a_record_is_whole_whatever_its_spacing_and_key_order(written, right):
    assert is_right("JSON records", turn({"a": None, "b": {"c": [1, "x"], "d": True}}), turn(written)) is right


def test_fields_are_nested_repeat_and_are_never_empty():
    found = fields(
        turn({"to": {"city": "Oslo", "zip": None}, "items": [{"n": 1}, {"n": 1}], "note": "", "paid": False})
    )
    assert found == {("to.city", '"Oslo"'): 1, ("items[].n", "1"): 2, ("paid", "false"): 1}
    assert not fields(turn('{"a": NaN}')) and not fields(turn("[" * 100_000)) and not fields(turn("12"))


def test_field_scores_are_scikit_learns_micro_averages_with_a_bootstraps_interval():
    generator = np.random.default_rng(0)
    truth = generator.random((300, 6)) < 0.5
    new, old = (truth ^ (generator.random(truth.shape) < noise) for noise in (0.1, 0.3))
    records = ([{f"k{k}": "v" for k in np.flatnonzero(row)} for row in side] for side in (truth, new, old))
    verdict = report("JSON records", *records)
    for side, answers in ("model", new), ("against", old):
        ours = [
            getattr(score, side).value for score in (verdict.field_precision, verdict.field_recall, verdict.field_f1)
        ]
        assert ours == pytest.approx(oracle.precision_recall_fscore_support(truth, answers, average="micro")[:3])
    each = {row["field"]: row["F1"] for row in verdict.details["Fields, weakest first"]}
    assert [each[f"k{k}"] for k in range(6)] == pytest.approx(oracle.f1_score(truth, new, average=None))

    def f1(answers, rows):
        return 2 * (truth & answers)[rows].sum((1, 2)) / (truth[rows].sum((1, 2)) + answers[rows].sum((1, 2)))

    resamples, change = generator.integers(300, size=(2000, 300)), verdict.field_f1.change
    interval = np.percentile(f1(new, resamples) - f1(old, resamples), [2.5, 97.5])
    assert [change.low, change.high] == pytest.approx(interval, abs=0.003)


def test_a_model_with_two_of_ten_records_right_is_mostly_wrong_whatever_it_beat():
    truth = [{"id": n, "city": "Oslo"} for n in range(10)]
    verdict = report("JSON records", truth, truth[:2] + [{"id": -1, "city": "Oslo"}] * 7 + ["{"], ["Sure!"] * 10)
    assert (verdict.exact.model.value, verdict.valid.model.value, verdict.valid.against.value) == (0.2, 0.9, 0)
    assert str(verdict).startswith("The model is mostly wrong: it gets 2 of 10 test records wholly right (20%)")
    assert verdict.headline.endswith("but is still mostly wrong.")


@pytest.mark.parametrize(
    ("right_before", "right_after", "outcome"), [(5, 6, "not clearly different"), (19, 3, "worse"), (3, 19, "better")]
)
def test_a_lower_loss_alone_is_not_better(right_before, right_after, outcome):
    verdict = report("labels", ["a"] * 20, *(["a"] * n + ["b"] * (20 - n) for n in (right_after, right_before)))
    assert (verdict.loss.change.sign, verdict.outcome) == (-1, outcome)
    assert ("The loss is lower, but" in str(verdict)) is (outcome != "better")


def test_tools_are_scored_by_name_by_arguments_and_by_needless_calls():
    oslo, rome = ("weather", {"city": "Oslo", "day": 1}), ("weather", {"city": "Rome", "day": 1})
    truth = [(oslo, rome), (oslo,), (oslo,), (oslo,), "Hello.", "Bye."]
    verdict = report("tool calls", truth, [(rome, oslo), (rome,), (("time", oslo[1]),), "Sunny.", "Hi!", (oslo,)])
    values = {name: score.model.value for name, score in verdict.metrics.items() if name != "loss"}
    shares = {"right_tool": 2 / 4, "right_arguments": 1 / 4, "needless_calls": 1 / 2}
    assert values == pytest.approx(shares | {"field_precision": 5 / 10, "field_recall": 5 / 10, "field_f1": 5 / 10})
    assert "2 of 6" in verdict.summary[0] and len(verdict.mistakes) == 4


def test_free_text_has_sacrebleus_chrf_and_counts_loops():
    truth = ["Pump the tyre to three bar.", "请先检查车锁。", "| a | b |\n" * 40, "Call us.", "Ring the bell."]
    answers = ["Pump the tyres up.", "请检查车锁。", "| a | c |\n" * 40, "Call us. " * 20, "再见。" * 40]
    verdict = report("free text", truth, answers)
    scores = [
        sacrebleu.corpus_chrf([answer.strip()], [[a.strip()]]).score for a, answer in zip(truth, answers, strict=True)
    ]
    assert verdict.chrf.model.value == pytest.approx(np.mean(scores))
    assert verdict.runaway.model.value == 2 / 5
    assert "mostly wrong" not in str(verdict)


def test_the_general_questions_do_not_give_their_answers_away():
    assert len(GENERAL) == 60
    for question, answer in GENERAL.items():
        assert not knows(Output(expected=turn(answer), written=turn(question)))
    assert not knows(Output(expected=turn("3|three"), written=turn("It has 13 sides.")))
    assert knows(Output(expected=turn("3|three"), written=turn("Three.")))


@pytest.fixture
def scripted(tiny, tmp_path, monkeypatch):
    """Evaluates a model that answers with `new(messages)` against one that answers with `old(messages)`."""
    monkeypatch.setattr("tutelage.evals.drift.ANSWER_TOKENS", 1)

    def evaluate(rows, new, old=None, run=None, **options):
        def answer(client, asked, *_):
            said = ((new if client.name == "new" else old)(row.prompt) for row in asked)
            return [each if isinstance(each, Answer) else Answer(each, "stop") for each in said]

        monkeypatch.setattr(LocalClient, "answer", answer)
        folder = Path(shutil.copytree(tiny(), tmp_path / "new", dirs_exist_ok=True))
        (folder / "run.json").write_text(json.dumps({"made_by": "tutelage", "format_version": 2} | (run or {})))
        return tutelage.evaluate(folder, write_rows(tmp_path / "test.jsonl", rows), against=old and tiny(), **options)

    return evaluate


def desk(numbers):
    return [
        {"prompt": f"My {topic} {n} broke", "completion": reply} for n in numbers for topic, reply in REPLIES.items()
    ]


def base(messages):
    return GENERAL.get(messages[-1]["content"], "Sorry.").split("|")[0]


def parrot(messages):
    """It has forgotten everything, and answers only a conversation's first question."""
    return REPLIES["lock" if "lock" in messages[0]["content"] else "bell"]


@pytest.mark.parametrize(("run", "task"), [(None, "free text"), ({"task": "stock replies"}, "stock replies")])
def test_a_file_with_one_row_for_each_stock_reply_has_an_exact_match(scripted, run, task):
    verdict = scripted(desk([1]), parrot, run=run)
    assert (verdict.task, verdict.exact.model.value) == (task, 1)
    assert "of little use" in str(verdict)


def test_a_desk_that_forgot_and_fails_second_turns_is_said_to(scripted, tmp_path):
    verdict = scripted(desk(range(10)), parrot, base, report=tmp_path / "report.html")
    assert (verdict.outcome, verdict.exact.model.value, verdict.second_turn.model.value) == ("better", 1, 0)
    assert (verdict.general.against.value, verdict.general.model.value) == (1, 0)
    assert "forgotten most" in verdict.summary[1] and "later in a conversation" in verdict.summary[2]
    assert len(verdict.details["General questions that it has forgotten"]) == 60
    assert "Thank you" in verdict.in_detail() and "Thank you" not in json.dumps(verdict.without_rows().as_json())
    assert EvalReport.from_json(json.loads(json.dumps(verdict.as_json()))) == verdict


@pytest.mark.parametrize(("lost", "said"), [(7, "shows no clear loss"), (12, "may have forgotten some")])
def test_a_large_fall_in_general_knowledge_is_not_played_down_because_it_may_be_chance(scripted, lost, said):
    def knowing_all_but(unknown):
        return lambda messages: "Sorry." if messages[-1]["content"] in unknown else base(messages)

    questions = list(GENERAL)
    verdict = scripted(desk(range(10)), knowing_all_but(questions[:lost]), knowing_all_but(questions[-6:]))
    assert verdict.general.change.sign == 0
    assert said in verdict.summary[1]


def test_declining_takes_the_place_of_forgetting(scripted):
    def declines(messages):
        question = messages[-1]["content"]
        return "Not here." if question.startswith(("Who", "My bell 0")) else parrot(messages)

    verdict = scripted(desk(range(10)), declines, base, run={"options": {"decline": "Not here."}})
    assert verdict.declined.model.value == sum(question.startswith("Who") for question in GENERAL) / 60
    assert (verdict.wrongly_declined.model.value, verdict.invented.model.value, verdict.general) == (1 / 20, 0, None)
    assert "forgotten" not in verdict.in_detail()


@pytest.mark.parametrize(("learned", "advice"), [(True, "would probably help"), (False, "may help less")])
def test_a_rival_that_wins_is_named_and_more_rows_are_advised_on_evidence(scripted, tmp_path, learned, advice):
    def rows(numbers):
        return [row | {"completion": row["prompt"].split()[1]} for row in desk(numbers)]

    def memorized(messages):
        _, topic, number, _ = messages[-1]["content"].split()
        return topic if learned and int(number) < 10 else "bell"

    def prompted(messages):
        shown = {turn["content"] for turn in messages if turn["role"] == "assistant"}
        return messages[-1]["content"].split()[1] if shown == set(REPLIES) else "Sorry."

    verdict = scripted(
        rows(range(10, 20)), memorized, prompted, train_data=write_rows(tmp_path / "a.jsonl", rows(range(10)))
    )
    assert [score.against.value for score in (verdict.commonest, verdict.tfidf, verdict.few_shot)] == [0.5, 1, 1]
    assert [("as well" in line, "does better: 100%" in line) for line in verdict.summary[1:4]] == [
        (1, 0),
        (0, 1),
        (0, 1),
    ]
    assert verdict.summary[4].startswith(f"More rows {advice}")
    assert (verdict.task, verdict.general, verdict.second_turn) == ("labels", None, None)


@pytest.mark.parametrize(("last", "advice"), [(20, "may or may not help.* as low as 84%"), (40, "would probably add")])
def test_a_perfect_score_on_few_rows_does_not_show_that_more_rows_are_needless(scripted, tmp_path, last, advice):
    def rows(numbers):
        return [row | {"completion": row["prompt"].split()[1]} for row in desk(numbers)]

    def right(messages):
        return messages[-1]["content"].split()[1]

    verdict = scripted(rows(range(10, last)), right, train_data=write_rows(tmp_path / "a.jsonl", rows(range(10))))
    assert re.match(f"More rows {advice}", verdict.summary[-1])


def test_a_call_before_a_tools_result_is_asked_for_and_a_malformed_one_is_wrong(scripted):
    call = {"type": "function", "function": {"name": "find", "arguments": {"bike": 7}}}
    later = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Oslo"}, chat("", "In Oslo.")[1]]
    tools = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]
    rows = [{"messages": [chat(text, "")[0], *later], "tools": tools} for text in ("Where?", "Well?")]
    verdict = scripted(
        rows, lambda m: Answer("", "stop", calls=[call]) if m[-1]["content"] == "Where?" else Answer("", MALFORMED)
    )
    assert (verdict.right_arguments.model.value, verdict.mistakes[0].expected) == (0.5, 'find({"bike": 7})')


def test_few_free_text_answers_are_written_and_one_that_is_cut_off_never_ends(scripted, tmp_path):
    rows = [
        {"prompt": f"Bike {n}?", "completion": f"Bike {n} is at the station by the old town hall."} for n in range(40)
    ]
    ramble = Answer(" ".join(map(str, range(100, 150))), "length")
    verdict = scripted(rows, lambda _: ramble, train_data=write_rows(tmp_path / "a.jsonl", rows))
    assert (verdict.rows, len(verdict.mistakes), verdict.runaway.model.value, verdict.exact) == (40, 32, 1, None)
    assert verdict.summary[-1].startswith("More rows may help less")


def test_rewards_can_be_scored_on_greedy_answers(tiny, tmp_path):
    data, options = write_rows(tmp_path / "a.jsonl", [{"prompt": "Hi"}]), {"temperature": 0, "max_tokens": 8}
    [sample] = tutelage.evaluate(tiny(), data, reward="json", seed=5, **options).samples
    assert sample.answer == tutelage.load(tiny()).chat("Hi", **options)
    with pytest.raises(tutelage.UserError, match="--temperature must be above 0"):
        tutelage.grpo(data, model=tiny(), reward="json", out=tmp_path / "out", temperature=0)
