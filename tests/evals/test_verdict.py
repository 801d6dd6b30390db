import json
from html.parser import HTMLParser

import pytest
import torch
from tiny import chat, their_logits, theirs, write_rows
from transformers import AutoTokenizer

import tutelage
from tutelage.evals.drift import GeneralChats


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
    assert json.loads((tuned.out / "run.json").read_text())["verdict"]["outcome"] == "better"
    page = Page(tuned.report)
    assert "polyline" in page.tags
    assert verdict.samples[0].prompt in page.text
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
    assert verdict.exact is None


def test_an_answer_that_only_starts_right_is_no_match(tuned, tmp_path):
    rows = [{"prompt": "Order 3: paint it green", "completion": answer} for answer in ("green", "gre", "green tea")]
    assert tutelage.evaluate(tuned.out, write_rows(tmp_path / "a.jsonl", rows)).exact.model.value == 1 / 3


def test_stock_replies_are_matched_however_long(tiny, tmp_path):
    rows = [{"prompt": f"Order {n}", "completion": f"Reply {n % 2}: " + "thank you, " * 9} for n in range(4)]
    assert tutelage.evaluate(tiny(), write_rows(tmp_path / "a.jsonl", rows)).exact.model.value == 0


def test_a_report_replaces_only_a_report(tiny, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "Hi", "completion": "Hello"}])
    with pytest.raises(tutelage.UserError, match="is not a report"):
        tutelage.evaluate(tiny(), data, report=data)
    for _ in range(2):
        tutelage.evaluate(tiny(), data, report=tmp_path / "report.html")


def test_drift_is_never_negative():
    old, new = (GeneralChats([], [[-value], [-value - 0.01], [-value]]) for value in (2.0, 1.0))
    assert (new.drift_from(old).value, old.drift_from(new).value) == (0, pytest.approx(1))


def test_users_text_stays_text_in_the_report(tiny, tmp_path):
    text = '</dd><script>alert(1)</script><img src=x> {{ 7 * 7 }} "猫"'
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": text, "completion": text}])
    tutelage.evaluate(tiny(), data, report=tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert page.text.count(text) == 2
    assert not page.tags & {"script", "img"}
