import math

import pytest
import torch
from tiny import ours, random_tokens, theirs, whole

from tutelage.batch import Example, ForwardOptions
from tutelage.distributed.placement import Placement
from tutelage.errors import UserError
from tutelage.models.linear import DenseLinear
from tutelage.models.lora import LoRA, add_lora
from tutelage.models.quant.rounding import quantize_linear
from tutelage.train.logprobs import _ChunkedLogprobs, negative_log_likelihood
from tutelage.train.trainer import Trainer, learning_rate

SHORT_AND_LONG = [Example(random_tokens(12, 1), [10, 11]), Example(random_tokens(70, 2), list(range(10, 70)))]


def trainer_of(model, objective=negative_log_likelihood, steps=10):
    return Trainer(Placement(model), objective, steps=steps, lr=1e-2, seed=0)


def their_loss(model, examples):
    ids, labels = torch.zeros(len(examples), 70, dtype=torch.long), torch.full((len(examples), 70), -100)
    for row, example in enumerate(examples):
        ids[row, : len(example.tokens)] = torch.tensor(example.tokens)
        labels[row, example.targets] = ids[row, example.targets]
    return model(ids, labels=labels).loss


@pytest.mark.parametrize("micro_batch_tokens", [1, 1000])
def test_accumulated_gradients_are_those_of_one_batch(tiny, micro_batch_tokens):
    trainer, reference = trainer_of(ours(tiny())), theirs(tiny())
    trainer.placement.micro_batch = micro_batch_tokens
    (loss := their_loss(reference, SHORT_AND_LONG)).backward()
    assert trainer.accumulate(SHORT_AND_LONG) == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(trainer.model.embedding.weight.grad, reference.lm_head.weight.grad)


def test_steps_are_those_of_torchs_adam_with_clipping(tiny):
    trainer, reference = trainer_of(ours(tiny())), theirs(tiny())
    adam = torch.optim.Adam(reference.parameters())
    for step in range(1, 5):
        adam.zero_grad()
        (loss := their_loss(reference, SHORT_AND_LONG)).backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        adam.param_groups[0]["lr"] = learning_rate(step, 10, 1e-2)
        adam.step()
        metrics = trainer.update(SHORT_AND_LONG)
        assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)


def test_the_rate_warms_up_and_decays_without_a_wasted_step():
    rates = [learning_rate(step, 100, 1.0) for step in range(1, 101)]
    assert rates[:5] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1.0])
    assert rates[4:] == sorted(rates[4:], reverse=True)
    assert 0 < rates[-1] < 0.02


@pytest.mark.parametrize("quantized", [False, True])
def test_lora_has_the_gradients_of_its_formula(quantized):
    torch.manual_seed(0)
    base = DenseLinear(torch.randn(20, 40), torch.randn(20)).requires_grad_(False)
    lora = LoRA(quantize_linear(base, 4) if quantized else base, 4, torch.Generator())
    torch.nn.init.normal_(lora.b)
    x = torch.randn(5, 40, requires_grad=True)
    formula = x @ (lora.base.dense() + 2 * lora.b @ lora.a).T + base.bias
    found, expected = (torch.autograd.grad(y.sin().sum(), [x, lora.a, lora.b]) for y in (lora(x), formula))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


def test_bf16_gradients_point_the_same_way(tiny):
    gradients = []
    for dtype in torch.float32, torch.bfloat16:
        add_lora(model := ours(tiny()), 4, seed=0)
        model.compute_in(dtype)
        (trainer := trainer_of(model)).accumulate(SHORT_AND_LONG)
        gradients.append(torch.cat([weight.grad.flatten() for weight in trainer.weights.values()]))
    assert gradients[1].dtype == torch.float32
    assert 0.99 < torch.cosine_similarity(*gradients, dim=0) < 1


def test_a_step_that_is_not_finite_changes_nothing_and_a_run_of_them_stops(tiny):
    def broken(model, batch):
        loss, count = negative_log_likelihood(model, batch)
        return loss * torch.inf, count

    trainer = trainer_of(ours(tiny()), broken)
    before = {name: value.clone() for name, value in trainer.state().items() if "counters" not in name}
    assert [trainer.update(SHORT_AND_LONG)["loss"] for _ in range(4)] == [None] * 4
    assert all(torch.equal(trainer.state()[name], value) for name, value in before.items())
    with pytest.raises(UserError, match="lower --lr"):
        trainer.update(SHORT_AND_LONG)


def test_rows_that_start_alike_get_their_own_dropout(tiny):
    sizes = []

    def watch(model, batch):
        sizes.append(len(batch.tokens))
        return negative_log_likelihood(model, batch)

    trainer = trainer_of(ours(tiny()), watch)
    for trainer.placement.options in ForwardOptions(), ForwardOptions(dropout=0.1):
        trainer.accumulate([whole(random_tokens(33))] * 2)
    assert sizes == [32, 64]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_near_certain_target_and_a_hopeless_one_keep_their_precision(dtype):
    hidden, head = torch.tensor([[9.0], [200.0]], dtype=dtype), torch.tensor([[1.0], [0.0]], dtype=dtype)
    found = _ChunkedLogprobs.apply(hidden.requires_grad_(), head, None, torch.tensor([0, 1]))
    assert found.tolist() == pytest.approx([-math.exp(-9), -200], rel=0.01)
    assert torch.autograd.grad(found.sum(), hidden)[0].flatten().tolist() == pytest.approx([math.exp(-9), -1], rel=0.01)


def test_adapters_that_share_an_input_have_the_gradients_of_separate_ones():
    torch.manual_seed(0)
    group = [
        LoRA(DenseLinear(torch.randn(size, 40)), rank, torch.Generator()) for size, rank in [(20, 4), (8, 2), (8, 4)]
    ]
    x, weights = torch.randn(5, 40, requires_grad=True), [w for lora in group for w in (lora.a, lora.b)]
    for weight in weights:
        torch.nn.init.normal_(weight, std=0.1)
    found, expected = (
        torch.autograd.grad(torch.cat(ys, 1).sin().sum(), [x, *weights])
        for ys in (group[0].forward_grouped(x, *group[1:]), [x @ lora.dense().T for lora in group])
    )
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)
