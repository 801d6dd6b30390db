import math

import pytest
import torch
from tiny import FAMILIES, GPT2, INSTRUCT, our_logits, ours, random_tokens, their_logits, theirs, whole
from transformers import AutoTokenizer

import tutelage
from tutelage.batch import ForwardOptions, pack
from tutelage.config import RopeConfig
from tutelage.distributed.placement import Placement
from tutelage.engine.engine import Request
from tutelage.engine.sampling import Sampler, SamplingParams
from tutelage.models.packed import hidden_at_targets
from tutelage.models.rope import RotaryEmbedding


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(tiny, family):
    tokens = random_tokens(200)
    expected = their_logits(theirs(tiny(family)), tokens)
    assert expected.std() > 0.3
    torch.testing.assert_close(our_logits(ours(tiny(family)), tokens), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [INSTRUCT, GPT2])
def test_real_models_give_the_logits_and_greedy_text_of_transformers(name):
    prompt = AutoTokenizer.from_pretrained(name).encode("The three best things about living by the sea are")
    reference = theirs(name)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)[0].tolist()
    torch.testing.assert_close(our_logits(ours(name), expected), their_logits(reference, expected), atol=1e-3, rtol=0)

    engine = tutelage.load(name, quant="none", device="cpu").engine
    [outputs] = engine.complete([Request(prompt, Sampler(SamplingParams(temperature=0)), 24)])
    assert prompt + [output.token for output in outputs] == expected


def test_sinusoidal_positions_are_those_of_the_paper():
    angles = [37 / 10_000 ** (2 * i / 8) for i in range(4)]
    expected = torch.tensor([[*map(math.sin, angles), *map(math.cos, angles)]])
    torch.testing.assert_close(RotaryEmbedding(RopeConfig(8))(torch.tensor([37])), expected)


def test_dropout_acts_only_in_training(tiny):
    model, rows = ours(tiny()), [whole(random_tokens(20))]
    placement, plain = Placement(model, options=ForwardOptions(dropout=0.2)), hidden_at_targets(model, pack(rows))
    assert torch.equal(hidden_at_targets(model, *placement.batches(rows)), plain)
    assert not torch.allclose(hidden_at_targets(model, *placement.batches(rows, training=True)), plain, atol=0.01)
