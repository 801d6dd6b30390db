"""Speculative decoding changes no answer."""

import random
from collections import Counter
from itertools import product

import pytest
from tiny import INSTRUCT, VOCABULARY, random_tokens, their_logits, theirs

import tutelage
from tutelage.engine.engine import Engine, Request
from tutelage.engine.grammar import OutputSpec
from tutelage.engine.kv_cache import KVCacheConfig
from tutelage.engine.loading import load_for_serving
from tutelage.engine.sampling import Sampler, SamplingParams
from tutelage.engine.speculative import NgramProposer, Proposer
from tutelage.errors import UserError
from tutelage.formats.hub import locate

FEW = {5: 30.0, 6: 30.0, 7: 29.0}  # a random model then repeats itself, though never for long


def requests(length=60):
    settings = [{"temperature": 0}, {}, {"top_p": 0.8}, {"frequency_penalty": 0.1, "presence_penalty": 0.3}]
    return [
        Request(
            random_tokens(30) + random_tokens(1 + 9 * seed, seed + 1),
            Sampler(SamplingParams(seed=seed, logit_bias=FEW, **own)),
            length,
            top_logprobs=2,
        )
        for seed, own in enumerate(settings)
    ]


def outputs(engine, asked):
    return [
        [(each.token, each.logprob, each.alternatives, each.finish) for each in own] for own in engine.complete(asked)
    ]


def tokens(results):
    return [[token for token, *_ in own] for own in results]


@pytest.fixture
def foresee(monkeypatch):
    """Drafts of the greatest length, which are right for a random stretch."""

    def arrange(asked, answers):
        chance, whole = random.Random(0), dict(zip(asked, answers, strict=True))

        def propose(engine, rows, sequence, most):
            request = engine._requests[sequence]
            rest = whole[request][sequence.dropped + len(sequence.tokens) - len(request.prompt) :][:-1]
            return [token if chance.random() < 0.8 else 9 for token in rest[: min(most, 20)]]

        monkeypatch.setattr(Engine, "_propose", propose)
        return asked

    return arrange


@pytest.mark.parametrize(
    ("family", "quant", "limits", "room"),
    [
        ("llama", "int8", {}, None),
        ("llama", "none", {}, None),
        ("llama", "int4", {"step_tokens": 10}, KVCacheConfig(12)),
        ("llama", "int8", {"window": 64}, None),
        ("gemma4", "int8", {"step_tokens": 27}, KVCacheConfig(40, 21, 6)),
        ("gemma3", "none", {}, None),
        ("phi3", "int8", {}, None),
        ("deepseek", "int8", {}, None),
    ],
    ids=str,
)
def test_no_draft_token_changes_an_answer_or_spoils_the_cache(tiny, monkeypatch, foresee, family, quant, limits, room):
    model = load_for_serving(locate(tiny(family)), quant)
    if room:
        monkeypatch.setattr("tutelage.engine.engine.plan_kv_cache", lambda *_, **__: room)
    plain, engine = Engine(model, speculate=False, **limits), Engine(model, **limits)
    expected = outputs(plain, requests())
    same = tokens if quant == "none" else list  # the kernels' log-probabilities agree to the last bit
    assert same(outputs(engine, requests())) == same(expected)
    assert same(outputs(engine, foresee(requests(), tokens(expected)))) == same(expected)
    assert 50 < engine.accepted_tokens < engine.draft_tokens and not plain.draft_tokens
    assert bool(engine.scheduler.preemptions) == bool(room)
    assert all(pool.available == pool.count for pool in (engine.scheduler.pool, engine.scheduler.window_pool))

    def next_turns():
        return [
            Request([*one.prompt, *answer], one.sampler, 1, top_logprobs=1)
            for one, answer in zip(requests(), tokens(expected), strict=True)
        ]

    monkeypatch.undo()
    assert same(outputs(engine, next_turns())) == same(outputs(plain, next_turns()))


def test_answers_come_as_often_as_the_model_says(tiny, monkeypatch):
    prompt, bias, reference = random_tokens(5), {5: 30.0, 6: 30.0}, theirs(tiny())

    def chance(answer):
        logits = their_logits(reference, prompt + list(answer))[len(prompt) - 1 : -1, [5, 6]]
        return (logits / 0.7).softmax(-1)[range(4), [token - 5 for token in answer]].prod().item()

    monkeypatch.setattr(Proposer, "propose", lambda _, tokens, most, rows: [5, 6][:most])
    engine = Engine(load_for_serving(locate(tiny()), "int8"), slots=8)
    asked = [Request(prompt, Sampler(SamplingParams(0.7, seed=0, logit_bias=bias), n), 4) for n in range(2000)]
    seen = Counter(map(tuple, tokens(outputs(engine, asked))))
    expected = {answer: 2000 * chance(answer) for answer in product([5, 6], repeat=4)}
    assert engine.accepted_tokens > 500
    assert sum((seen[answer] - count) ** 2 / count for answer, count in expected.items()) < 37.7  # chi-square, p 0.001


def test_a_rollout_keeps_one_log_probability_for_each_token(tiny):
    model, found = load_for_serving(locate(tiny()), "int8"), []
    for engine in Engine(model, speculate=False), Engine(model):
        sampler = Sampler(SamplingParams(0.3, seed=0, logit_bias=FEW))
        found.append((tokens(outputs(engine, [Request([5, 6], sampler, 100, frozenset({9}))])), sampler.logprobs))
    assert found[0] == found[1] and len(found[1][1]) == 100 and engine.accepted_tokens


def test_recurrent_layers_are_given_no_draft_tokens(tiny):
    engine = Engine(load_for_serving(locate(tiny("qwen3.5")), "int8"))
    engine.complete(requests()[:1])
    assert not engine.draft_tokens


def test_the_ngram_proposer_follows_the_longest_match_and_gives_up_on_a_text_that_does_not_quote():
    text = list(range(100, 140))
    assert NgramProposer().propose([*text, 1, 109, 2, *text[:10]], 5, 0.2) == text[10:15]
    assert NgramProposer().propose([1, 2] * 10, 5, 0.2) == [1, 2, 1, 2, 1]
    lookup, noise = NgramProposer(), random.Random(0).choices(range(20), k=400)
    assert sum(len(lookup.propose(noise[:end], 5, 0.2)) for end in range(100, 400)) < 40


@pytest.mark.parametrize("quant", ["int8", "none"])
def test_a_draft_model_changes_no_answer(tiny, monkeypatch, quant):
    monkeypatch.setattr(NgramProposer, "propose", lambda *_: [])
    plain, questions = tutelage.load(tiny(), quant=quant, speculation="off"), ["Hi", "Where is my bike? " * 20, "Hi"]
    expected = [plain.chat(question, temperature=0, max_tokens=30) for question in questions]
    for draft in tiny(), tiny("mistral", vocab_size=VOCABULARY + 40):
        llm = tutelage.load(tiny(), quant=quant, draft=str(draft))
        llm.engine._draft.cost = 0.1
        assert [llm.chat(question, temperature=0, max_tokens=30) for question in questions] == expected
        engine = llm.engine
        assert (
            engine.accepted_tokens == engine.draft_tokens > 40
            if draft == tiny()
            else engine.accepted_tokens < engine.draft_tokens
        )


def test_a_draft_that_cannot_serve_is_refused(tiny):
    with pytest.raises(UserError, match="another tokenizer"):
        tutelage.load(tiny(), draft=INSTRUCT)
    with pytest.raises(UserError, match="recurrent"):
        tutelage.load(tiny("qwen3.5"), draft=str(tiny()))
    with pytest.raises(UserError, match="--speculation off"):
        tutelage.load(tiny(), draft=str(tiny()), speculation="off")


def test_a_real_model_quotes_in_fewer_steps_and_still_obeys_stop_strings_and_schemas():
    text = "The roof of the hall leaks above the kitchen, and it must be mended before the first frost of the winter."
    question, found = f"Repeat this sentence exactly: {text}", []
    schema = {"type": "object", "properties": {"sentence": {"type": "string"}}, "required": ["sentence"]}
    for speculation in "off", "on":
        llm = tutelage.load(INSTRUCT, speculation=speculation)
        stopped = llm.chat(question, temperature=0, stop="first frost", max_tokens=40)
        prompt, shape = llm.encoder.prompt([{"role": "user", "content": question}]), OutputSpec(schema)
        sampler = Sampler(SamplingParams(0.5, seed=0), constraint=llm.grammars.compile(shape))
        found.append((stopped, *llm.answers([llm.reply([], prompt, sampler, 40, spec=shape)])))
    assert found[0] == found[1] and found[1][0].endswith("mended before the ")
    assert llm.engine.accepted_tokens > 15
