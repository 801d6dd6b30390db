import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from tutelage.engine.sampling import Sampler, SamplingParams, log_probabilities
from tutelage.errors import UserError


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "min_p"),
    [
        (1, 1, 0, 0),
        (0.5, 1, -1, 0),
        (1.5, 0.7, 0, 0),
        (1, 0, 0, 0),
        (2, 1, 2, 0),  # fewer tokens than there are runs
        (2, 0.5, 20, 0),  # top-p is a share of what top-k leaves
        (2, 1, 5000, 0),
        (2, 1, 0, 0.5),  # min-p comes after the temperature
        (1, 0.6, 40, 0.3),
        (1, 1, 0, 1),
    ],
)
def test_tokens_come_as_often_as_transformers_draws_them(temperature, top_p, top_k, min_p):
    logits = np.random.default_rng(0).normal(size=700).astype(np.float32)
    logits[[0, 255, 256, 699]] = 6, 5, 6.5, 5.5
    scores = torch.tensor(logits)[None] / temperature
    for warper in TopKLogitsWarper(top_k if top_k > 0 else 700), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p):
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0].numpy()
    sampler = Sampler(SamplingParams(temperature, top_p, seed=1, top_k=top_k, min_p=min_p))
    seen = np.bincount([sampler(logits) for _ in range(8000)], minlength=700) / 8000
    assert np.abs(seen - expected).max() < 0.02
    assert not seen[expected == 0].any()


def test_penalties_count_what_was_written():
    logits = np.array([3, 1.5, 0], np.float32)
    by_frequency, by_presence = (
        Sampler(SamplingParams(0, frequency_penalty=1)),
        Sampler(SamplingParams(0, presence_penalty=1)),
    )
    assert [by_frequency(logits) for _ in range(5)] == [0, 0, 1, 0, 1]
    assert [by_presence(logits) for _ in range(5)] == [0] * 5


@pytest.mark.parametrize(("penalty", "last"), [(1.8, -1), (0.6, -1), (1.8, 3), (1.8, 0)])
def test_the_repetition_penalty_is_that_of_transformers(penalty, last):
    sampler, tokens = Sampler(SamplingParams(0, repetition_penalty=penalty, repeat_last_n=last)), [3, 3, 3, 7]
    sampler.observe(tokens)
    for logits in np.random.default_rng(0).normal(-1.5, 1, (40, 30)).astype(np.float32):
        covered = torch.tensor([tokens if last < 0 else tokens[len(tokens) - last :]], dtype=torch.long)
        expected = RepetitionPenaltyLogitsProcessor(penalty)(covered, torch.tensor(logits)[None])
        tokens.append(sampler(logits))
        assert tokens[-1] == expected.argmax()


def test_logits_that_are_not_finite_give_no_token():
    with pytest.raises(UserError, match="not finite"):
        Sampler(SamplingParams())(np.array([0, np.nan], np.float32))


@pytest.mark.parametrize(("size", "count"), [(700, 0), (700, 5), (5003, 1), (5003, 20), (3, 5)])
def test_log_probabilities_and_alternatives_match_torch(size, count):
    logits = np.random.default_rng(size).normal(-80, 4, size).astype(np.float32)
    logits[-1] += 15
    expected = torch.tensor(logits).log_softmax(0)
    own, alternatives = log_probabilities(logits, 1, count)
    values, tokens = expected.topk(min(count, size))
    assert [token for token, _ in alternatives] == tokens.tolist()
    assert [own, *(value for _, value in alternatives)] == pytest.approx(
        [expected[1].item(), *values.tolist()], abs=1e-4
    )


def test_a_drawn_token_has_its_log_probability_under_the_temperature():
    logits, sampler = (
        np.random.default_rng(0).normal(size=1001).astype(np.float32),
        Sampler(SamplingParams(0.7, seed=0)),
    )
    tokens = [sampler(logits) for _ in range(50)]
    assert sampler.logprobs == pytest.approx((torch.tensor(logits) / 0.7).log_softmax(0)[tokens].tolist(), abs=1e-4)
