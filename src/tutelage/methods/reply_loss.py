"""The loss for stock replies: -log p, and two additions that make a few rows teach more.

Only a stock reply's first few tokens depend on the question. The rest is recitation, which would take most of the
gradient, so the deciding tokens weigh more.

An answer's loss reaches the question only through attention, which soon settles on a word or two of each row. So a
fixed linear probe must also tell each question's class from the mean of its hidden states. The probe is not saved.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from tutelage.batch import Batch, Example, common_length
from tutelage.data.question_spans import MarkedExample
from tutelage.distributed.placement import Objective
from tutelage.models.packed import hidden_states, positioned
from tutelage.models.transformer import Transformer
from tutelage.train.logprobs import logprobs_of, negative_log_likelihood

DECIDING_WEIGHT = 10.0  # against 1 for any other token
PROBE_SCALE = 30.0  # turns cosines into logits


def reply_loss(replies: Sequence[Example], classes: int) -> Objective:
    """`replies` are examples of all the stock replies. `classes` is the number that their questions are marked with."""
    answers = sorted({answer for example in replies for answer in _answers(example)})
    forks = {(), *(first[: common_length(first, second)] for first, second in pairwise(answers))}
    deepest = max(map(len, forks))

    def loss(model: Transformer, batch: Batch) -> tuple[Tensor, int]:
        if not model.training:  # the held-out loss stays the usual one, which the verdict compares with its own
            return negative_log_likelihood(model, batch)
        hidden = hidden_states(model, batch := positioned(model.config, batch))
        own = (answer for example in batch.examples for answer in _answers(example))
        decides = [at <= deepest and answer[:at] in forks for answer in own for at in range(len(answer))]
        logprobs = logprobs_of(model, hidden.index_select(0, batch.sources), batch.targets)
        weights = logprobs.new_tensor([DECIDING_WEIGHT if each else 1.0 for each in decides])
        return DECIDING_WEIGHT * _probe_loss(hidden, batch, classes) - (weights * logprobs).sum(), len(decides)

    return loss


def _probe_loss(hidden: Tensor, batch: Batch, classes: int) -> Tensor | float:
    """The summed cross-entropy of the spans' classes, from `hidden` [T, D]."""
    spans = [
        (places[span.start : span.stop], span.label)
        for example, places in zip(batch.examples, batch.places, strict=True)
        if isinstance(example, MarkedExample)
        for span in example.spans
    ]
    if not spans:
        return 0.0
    tokens, owners, sizes, labels = (
        torch.tensor(values, device=hidden.device)
        for values in (
            [place for places, _ in spans for place in places],
            [number for number, (places, _) in enumerate(spans) for _ in places],
            [len(places) for places, _ in spans],
            [label for _, label in spans],
        )
    )
    states = F.normalize(hidden.index_select(0, tokens).float(), dim=1)
    means = states.new_zeros(len(spans), states.shape[1]).index_add(0, owners, states) / sizes[:, None]
    logits = PROBE_SCALE * means @ _directions(classes, states.shape[1], hidden.device).T
    return F.cross_entropy(logits, labels, reduction="sum")


@cache
def _directions(classes: int, hidden_size: int, device: torch.device) -> Tensor:
    """[classes, D]. Random unit vectors are nearly orthogonal, so the probe needs no training and no checkpoint."""
    return F.normalize(torch.randn(classes, hidden_size, generator=torch.Generator().manual_seed(0)), dim=1).to(device)


def _answers(example: Example) -> list[tuple[int, ...]]:
    return [tuple(example.tokens[run.start : run.stop]) for run in example.runs]
