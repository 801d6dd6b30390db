from functools import partial

import pytest
import torch
from tiny import ours, random_tokens, whole

import tutelage
from tutelage.batch import ForwardOptions
from tutelage.distributed.placement import Placement
from tutelage.models.lora import add_lora
from tutelage.train.logprobs import negative_log_likelihood
from tutelage.train.run import read_metrics


def gradients(placement, rows, objective=negative_log_likelihood):
    weights = [weight for weight in placement.model.parameters() if weight.requires_grad]
    torch._foreach_zero_([weight.grad for weight in weights])
    loss, terms = placement.loss(objective, placement.batches(rows, training=True), 1.0)
    return loss / terms, torch.cat([weight.grad.flatten() for weight in weights]).cpu() / terms


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_the_gpus_gradients_are_the_cpus(tiny, on_gpu, monkeypatch, family):
    monkeypatch.setattr("tutelage.train.logprobs.most_logits", lambda hidden: 128 * len(hidden))
    placement, rows = Placement(ours(tiny(family))), [whole(random_tokens(12, seed)) for seed in range(2)]
    placement.weights()
    expected = gradients(placement, rows)
    on_gpu(placement.model)
    torch.testing.assert_close(gradients(placement, rows), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("lora", [False, True])
def test_replayed_passes_give_the_gradients_of_plain_ones(tiny, lora):
    model = ours(tiny("qwen3", tie_word_embeddings=True))
    if lora:
        add_lora(model, 4, 0, [3, 5])
    model.cuda().compute_in(torch.bfloat16)
    graphs = model.backend.replay(model)
    plain, replayed = Placement(model, 1024), Placement(model, 1024, ForwardOptions(replay=graphs))
    weights = plain.weights()

    def twice(model, batch):
        (first, count), (second, _) = (negative_log_likelihood(model, batch) for _ in range(2))
        return first + 2 * second, count

    for step, count in enumerate([3, 3, 1, 9, 2, 25, 3, 9]):
        rows = [whole(random_tokens(20) + random_tokens(30 + step, seed + step)) for seed in range(1, count + 1)]
        objective = twice if step == 6 else negative_log_likelihood
        (loss, found), (expected_loss, expected) = (gradients(own, rows, objective) for own in (replayed, plain))
        assert loss == pytest.approx(expected_loss, abs=5e-3)
        assert (found - expected).norm() < 0.02 * expected.norm()
        for weight in weights.values():
            weight.data -= 0.1 * weight.grad.sign() * weight.grad.abs().clamp(max=0.1)
    assert len(graphs._graphs) > 1


def test_a_compiled_model_trains_to_the_same_losses(tiny, colours, device, tmp_path, monkeypatch):
    if device == "cpu":  # tracing is what can break; making C++ of the result would take a minute
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    settings = {"model": tiny(), "steps": 3, "eval_rows": 0, "precision": "fp32"}
    runs = [tutelage.sft(colours, out=tmp_path / str(on), compile=on, **settings).out for on in (False, True)]
    plain, compiled = ([line["loss"] for line in read_metrics(run)] for run in runs)
    assert compiled == pytest.approx(plain, abs=1e-4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
