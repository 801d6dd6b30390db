"""A label model's probabilities: how they are computed and calibrated, and the three places that give them."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from serving import running
from tiny import chat, make_tokenizer, theirs, write_rows
from transformers import GenerationConfig

import tutelage
from tutelage.evals.calibration import fit_temperature

LABELS = "card", "card lost", "card late", "top up"  # one starts two others
ASKED = "It is lost", "Where is it?"


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    rows = [{"prompt": f"Case {number}: {label}", "completion": label} for number in range(8) for label in LABELS]
    return tutelage.sft(write_rows(folder / "a.jsonl", rows), model=tiny(), out=folder / "m", steps=2, eval_rows=6).out


def with_temperature(model, folder, temperature):
    path = shutil.copytree(model, folder / "copy") / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"label_temperature": temperature}))
    return path.parent


@torch.no_grad()
def sampled_under_the_grammar(model, question, temperature):
    """Each label's chance in transformers, if every token is drawn from those that keep the answer a label."""
    tokenizer, network, chances = make_tokenizer(), theirs(model), {}
    prompt = tokenizer.apply_chat_template(chat(question), add_generation_prompt=True)["input_ids"]
    spelled = {label: tokenizer.encode(f"{label}<|im_end|>", add_special_tokens=False) for label in LABELS}
    for label, tokens in spelled.items():
        logits, chances[label] = network(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :], 1.0
        for at, token in enumerate(tokens):
            allowed = sorted({other[at] for other in spelled.values() if other[:at] == tokens[:at]})
            chances[label] *= (logits[at, allowed] / temperature).softmax(0)[allowed.index(token)].item()
    return chances


def test_probabilities_are_those_of_sampling_a_label_at_the_stored_temperature(model, tmp_path, monkeypatch):
    llm = tutelage.load(with_temperature(model, tmp_path, 0.5), quant="none")
    for question, found in zip(ASKED, llm.classify_many(ASKED * 40)[-2:], strict=True):  # over one round's worth
        assert found == pytest.approx(sampled_under_the_grammar(model, question, 0.5), abs=1e-4)
        assert list(found.values()) == sorted(found.values(), reverse=True)

    monkeypatch.setattr("tutelage.engine.classifier.MIN_MASS", 1.0)
    pruned = llm.classify(ASKED[1])
    assert pruned["top up"] == pytest.approx(found["top up"], abs=1e-4)
    assert pruned["card"] == pruned["card lost"] == pytest.approx((1 - pruned["top up"]) / 3)


def test_the_fit_finds_the_true_temperature_and_a_few_right_rows_do_not_move_it_far():
    generator = np.random.default_rng(0)
    logits = 6 * generator.normal(size=(2000, 5))
    drawn = (logits / 2.5 + generator.gumbel(size=logits.shape)).argmax(1)
    assert fit_temperature(list(zip(logits, drawn, strict=True))) == pytest.approx(2.5, rel=0.1)
    assert 0.7 < fit_temperature([(np.array([4.0, 0.0]), 0)] * 5) <= 1


def test_a_run_stores_its_temperature_in_a_plain_model_and_the_next_run_drops_it(model, colours, tmp_path):
    stored = json.loads((model / "generation_config.json").read_text())["label_temperature"]
    assert tutelage.load(model / "adapter").classifier.temperature == stored > 0
    GenerationConfig.from_pretrained(model).validate(strict=True)
    tutelage.sft(colours, model=model, out=tmp_path / "next", steps=1, eval_rows=0)
    assert tutelage.load(tmp_path / "next").classifier.temperature is None
    with pytest.raises(tutelage.UserError, match=r"label_temperature .* above 0"):
        tutelage.load(with_temperature(model, tmp_path, 0)).classify("Hi")


def test_answer_writes_the_probabilities_beside_each_label(model, tmp_path):
    rows = write_rows(tmp_path / "in.jsonl", [{"prompt": text} for text in (ASKED[0], "", "word " * 300, ASKED[1])])
    lines = tutelage.answer(model, rows, out=tmp_path / "out.jsonl").read_text().splitlines()
    first, empty, too_long, last = map(json.loads, lines)
    for record, expected in zip((first, last), tutelage.load(model).classify_many(ASKED), strict=True):
        assert record["label_probabilities"] == pytest.approx(expected, abs=1e-4)
        assert record["model_probability"] == record["label_probabilities"][record["model_answer"]]
    assert empty["model_probability"] is too_long["label_probabilities"] is None


def test_the_api_classifies_texts_and_conversations_beside_other_requests(model, tmp_path):
    expected = tutelage.load(model).classify_many(ASKED)
    with running(model, workspace=tmp_path, max_queue=128) as server, ThreadPoolExecutor() as pool:
        chatting = pool.submit(server.client.chat.completions.create, model="m", messages=chat("Hi"), n=4)
        body = server.client.post("/classify", body={"input": ASKED * 40}, cast_to=object)
        assert body["calibrated"]
        assert [each["index"] for each in body["data"]] == list(range(80))
        for each, own in zip(body["data"], expected * 40, strict=True):
            assert (each["label"], each["probabilities"]) == (next(iter(own)), pytest.approx(own, abs=1e-4))
        assert {choice.message.content for choice in chatting.result().choices} <= {*LABELS}
        for same in {"input": ASKED[0]}, {"messages": chat(ASKED[0])}:
            [each] = server.http.post("/v1/classify", json=same).json()["data"]
            assert each["probabilities"] == pytest.approx(expected[0], abs=1e-4)
        for bad, param in [
            ({}, "input"),
            ({"input": []}, "input"),
            ({"input": "word " * 300}, "input"),
            ({"input": "a", "messages": chat("a")}, "input"),
            ({"messages": 7}, "messages"),
            ({"input": "a", "stream": True}, "stream"),
        ]:
            response = server.http.post("/v1/classify", json=bad)
            assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_any_other_model_says_that_it_has_no_labels(tiny, tmp_path):
    with running(tiny(), workspace=tmp_path) as server:
        error = server.http.post("/v1/classify", json={"input": "Hi"}).json()["error"]
    assert error["param"] == "model"
    assert "no probabilities of labels" in error["message"]
