"""A loss for stock replies that stresses the tokens which choose between them.

Only a reply's first few tokens depend on the question. The rest is recitation, which would take most of the gradient.
"""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from tutelage.batch import Batch, Example, common_length
from tutelage.distributed.placement import Objective
from tutelage.models.transformer import Transformer
from tutelage.train.logprobs import negative_log_likelihood, target_logprobs

DECIDING_WEIGHT = 10.0  # against 1 for any other token


def weighted_loss(examples: Sequence[Example]) -> Objective:
    """-log p, with more weight on each answer's first token and wherever the answers of `examples` part ways."""
    replies = sorted({answer for example in examples for answer in _answers(example)})
    forks = {(), *(first[: common_length(first, second)] for first, second in pairwise(replies))}
    deepest = max(map(len, forks))

    def loss(model: Transformer, batch: Batch) -> tuple[Tensor, int]:
        if not model.training:  # the held-out loss stays the usual one, which the verdict compares with its own
            return negative_log_likelihood(model, batch)
        answers = (answer for example in batch.examples for answer in _answers(example))
        decides = [at <= deepest and answer[:at] in forks for answer in answers for at in range(len(answer))]
        logprobs = target_logprobs(model, batch)
        weights = logprobs.new_tensor([DECIDING_WEIGHT if each else 1.0 for each in decides])
        return -(weights * logprobs).sum(), len(decides)

    return loss


def _answers(example: Example) -> list[tuple[int, ...]]:
    """The tokens of each unbroken run of targets."""
    targets = example.targets
    starts = [i for i, at in enumerate(targets) if not i or at != targets[i - 1] + 1]
    return [tuple(example.tokens[at] for at in targets[a:b]) for a, b in pairwise([*starts, len(targets)])]
