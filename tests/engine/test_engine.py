import random

import numpy as np
import pytest
import torch
from tiny import FAMILIES, VOCABULARY, cached_and_uncached_differ_by, our_logits, random_tokens, whole

from tutelage.config import AttentionConfig, LayerConfig, MLPConfig, ModelConfig, RopeConfig
from tutelage.engine.engine import Engine, Request
from tutelage.engine.loading import load_for_serving
from tutelage.engine.sampling import Sampler, SamplingParams
from tutelage.errors import ContextOverflow
from tutelage.formats.hub import locate
from tutelage.models.linear import swap
from tutelage.models.quant.rounding import quantize_linear
from tutelage.models.transformer import Transformer

TOLERANCE = {"none": 1e-5, "int8": 0.03, "int4": 0.03}  # of the mean error; the kernels also round activations


@pytest.fixture(params=["none", "int8"])
def model(request, tiny):
    return load_for_serving(locate(tiny()), request.param)


@pytest.mark.parametrize("quant", TOLERANCE)
@pytest.mark.parametrize("family", FAMILIES)
def test_cached_equals_uncached(tiny, family, quant):
    model = load_for_serving(locate(tiny(family)), quant)
    sharp = family.startswith(("gemma4", "qwen3.5"))  # with random weights, these magnify rounding more
    assert cached_and_uncached_differ_by(model) < TOLERANCE[quant] * (1.6 if sharp else 1)


@pytest.mark.parametrize("quant", ["none", "int8"])
def test_layers_may_all_differ(quant):
    layers = (
        LayerConfig(AttentionConfig(4, 1, 24, RopeConfig(24, 100.0), window=5), MLPConfig(40, "silu", True)),
        LayerConfig(AttentionConfig(2, 2, 64, qk_norm=True), MLPConfig(96, "relu", False, bias=True)),
        LayerConfig(AttentionConfig(5, 1, 8, RopeConfig(8)), MLPConfig(33, "gelu", True)),
    )
    model = Transformer(ModelConfig(VOCABULARY, 48, 128, layers, positions="learned", norm="layer"))
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            torch.nn.init.normal_(parameter, std=0.15)
    if quant == "int8":
        swap(model, quantize_linear)
    assert cached_and_uncached_differ_by(model) < TOLERANCE[quant]


def requests():
    shared = random_tokens(40)
    prompts = [shared[: 8 * seed] + random_tokens(1 + 5 * seed, seed + 1) for seed in range(8)]
    return [Request(prompt, Sampler(SamplingParams(seed=seed)), 40) for seed, prompt in enumerate(prompts)]


def tokens_of(results):
    return [[output.token for output in outputs] for outputs in results]


@pytest.mark.parametrize("limits", [{}, {"slots": 3, "step_tokens": 10}, {"cache_bytes": 150_000}], ids=str)
def test_an_answer_does_not_depend_on_batching_chunking_or_preemption(model, limits):
    alone = [tokens_of(Engine(model).complete([request]))[0] for request in requests()]
    engine = Engine(model, **limits)
    assert tokens_of(engine.complete(requests())) == alone
    assert tokens_of(engine.complete(requests())) == alone  # now from the prefix cache
    assert bool(engine.scheduler.preemptions) == ("cache_bytes" in limits)
    assert engine.scheduler.pool.available == engine.scheduler.pool.count


def test_a_cached_prefix_is_not_computed_again(model):
    engine, prompt = Engine(model), random_tokens(100)
    engine.complete([Request(prompt, Sampler(SamplingParams()), 1)])
    engine.add(Request(prompt, Sampler(SamplingParams()), 1))
    assert [(span.start, span.stop) for span in engine.scheduler.plan()] == [(96, 100)]


def test_a_cached_page_is_reused_only_after_the_tokens_that_it_followed(model):
    engine, (first, second, page) = Engine(model), (random_tokens(16, seed) for seed in (1, 2, 3))
    prompts = first + page, second, second + page, page
    asked = [Request([*prompt, 5], Sampler(SamplingParams()), 1) for prompt in prompts]
    for request in asked:
        engine.complete([request])
    assert [request.cached_tokens for request in asked] == [0, 0, 16, 0]


def test_scores_are_the_models_own_even_for_a_cached_prompt(model):
    engine, tokens = Engine(model), random_tokens(100)
    expected = our_logits(model, tokens).log_softmax(-1)[range(99), tokens[1:]]
    for _ in range(2):
        assert np.abs(np.array(engine.score([whole(tokens)])[0]) - expected.numpy()).mean() < 0.02


def test_aborting_at_any_moment_leaks_no_page(model):
    engine, chance = Engine(model, cache_bytes=150_000, slots=4, step_tokens=20), random.Random(0)
    started = [request for _ in range(5) for request in requests()]
    for count, request in enumerate(started, 1):
        engine.add(request)
        for _ in range(chance.randrange(6)):
            engine.step()
        engine.abort(chance.choice(started[:count]))
    while engine.busy:
        engine.step()
    assert engine.scheduler.pool.available == engine.scheduler.pool.count


@pytest.mark.parametrize("prompt", [[], [VOCABULARY], [-1], [1] * 256], ids=["empty", "high", "low", "long"])
def test_what_would_take_a_kernel_out_of_bounds_is_refused(model, prompt):
    with pytest.raises((ValueError, ContextOverflow), match="token"):
        Engine(model).add(Request(prompt, Sampler(SamplingParams()), 1))


def test_requests_that_arrive_together_compute_their_shared_prompt_once(model, monkeypatch):
    engine, spans = Engine(model), []
    commit = engine.scheduler.commit
    monkeypatch.setattr(engine.scheduler, "commit", lambda span: spans.append(span) or commit(span))
    engine.complete([Request(random_tokens(65), Sampler(SamplingParams()), 1) for _ in range(8)])
    assert sum(span.stop - span.start for span in spans) == 64 + 8
