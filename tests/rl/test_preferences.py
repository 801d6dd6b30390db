import math
import random

import pytest
from tiny import chat, make_model, make_tokenizer, write_rows

import tutelage
from tutelage.methods.kto import kto_loss
from tutelage.train import preferences
from tutelage.train.run import read_metrics


def thumbs(path, good):
    rows = [
        {"prompt": f"Bike {n}?", "completion": f"{'Ride on' if n % 5 else 'Go away'} {n}", "label": good(n)}
        for n in range(300)
    ]
    return write_rows(path / "thumbs.jsonl", rows)


@pytest.mark.parametrize("options", [{}, {"full": True}, {"precision": "bf16"}, {"quant": "int4"}], ids=str)
def test_dpo_after_sft_starts_at_ln_2_and_gains_on_held_out_pairs(tiny, colours, pairs, tmp_path, options):
    start = tutelage.sft(colours, model=tiny(), out=tmp_path / "sft", steps=5, lr=1e-2, eval_rows=0).out
    result = tutelage.dpo(pairs, model=start, out=tmp_path / "dpo", steps=30, **{"precision": "fp32"} | options)
    assert read_metrics(result.out)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert result.verdict.outcome == "better"
    assert tutelage.evaluate(start, pairs, against=result.out).outcome == "worse"


def test_the_reference_is_computed_once_for_each_row(tiny, pairs, tmp_path, monkeypatch):
    seen, measure = [], preferences.measure
    monkeypatch.setattr(preferences, "measure", lambda m, items, f: seen.extend(items) or measure(m, items, f))
    tutelage.dpo(pairs, model=tiny(), out=tmp_path, max_rows=16, eval_rows=4, epochs=3)
    assert len(seen) == 20


def test_kto_gains_on_held_out_thumbs(tiny, tmp_path):
    data = thumbs(tmp_path, lambda n: n % 5 > 0)
    result = tutelage.kto(data, model=tiny(), out=tmp_path / "out", steps=40, eval_rows=60, precision="fp32")
    assert result.verdict.agreement.change.low > 0


def test_each_kind_of_thumb_carries_half_the_weight(tiny, tmp_path, monkeypatch):
    weights = {1: 0, -1: 0}

    def watched(model, batch, beta):
        for example in batch.examples:
            weights[example.columns["sign"][0]] += example.columns["weight"][0]
        return kto_loss(model, batch, beta)

    monkeypatch.setattr("tutelage.methods.kto.kto_loss", watched)
    tutelage.kto(thumbs(tmp_path, lambda n: n % 5 > 0), model=tiny(), out=tmp_path / "out", epochs=1, eval_rows=0)
    assert weights == pytest.approx({1: 150, -1: 150})


def test_random_thumbs_give_no_clear_gain(tiny, tmp_path):
    data = thumbs(tmp_path, lambda n: random.Random(n).random() < 0.5)
    result = tutelage.kto(data, model=tiny(), out=tmp_path / "out", steps=40, eval_rows=60, precision="fp32")
    assert result.verdict.outcome != "better"


def test_thumbs_of_one_kind_are_refused(tiny, tmp_path):
    with pytest.raises(tutelage.UserError, match=r"all of these are good.*tutelage sft"):
        tutelage.kto(thumbs(tmp_path, lambda n: True), model=tiny(), out=tmp_path / "out")


def test_only_the_last_answer_is_compared_and_a_base_model_gets_plain_text(tiny, tmp_path):
    row = {"prompt": chat("One", "First", "Two"), "chosen": "Yes", "rejected": "No"}
    data, base = write_rows(tmp_path / "a.jsonl", [row]), make_model(tmp_path / "base", tokenizer=make_tokenizer(None))
    shown = str(tutelage.inspect(data, model=tiny()))
    assert "assistant\nFirst<|im_end|>" in shown
    assert "[[Yes<|im_end|>]]" in shown
    assert "One\n\nFirst\n\nTwo[[ Yes]]" in str(tutelage.inspect(data, model=base))
