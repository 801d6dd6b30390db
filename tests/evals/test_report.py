import json
import re
from html.parser import HTMLParser

import pytest
import torch
from tiny import chat, their_logits, theirs, write_rows
from transformers import AutoTokenizer

import tutelage
from tutelage.engine.clients import Answer, LocalClient
from tutelage.evals import drift
from tutelage.evals.intervals import Estimate
from tutelage.evals.metrics import METRICS
from tutelage.evals.report import EvalReport
from tutelage.evals.results import Metric, Score
from tutelage.report.page import write_report


@pytest.fixture(scope="module")
def tuned(tiny, colours, tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned")
    return tutelage.sft(colours, model=tiny(), out=out, full=True, lr=3e-3, steps=100, precision="fp32")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, data):
        self.text += data


def test_a_run_ends_with_a_verdict_on_the_model_as_served(tuned):
    verdict = tuned.verdict
    assert (verdict.outcome, verdict.quant, verdict.rows) == ("better", "int8", 10)
    assert (verdict.exact.against.value, verdict.exact.model.value) == (0, 1)
    assert verdict.drift.low > 0
    stored = json.loads((tuned.out / "run.json").read_text())["verdict"]
    assert stored == verdict.without_rows().as_json()
    assert json.loads((tuned.out / "run.json").read_text())["task"] == verdict.task == "labels"
    assert verdict.tfidf.against.value == 1 and "Classes" in Page(tuned.report).text
    assert "green" not in Page(tuned.out / "report.html").text + json.dumps(stored)
    page = Page(tuned.report)
    assert "path" in page.tags and "held-out" in page.text
    assert len(verdict.samples) == 8
    for sample in verdict.samples:
        assert sample.prompt in page.text
        assert sample.prompt.split()[-1] == sample.expected == sample.answer != sample.against
    assert all(cell in page.text for row in verdict.table() for cell in row)
    assert not page.attributes & {"src", "href"}


def test_a_worse_model_is_called_worse_and_an_equal_one_is_not(tuned, tiny, colours):
    assert tutelage.evaluate(tiny(), colours, against=tuned.out, max_rows=20).outcome == "worse"
    same = tutelage.evaluate(tuned.out, colours, against=tuned.out, max_rows=20)
    assert (same.outcome, same.loss.change.value, same.drift.value) == ("not clearly different", 0, 0)


def test_the_loss_is_that_of_transformers_over_the_answers_tokens(tiny, tmp_path):
    chats = [chat("Hi", "Hello there, " * 12), chat("Where is my bike?", "Here")]
    tokenizer, model, losses = AutoTokenizer.from_pretrained(tiny()), theirs(tiny()), []
    for question, answer in chats:
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_dict=False)
        reply = tokenizer.encode(answer["content"] + "<|im_end|>")
        logits = their_logits(model, prompt + reply)[len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="none").tolist()
    data = write_rows(tmp_path / "a.jsonl", [{"messages": messages} for messages in chats])
    verdict = tutelage.evaluate(tiny(), data, quant="none")
    assert verdict.loss.model.value == pytest.approx(sum(losses) / len(losses), abs=1e-4)


def test_an_answer_that_only_starts_right_is_no_match(tuned, tmp_path):
    rows = [{"prompt": "Order 3: paint it green", "completion": answer} for answer in ("green", "gre", "green tea")]
    assert tutelage.evaluate(tuned.out, write_rows(tmp_path / "a.jsonl", rows)).exact.model.value == 1 / 3


def test_stock_replies_are_matched_however_long(tiny, tmp_path, monkeypatch):
    replies = [f"Reply {n}: " + "thank you, " * 9 + "bye" for n in (0, 0, 0, 1)]
    rows = [{"prompt": f"Order {n}", "completion": reply} for n, reply in enumerate(replies)]
    monkeypatch.setattr(LocalClient, "answer", lambda _, rows, *__: [Answer(f" {replies[0]}\n", "stop")] * len(rows))
    assert tutelage.evaluate(tiny(), write_rows(tmp_path / "a.jsonl", rows)).exact.model.value == 3 / 4
    assert tutelage.evaluate(tiny(), write_rows(tmp_path / "b.jsonl", rows[2:])).exact.model.value == 1 / 2


def test_repeats_of_a_prompt_do_not_narrow_an_interval(tiny, tmp_path):
    rows = [{"prompt": f"Order {n}", "completion": "Thank you. " * (n + 5)} for n in range(3)]
    once, thrice = (tutelage.evaluate(tiny(), write_rows(tmp_path / "a.jsonl", rows * n), quant="none") for n in (1, 3))
    assert (once.rows, thrice.rows) == (3, 9)
    assert vars(thrice.loss.model) == pytest.approx(vars(once.loss.model), abs=1e-3)


def change(value, margin=0.1):
    return Score(Estimate(1, 0, 2), Estimate(1, 0, 2), Estimate(value, value - margin, value + margin))


@pytest.mark.parametrize(
    ("metrics", "outcome"),
    [
        ({"loss": change(-1)}, "better"),
        ({"loss": change(-1, margin=2)}, "not clearly different"),
        ({"loss": change(-1), "exact": change(-0.5)}, "worse"),
        ({"loss": change(1), "exact": change(0.05)}, "worse"),
        ({"teacher": change(-1), "loss": change(1), "exact": change(-0.5)}, "better"),
        ({"reward": change(0), "length": change(9)}, "not clearly different"),
    ],
)
def test_the_highest_metric_that_clearly_differs_decides(metrics, outcome):
    assert EvalReport("new", "old", "none", 9, metrics=metrics).outcome == outcome


def test_a_new_metric_needs_only_its_definition(tuned, tiny, colours, monkeypatch):
    def letters(results):
        return results.mean(lambda output: len(output.sample.answer))

    monkeypatch.setitem(METRICS, "letters", Metric("letters", "Letters", ".1f", ("answers",), letters))
    report = tutelage.evaluate(tuned.out, colours, max_rows=8)
    assert report.letters.model.value == sum(len(sample.expected) for sample in report.samples) / 8
    assert "Letters" in str(report)
    assert EvalReport.from_json(json.loads(json.dumps(report.as_json()))) == report
    with pytest.raises(AttributeError):
        report.leters  # noqa: B018


def test_a_report_replaces_only_a_report(tiny, tmp_path):
    for prompt in "First?", "Second?":
        data = write_rows(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": "Hello"}])
        tutelage.evaluate(tiny(), data, report=tmp_path / "report.html")
        assert prompt in Page(tmp_path / "report.html").text
    with pytest.raises(tutelage.UserError, match="is not a report"):
        tutelage.evaluate(tiny(), data, report=data)
    assert json.loads(data.read_text())["prompt"] == "Second?"


@pytest.mark.parametrize("losses", [[2.0], [0.0, 0.0], [-1e-7, 3e-7], [None, 1e9, float("nan"), 3.0], range(5000)])
def test_any_curve_can_be_drawn(tmp_path, losses):
    metrics = [{"step": step, "loss": loss, "seconds": 1} for step, loss in enumerate(losses, 1)]
    write_report(path := tmp_path / "report.html", None, {"options": {}}, metrics)
    assert Page(path).tags & {"path", "circle"}
    assert "nan" not in path.read_text().lower() and path.stat().st_size < 20_000


def test_drift_is_the_mean_log_ratio_per_token_and_never_negative():
    old, new = [[-1.0, -2.0], [-1.0], []], [[-2.0, -4.0], [-4.0], []]
    assert (drift.kl(old, new).value, drift.kl(new, old).value) == (2, 0)


def test_users_text_stays_text_in_the_report(tiny, tmp_path):
    text = '</dd><script>alert(1)</script><img src=x> {{ 7 * 7 }} "猫"'
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": text, "completion": text}])
    tutelage.evaluate(tiny(), data, report=tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert page.text.count(text) == 4  # as a sample, and as a wrong answer
    assert not page.tags & {"script", "img"}


@pytest.mark.parametrize("values", [(0.5, 0.5 + 1e-16), (0, 1e-9), (24, 24), (-3,), (1, 1.002), (2, 3e38)], ids=str)
def test_a_curve_lies_within_its_chart_however_flat_or_steep(tmp_path, values):
    metrics = [{"step": step, "reward": value, "seconds": 1} for step, value in enumerate(values, 1)]
    write_report(path := tmp_path / "report.html", None, {"options": {}}, metrics)
    heights = re.findall(r'(?:cy="|\b[ML] [\d.e-]+ )([-\d.e+]+)', path.read_text("utf-8"))
    assert len(heights) >= len(values) and all(0 <= float(height) <= 280 for height in heights)
