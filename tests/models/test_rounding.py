"""GPT-2's logits lie near -100, where bf16 and INT8 would round their differences away."""

import pytest
import torch
from tiny import GPT2, INSTRUCT, ours, whole

import tutelage
from tutelage.batch import pack
from tutelage.train.logprobs import target_logprobs

TEXT = "The film opens on a quiet harbour, and for an hour very little happens there. I loved nearly all of it. " * 2


@pytest.mark.parametrize("name", [GPT2, INSTRUCT])
@torch.no_grad()
def test_log_probabilities_stay_close_in_int8_and_in_bf16(name):
    served, model = tutelage.load(name, quant="int8"), ours(name)
    example = whole(served.encoder.document(TEXT))
    exact = target_logprobs(model, pack([example]))
    assert (torch.tensor(served.engine.score([example])[0]) - exact).abs().mean() < 0.08
    for trained in True, False:
        model.requires_grad_(trained).compute_in(torch.bfloat16)
        assert (target_logprobs(model, pack([example])) - exact).abs().mean() < 0.04
