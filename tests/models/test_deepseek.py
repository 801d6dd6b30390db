import peft
import pytest
import torch
from tiny import our_logits, ours, random_tokens, their_logits, theirs, whole

import tutelage
from tutelage.batch import pack
from tutelage.distributed.placement import Placement
from tutelage.models.moe import BALANCE_RATE
from tutelage.train.logprobs import negative_log_likelihood
from tutelage.train.trainer import Trainer


@pytest.mark.parametrize("quant", ["none", "int8"])
def test_the_cache_holds_only_the_latent_and_the_rotary_key(tiny, quant):
    engine = tutelage.load(tiny("deepseek"), quant=quant).engine
    sizes = [keys.numel() + values.numel() for keys, values in engine._runner.kv_cache.values()]
    assert sizes == [engine.scheduler.pool.count * 16 * (20 + 8)] * 2


def test_a_shared_token_counts_once_for_each_of_its_rows(tiny):
    rows, loads = [whole(random_tokens(30) + random_tokens(3 + seed, seed)) for seed in range(1, 6)], []
    for share in True, False:
        model = ours(tiny("deepseek")).train()
        negative_log_likelihood(model, pack(rows, share=share))
        loads.append(model.routers[0].load)
    assert torch.equal(*loads)
    assert loads[0].sum() == 3 * sum(len(row.inputs) for row in rows)


def test_the_bias_moves_once_a_step_and_evens_out_the_load(tiny):
    model, rows = ours(tiny("deepseek")), [whole(random_tokens(250, seed)) for seed in range(16)]
    [router] = model.requires_grad_(False).routers
    model.norm.requires_grad_()  # it comes after the router, so only the bias changes the routing
    router.bias.requires_grad_()
    trainer = Trainer(Placement(model), negative_log_likelihood, steps=20, lr=0.004, seed=0)
    before = router.bias.detach().clone()
    trainer.update(rows)  # in several micro-batches
    torch.testing.assert_close(router.bias - before, BALANCE_RATE * 0.004 * (router.load.mean() - router.load).sign())
    uneven = router.load.std().item()
    for _ in range(19):
        trainer.update(rows)
    assert router.load.std() < 0.25 * uneven


@pytest.mark.parametrize("quant", ["none", "int4"])
def test_it_takes_lora_and_serves(tiny, colours, tmp_path, quant):
    result = tutelage.sft(
        colours, model=tiny("deepseek"), out=tmp_path, steps=12, lr=5e-3, quant=quant, precision="fp32"
    )
    assert result.verdict.loss.change.high < 0
    tokens = random_tokens(40)
    merged = our_logits(ours(tmp_path), tokens)
    torch.testing.assert_close(their_logits(theirs(tmp_path), tokens), merged, atol=1e-4, rtol=0)
    if quant == "none":
        adapted = peft.PeftModel.from_pretrained(theirs(tiny("deepseek")), tmp_path / "adapter")
        torch.testing.assert_close(their_logits(adapted, tokens), merged, atol=1e-4, rtol=0)
