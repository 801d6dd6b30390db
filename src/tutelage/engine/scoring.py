"""Scores given text with no KV cache. A packed batch shares all of a common prefix, and the cache only whole pages."""

from itertools import islice

import torch

from tutelage.backends.runner import HEAD_ROWS
from tutelage.batch import Example, micro_batches
from tutelage.models.linear import LMHead
from tutelage.models.packed import hidden_at_targets
from tutelage.models.transformer import Transformer

SCORING_TOKENS = 1024

Loglikelihood = list[tuple[float, bool]]  # for each target: its log-probability, and whether it is the greedy token


@torch.inference_mode()
def loglikelihoods(model: Transformer, head: LMHead, examples: list[Example]) -> list[Loglikelihood]:
    size = max(HEAD_ROWS, 2**24 // len(head.matrix))
    found: dict[int, Loglikelihood] = {}
    for batch in micro_batches(examples, SCORING_TOKENS, device=model.device):
        scores: Loglikelihood = []
        hidden = hidden_at_targets(model, batch)
        for rows, targets in zip(hidden.split(size), batch.targets.split(size), strict=True):
            logits = head.logits(rows).float()
            own = logits.gather(1, targets[:, None]).squeeze(1)
            scores += zip((own - logits.logsumexp(1)).tolist(), (own >= logits.amax(1)).tolist(), strict=True)
        rest = iter(scores)
        found |= {id(example): list(islice(rest, len(example.targets))) for example in batch.examples}
    return [found[id(example)] for example in examples]
