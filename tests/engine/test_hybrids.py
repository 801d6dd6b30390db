"""The cache of window layers and of recurrent layers."""

import random

import pytest
import torch
from tiny import our_logits, random_tokens

from tutelage.engine.assistant import load_for_serving
from tutelage.engine.engine import Engine, Request
from tutelage.engine.kv_cache import KVCacheConfig
from tutelage.engine.sampling import Sampler, Sampling
from tutelage.formats.hub import locate

TIGHT = {"qwen3.5": KVCacheConfig(14, states=3), "gemma4": KVCacheConfig(40, 21, 7), "phi3": KVCacheConfig(14)}


@pytest.fixture(params=["none", "int8"])
def load(request, tiny):
    return lambda family: load_for_serving(locate(tiny(family)), request.param)


def asking(prompt, tokens=1, seed=0):
    return Request(prompt, Sampler(Sampling(seed=seed)), tokens)


def requests():
    shared = random_tokens(70)
    return [asking(shared[: 10 * seed] + random_tokens(1 + 3 * seed, seed + 1), 40, seed) for seed in range(8)]


def answers(engine, asked):
    return [[output.token for output in outputs] for outputs in engine.complete(asked)]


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
        assert answers(engine, requests()) == alone
        for request in (started := requests()):
            engine.add(request)
            for _ in range(chance.randrange(6)):
                engine.step()
        for request in started:
            engine.abort(request)
        assert answers(engine, again := requests()) == alone
        assert engine is tight or any(request.reused for request in again)
        assert_nothing_is_held(engine)
    assert tight.scheduler.preemptions


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_a_group_a_next_turn_and_a_system_prompt_are_not_computed_again(load, family):
    engine, system = Engine(load(family)), random_tokens(50)
    first, *group = (asking(system + random_tokens(40, 1), 5, seed) for seed in range(4))
    answer = answers(engine, [first, *group])[0]
    others = [asking(system + random_tokens(20, seed)) for seed in range(2, 5)]
    answers(engine, [turn := asking(first.prompt + answer + random_tokens(30, 9)), *others])
    assert [request.reused for request in (*group, turn)] == [80] * 4
    assert [request.reused for request in others[1:]] == [48, 48]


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
    tensors = [*engine._runner.states, *(tensor for pair in engine._runner.pages.values() for tensor in pair)]
    assert sum(tensor.nbytes for tensor in tensors) <= 1.02 * budget
    assert len(answers(engine, [asking(random_tokens(9), engine.context - 9)])[0]) == engine.context - 9


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4"])
def test_generation_goes_on_under_a_sliding_window(load, family):
    model, rows, tokens = load(family), [], random_tokens(400)
    engine = Engine(model, window=128)
    engine.complete([Request(tokens[:100], lambda x: rows.append(torch.tensor(x)) or tokens[99 + len(rows)], 300)])
    expected = our_logits(model, tokens[:128])[99:]
    assert (torch.stack(rows[:29]) - expected).abs().mean() < 0.05 * expected.std()
    assert len(rows) == 300 and torch.stack(rows).isfinite().all()
    assert_nothing_is_held(engine)
