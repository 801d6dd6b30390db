import pytest
import torch
from tiny import ours, random_tokens, whole, write_rows

import tutelage
from tutelage.backends.cpu.backend import CpuBackend
from tutelage.batch import ForwardOptions, pack
from tutelage.distributed.placement import Placement
from tutelage.formats.hf_config import parse_config
from tutelage.models.lora import add_lora
from tutelage.options import SftOptions
from tutelage.train.activation_checkpointing import SAVERS
from tutelage.train.logprobs import negative_log_likelihood
from tutelage.train.memory import plan_memory
from tutelage.train.trainer import FIRST_SCALE, Trainer

ROWS = [whole(random_tokens(length, length)) for length in (9, 20, 90, 250)]
WIDE = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 6}
FOUR_BILLION = parse_config(
    {"model_type": "qwen3", "hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151_936, "max_position_embeddings": 40_960}
    | {"tie_word_embeddings": True}
)


def trainer_of(folder, lora=False, saver="none", dtype=torch.float32, dropout=0.0):
    model = ours(folder)
    if lora:
        add_lora(model, 8, seed=0)
    model.compute_in(dtype)
    placement = Placement(model, options=ForwardOptions(dropout, SAVERS[saver]))
    return Trainer(placement, negative_log_likelihood, steps=20, lr=3e-3, seed=0)


def gradient(trainer):
    trainer.accumulate(ROWS)
    return torch.cat([weight.grad.flatten() for weight in trainer.weights.values()])


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2", "deepseek"])
def test_checkpointing_changes_no_gradient_and_compression_hardly_any(tiny, family, lora):
    plain, again, small = (
        gradient(trainer_of(tiny(family), lora, saver, dropout=0.1)) for saver in ("none", "checkpoint", "compress")
    )
    assert torch.equal(again, plain)
    assert 0 < (small - plain).norm() < 0.03 * plain.norm()


def bytes_kept(placement):
    """What a forward pass leaves allocated, by torch's profiler."""
    [batch] = placement.batches(ROWS, training=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        loss = negative_log_likelihood(placement.model, batch)
    assert loss[0].requires_grad
    return sum(event.self_cpu_memory_usage for event in profile.key_averages())


@pytest.mark.parametrize("lora", [False, True])
def test_the_savers_keep_a_third_and_an_eighth(tiny, lora):
    kept = {saver: bytes_kept(trainer_of(tiny(**WIDE), lora, saver).placement) for saver in SAVERS}
    assert kept["compress"] < 0.35 * kept["none"]
    assert kept["checkpoint"] < 0.125 * kept["none"]


def test_fp16_loses_no_step_to_an_overflow_and_follows_fp32(tiny):
    exact, half = trainer_of(tiny()), trainer_of(tiny(), dtype=torch.float16)
    half.loss_scale = 2.0**30
    for _ in range(4):
        assert half.update(ROWS)["loss"] == pytest.approx(exact.update(ROWS)["loss"], abs=0.01)
    assert half.loss_scale < 2**20
    assert {weight.dtype for weight in half.weights.values()} == {torch.float32}


def test_loss_scaling_keeps_gradients_that_fp16_would_lose(tiny):
    def error(scale):
        exact, half = trainer_of(tiny()), trainer_of(tiny(), dtype=torch.float16)
        exact.objective = half.objective = lambda model, batch: (1e-7 * negative_log_likelihood(model, batch)[0], 1)
        half.loss_scale = scale
        return (gradient(half) - gradient(exact)).norm() / gradient(exact).norm()

    assert error(FIRST_SCALE) < 0.02 < 0.2 < error(1.0)


def test_a_plan_gives_up_speed_only_as_it_must_and_a_refusal_names_a_cure_that_fits():
    def plan(memory, **changes):
        settings = {
            "out": "",
            "device": "cuda",
            "precision": "bf16",
            "lora_rank": 16,
            "max_length": 2048,
            "memory": memory,
        }
        return plan_memory(FOUR_BILLION, SftOptions(**settings | changes), longest=2000)

    assert [(each.tokens, each.saver) for each in map(plan, (80, 24, 14))] == [
        (4096, "none"),
        (2048, "none"),
        (2048, "checkpoint"),
    ]
    with pytest.raises(tutelage.UserError, match=r"fit with LoRA in place of --full and --quant int8\."):
        plan(10, full=True, lora_rank=None)
    assert plan(10, quant="int8").bytes < 10e9
    with pytest.raises(tutelage.UserError, match="a smaller model"):
        plan(2)


def test_a_system_prompt_longer_than_a_usual_micro_batch_is_computed_once_in_a_step(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(CpuBackend, "micro_batch_tokens", 32)
    sizes = []
    monkeypatch.setattr("tutelage.batch.pack", lambda items, **how: sizes.append(len(items)) or pack(items, **how))
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": f"Dock {n}?", "completion": f"Open {n}."} for n in range(4)])
    tutelage.sft(
        data, model=tiny(), out=tmp_path / "m", system="Answer with care. " * 15, steps=1, replay=0, eval_rows=0
    )
    assert sizes == [4]


def test_a_run_says_its_plan_and_one_that_cannot_fit_writes_nothing(tiny, colours, tmp_path, capsys):
    with pytest.raises(tutelage.UserError, match="--memory allows"):
        tutelage.sft(colours, model=tiny(), out=tmp_path / "out", memory=0.1)
    with pytest.raises(tutelage.UserError, match="a smaller model"):
        tutelage.pretrain(colours, depth=400, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    result = tutelage.sft(
        colours, model=tiny(), out=tmp_path / "out", steps=9, saver="compress", precision="fp16", micro_batch=64
    )
    assert "in micro-batches of 64 tokens, with activations in 8 bits" in capsys.readouterr().err
    assert result.verdict.loss.change.high < 0
