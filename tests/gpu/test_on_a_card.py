import pytest
import torch
from ranks import likes_e
from tiny import random_tokens

import tutelage
from tutelage.backends import BACKENDS, self_check
from tutelage.train.run import read_metrics

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"full": True},
        {"quant": "int4"},
        {"dropout": 0.05},
        {"precision": "fp16"},
        {"saver": "compress"},
        {"compile": True},
    ],
    ids=str,
)
def test_a_model_tuned_on_the_gpu_answers_alike_there_and_on_the_cpu(tiny, colours, tmp_path, options):
    result = tutelage.sft(colours, model=tiny(), out=tmp_path, device="cuda", lr=3e-3, steps=200, **options)
    assert result.verdict.loss.change.high < 0
    answers = [
        tutelage.load(tmp_path, quant="none", device=device).chat("Order 3: paint it red", temperature=0)
        for device in ("cuda", "cpu")
    ]
    assert answers == ["red", "red"]


@pytest.mark.parametrize("quant", ["auto", "int8", "int4"])
def test_recorded_steps_in_16_bits_follow_the_cpus(tiny, quant):
    tokens, folder = random_tokens(200), tiny("qwen3")
    engines = [
        tutelage.load(folder, quant=quant if quant != "auto" or device == "cuda" else "none", device=device).engine
        for device in ("cuda", "cpu")
    ]
    found, expected = (torch.stack([torch.tensor(logits) for logits in engine.logits(tokens)]) for engine in engines)
    assert (found - expected).abs().mean() < 0.05 * expected.std()


@pytest.mark.parametrize("part", BACKENDS["cuda"].checked_parts)
def test_the_check_before_a_first_use_passes(part):
    outcome = self_check.check("cuda", part)
    assert outcome.passed, outcome.detail


@pytest.mark.parametrize("rollouts", ["exact", "int8"])
def test_rollouts_on_the_gpu_are_the_trainers(tiny, colours, tmp_path, rollouts):
    tutelage.grpo(
        colours, model=tiny(), reward=likes_e, out=tmp_path, device="cuda", steps=3, max_tokens=12, rollouts=rollouts
    )
    assert all(line["engine_gap"] < 0.05 for line in read_metrics(tmp_path))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two")
@pytest.mark.parametrize("layout", [{"dp": 2}, {"dp": 2, "zero": 3}, {"tp": 2}, {"pp": 2}], ids=str)
def test_two_gpus_give_the_losses_of_one(tiny, colours, tmp_path, layout):
    settings = {"model": tiny(), "device": "cuda", "precision": "fp32", "steps": 5}
    one, two = (tutelage.sft(colours, out=tmp_path / str(len(own)), **settings | own).out for own in ({}, layout))
    assert [line["loss"] for line in read_metrics(two)] == pytest.approx(
        [line["loss"] for line in read_metrics(one)], abs=1e-3
    )
