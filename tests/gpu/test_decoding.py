import math
from functools import partial

import numpy as np
import pytest
import torch
from tiny import FAMILIES, our_logits, ours, random_tokens

from tutelage.backends.cuda.sampling import draw_tokens
from tutelage.backends.runner import Draw, Edit
from tutelage.engine.classifier import LogitReader, Node
from tutelage.engine.engine import Engine, Request
from tutelage.engine.generate import generate
from tutelage.engine.grammar import Grammars, OutputSpec
from tutelage.engine.loading import load_for_serving
from tutelage.engine.sampling import Sampler, SamplingParams, draw_token
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import locate

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32}
MODELS = [("qwen2", "none"), ("gpt2", "int4"), ("deepseek", "int8"), ("gemma4", "none"), ("qwen3.5", "none")]
if torch.cuda.is_available():  # the interpreter is too slow for more
    MODELS += [(family, "none") for family in FAMILIES if (family, "none") not in MODELS]


@pytest.mark.parametrize(("family", "quant"), MODELS)
def test_padded_steps_over_the_paged_cache_equal_uncached_logits(tiny, on_gpu, device, monkeypatch, family, quant):
    monkeypatch.setattr("tutelage.backends.cuda.runner.PREFILL_TOKENS", 6)
    model, rows, new = load_for_serving(locate(tiny(family)), quant), [[], []], 3 if device == "cpu" else 7
    texts = [random_tokens(19 + new, 1), random_tokens(4 + new, 2)]
    expected = [our_logits(model, tokens)[-new - 1 : -1] for tokens in texts]

    def follower(own, tokens):
        return lambda logits: own.append(torch.tensor(logits)) or tokens[len(own) - new - 1]

    engine = Engine(on_gpu(model), 2**24, slots=2, step_tokens=13)
    engine.complete(Request(text[:-new], follower(own, text), new) for own, text in zip(rows, texts, strict=True))
    torch.testing.assert_close([torch.stack(own) for own in rows], expected, atol=2e-4, rtol=0)


def test_the_device_draws_the_hosts_tokens(device):
    rng, size = np.random.default_rng(0), 1000

    def edit(low, high):
        return Edit(rng.permutation(size)[:300], rng.uniform(low, high, 300).astype(np.float32))

    def some_draw():
        edits = (own if rng.random() < 0.4 else None for own in (edit(-3, 3), edit(1, 2), edit(-2, 0)))
        allowed = rng.integers(0, 256, size // 8, np.uint8) if rng.random() < 0.4 else None
        top = rng.choice([0, 1, 40]), rng.choice([0, 0.5, 0.9, 1]), rng.choice([0.01, 0.3])
        return Draw(*edits, allowed, rng.uniform(0.5, 2), *top, tuple(rng.random(rng.integers(3))))

    for count in 1, 1, 1, 2, 300:
        logits, draws = rng.normal(0, 2, (count, size)).astype(np.float32), [some_draw() for _ in range(count)]
        tokens, logprobs = draw_tokens(torch.tensor(logits, device=device), draws)
        expected = list(map(draw_token, logits, draws))
        assert tokens.tolist() == [token for token, _ in expected]
        for draw, found, (_, logprob) in zip(draws, logprobs.tolist(), expected, strict=True):
            assert found == pytest.approx(logprob, abs=1e-4) if len(draw.random) == 2 else not math.isnan(found)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 5}, {"top_p": 0.5}], ids=str)
@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_fail_only_their_own_request(device, settings, damage):
    logits = torch.zeros(2, 300, device=device)
    logits[0, 5] = damage
    tokens, logprobs = draw_tokens(logits, [Sampler(SamplingParams(**settings)).plan(300) for _ in range(2)])
    assert logprobs.isnan().tolist() == [True, False] and 0 <= tokens.min() <= tokens.max() < 300


def test_running_a_step_ahead_changes_no_answer(tiny, on_gpu):
    """The cache is so small that requests are preempted while their last token is still on the device."""
    model, encoder = ours(folder := tiny("llama", **SMALL)), load_encoder(locate(folder))
    choices = Grammars(encoder, model.config.vocab_size).compile(OutputSpec(choices=["red paint", "green order"]))
    looping = {"temperature": 0, "logit_bias": {9: 100}}
    settings = [{}, {"top_p": 0.8, "repetition_penalty": 1.5}, looping, {"frequency_penalty": 1, "top_k": 9}]

    def answers():
        engine = Engine(model, 5 * 2**12, slots=4, step_tokens=32)
        requests = [
            Request(random_tokens(9 + seed, seed), Sampler(SamplingParams(seed=seed, **own)), 9)
            for seed, own in enumerate(settings)
        ]
        requests.append(Request([5, 6], Sampler(SamplingParams(seed=1), 0, choices.copy()), 12, encoder.stop_ids))
        requests.append(Request([5, 6], Sampler(SamplingParams(seed=2)), 3, top_logprobs=2))
        requests.append(Request([9] * 20, Sampler(SamplingParams(**looping)), 20))
        found = [[(output.token, output.finish) for output in own] for own in engine.complete(requests)]
        assert engine.scheduler.preemptions and engine.accepted_tokens
        assert engine.scheduler.pool.available == engine.scheduler.pool.count
        return found, requests[0].sampler.logprobs

    expected, logprobs = answers()
    on_gpu(model)
    assert answers() == (expected, pytest.approx(logprobs, abs=1e-3))


def test_the_context_shifts_while_a_token_is_on_the_device(tiny, on_gpu):
    model = ours(tiny("llama", **SMALL))

    def answer():
        request = Request(random_tokens(60), Sampler(SamplingParams(seed=0)), 24)
        return [output.token for output in Engine(model, 2**20, 1, window=64).complete([request])[0]]

    expected = answer()
    on_gpu(model)
    assert answer() == expected


def test_a_kept_engine_follows_its_weights(tiny, on_gpu):
    model, encoder = on_gpu(ours(folder := tiny("llama", **SMALL))), load_encoder(locate(folder))
    engine, prompts = Engine(model, 2**20, 1), [random_tokens(20)]
    answer = partial(generate, encoder=encoder, prompts=prompts, max_tokens=4, sampling=SamplingParams(seed=0))
    [before] = answer(engine)
    for weight in model.parameters():
        weight.data.mul_(2)
    engine.refresh()
    [kept], [new] = answer(engine), answer(Engine(model, 2**20, 1))
    assert kept.sampler.logprobs == pytest.approx(new.sampler.logprobs) != before.sampler.logprobs


def test_a_sampler_that_reads_logits_is_given_them(tiny, on_gpu):
    model, tokens = ours(tiny("llama", **SMALL)), random_tokens(5)
    expected, reader = our_logits(model, tokens)[-1, [7, 9]], LogitReader(Node([], [], dict.fromkeys([7, 9])))
    Engine(on_gpu(model), 2**20, 1).complete([Request(tokens, reader, 1)])
    assert reader.logits == pytest.approx(expected.numpy(), abs=1e-4)
