"""The KV cache of sliding-window layers and of recurrent layers."""

import random

import pytest
import torch
from tiny import random_tokens, whole

from tutelage import ops
from tutelage.backends.torch.attention import Uncached
from tutelage.batch import pack
from tutelage.config import QueryScaling
from tutelage.engine.engine import Engine, Request
from tutelage.engine.kv_cache import KVCacheConfig
from tutelage.engine.loading import load_for_serving
from tutelage.engine.sampling import Sampler, SamplingParams
from tutelage.formats.hub import locate
from tutelage.models.quant.rounding import Quantized
from tutelage.models.rope import frequencies

WINDOW, SINKS, STRIDE = 128, 16, 32
TIGHT = {"qwen3.5": KVCacheConfig(14, states=3), "gemma4": KVCacheConfig(40, 21, 7), "phi3": KVCacheConfig(14)}
TIGHT |= {"lfm2": TIGHT["qwen3.5"]}


@pytest.fixture(params=["none", "int8"])
def load(request, tiny):
    return lambda family: load_for_serving(locate(tiny(family)), request.param)


def asking(prompt, tokens=1, seed=0):
    return Request(prompt, Sampler(SamplingParams(seed=seed)), tokens, top_logprobs=0)


def requests():
    shared = random_tokens(70)
    return [asking(shared[: 10 * seed] + random_tokens(1 + 3 * seed, seed + 1), 40, seed) for seed in range(8)]


def answers(engine, asked):
    """Each answer's tokens and log-probabilities. A sampled token alone would hide a small error in the logits."""
    return [[(output.token, output.logprob) for output in outputs] for outputs in engine.complete(asked)]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def assert_nothing_is_held(engine):
    for pool in engine.scheduler.pool, engine.scheduler.window_pool, engine.scheduler.states:
        assert pool.available == pool.count


@pytest.mark.parametrize("family", TIGHT)
def test_an_answer_does_not_depend_on_batching_preemption_or_the_prefix_cache(load, family, monkeypatch):
    model = load(family)
    alone = [answers(Engine(model), [request])[0] for request in requests()]
    roomy = Engine(model, step_tokens=27)
    monkeypatch.setattr("tutelage.engine.engine.plan_kv_cache", lambda *_, **__: TIGHT[family])
    tight, chance = Engine(model, step_tokens=27), random.Random(0)
    for engine in roomy, tight:
        assert_same(answers(engine, requests()), alone)
        for request in (started := requests()):
            engine.add(request)
            for _ in range(chance.randrange(6)):
                engine.step()
        for request in started:
            engine.abort(request)
        assert_same(answers(engine, again := requests()), alone)
        assert engine is tight or any(request.cached_tokens for request in again)
        assert_nothing_is_held(engine)
    assert tight.scheduler.preemptions


@pytest.mark.parametrize("family", ["qwen3.5", "granite4-h", "gemma3"])
def test_a_group_a_next_turn_and_a_system_prompt_are_not_computed_again(load, family):
    engine, system = Engine(load(family)), random_tokens(50)
    first, *group = (asking(system + random_tokens(40, 1), 5, seed) for seed in range(4))
    found = answers(engine, [first, *group])
    others = [asking(system + random_tokens(20, seed)) for seed in range(2, 5)]
    turn = asking(first.prompt + [token for token, _ in found[0]] + random_tokens(30, 9))
    found += answers(engine, [turn, *others])
    assert [request.cached_tokens for request in (*group, turn)] == [80] * 4
    assert [request.cached_tokens for request in others[1:]] == [48, 48]
    for request, answer, seed in zip([first, *group, turn, *others], found, [0, 1, 2, 3, 0, 0, 0, 0], strict=True):
        assert_same([answer], answers(Engine(engine.model), [asking(request.prompt, request.max_tokens, seed)]))


def test_a_window_layer_holds_no_more_pages_as_an_answer_grows(load):
    engine, held = Engine(load("gemma3"), step_tokens=16), []
    engine.add(asking(random_tokens(100), 150))
    while engine.busy:
        engine.step()
        held.append([pool.count - pool.available for pool in (engine.scheduler.window_pool, engine.scheduler.pool)])
    assert list(map(max, zip(*held, strict=True))) == [3, 16]


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3", "gemma4", "mistral"])
@pytest.mark.parametrize("budget", [150_000, 400_000, 2_000_000])
def test_the_cache_keeps_to_its_budget(load, family, budget):
    engine = Engine(load(family), budget, step_tokens=16)
    tensors = [*engine._runner.states, *(tensor for pair in engine._runner.kv_cache.values() for tensor in pair)]
    least = 0.7 if family in ("qwen3.5", "gemma4") else 0.3  # the plan pads narrow heads more than runners do
    assert least * budget < sum(tensor.nbytes for tensor in tensors) <= 1.02 * budget
    assert len(answers(engine, [asking(random_tokens(9), engine.max_seq_len - 9)])[0]) == engine.max_seq_len - 9


class ShiftedAttention(Uncached):
    """A context shift by its definition, with no cache: a token sees the sinks and the tokens not yet dropped."""

    def __init__(self, config, batch):
        super().__init__(config, batch)
        self.mixers = [layer.mixer for layer in config.layers]

    def attend(self, layer, q, k, v, scale):
        mixer, at, out = self.mixers[layer], torch.arange(len(q)), []
        dropped = (at + 1 - WINDOW + STRIDE - 1).clamp(min=0) // STRIDE * STRIDE
        for count in dropped.unique():
            # Moving the later tokens back is, to RoPE, the same as moving the sinks forward.
            sinks = ops.rope(k[:SINKS], ops.sincos(count[None], frequencies(mixer.rope), 1.0, QueryScaling()))
            keys, values = torch.cat([sinks, k[SINKS + count :]]), torch.cat([v[:SINKS], v[SINKS + count :]])
            mask = ops.causal_mask(at[dropped == count] - count, at[: len(keys)], mixer.window)
            out.append(ops.attention(q[dropped == count], keys, values, scale, mask))
        return torch.cat(out)


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4"])
@torch.no_grad()
def test_logits_after_context_shifts_are_those_of_attending_to_the_kept_tokens(load, family):
    model, rows, tokens = load(family), [], random_tokens(241)
    engine, batch = Engine(model, window=WINDOW), pack([whole(tokens)])
    engine.complete([Request(tokens[:100], lambda x: rows.append(torch.tensor(x)) or tokens[99 + len(rows)], 141)])
    expected = model.logits(model(batch.tokens, batch.positions, ShiftedAttention(model.config, batch)))[99:]
    for found, wanted in zip(torch.stack(rows).split(STRIDE), expected.split(STRIDE), strict=True):
        assert (found - wanted).abs().mean() < (0.05 if isinstance(model.head, Quantized) else 1e-4) * expected.std()
    assert_nothing_is_held(engine)
