"""Log-probabilities of a batch's targets, without ever holding the batch's logits."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tutelage.backends import BACKENDS
from tutelage.backends.kernels import matmul
from tutelage.batch import Batch
from tutelage.models.linear import LMHead
from tutelage.models.packed import hidden_at_targets
from tutelage.models.transformer import Transformer

CHUNK_LOGITS = 2**22  # logits that exist at once
LOWEST = -(2.0**15)  # below any logit, and exact in every type


def target_logprobs(model: Transformer, batch: Batch, temperature: float = 1.0) -> Tensor:
    """log p(target | what precedes it): [N]."""
    return logprobs_of(model, hidden_at_targets(model, batch), batch.targets, temperature)


def logprobs_of(model: Transformer, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
    """[N], from the hidden states [N, D] that predict the targets."""
    hidden = hidden / temperature  # the head has no bias, so this divides the logits
    head, cap = model.lm_head(hidden.dtype)
    return _ChunkedLogprobs.apply(hidden, head, cap and cap / temperature, targets)


def negative_log_likelihood(model: Transformer, batch: Batch) -> tuple[Tensor, int]:
    """The objective of supervised training: -sum log p(target), and the number of targets."""
    return -target_logprobs(model, batch).sum(), len(batch.targets)


class _ChunkedLogprobs(torch.autograd.Function):
    """The LM head fused with an online softmax (Milakov and Gimelshein, 2018) over blocks of the vocabulary.

    d log p[target] / d logits is onehot(target) - p, whatever loss follows. So the forward pass also accumulates the
    hidden states' gradient, and the backward pass recomputes the logits only if the head is trained.

    bf16 cannot tell 0.999 from 1, so the sums leave out the target, whose logit is computed separately in fp32.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, cap: float | None, targets: Tensor) -> Tensor:
        peak = hidden.new_full((len(hidden), 1), LOWEST, dtype=torch.float32)
        total, weighted_rows = torch.zeros_like(peak), torch.zeros_like(hidden, dtype=torch.float32)
        for _, block, logits, weights in _blocks(hidden, LMHead(head, cap), targets):
            higher = peak.maximum(weights.amax(1, keepdim=True))
            weights, rescale, peak = weights.sub_(higher.to(weights.dtype)).exp_(), (peak - higher).exp(), higher
            total.mul_(rescale).add_(weights.sum(1, keepdim=True, dtype=torch.float32))
            if ctx.needs_input_grad[0]:
                matmul(block.before_cap(weights, logits), block.matrix, onto=weighted_rows.mul_(rescale))
        rows = head[targets].float()
        own = torch.linalg.vecdot(hidden.float(), rows)[:, None]
        own, cap_slope = (cap * (own / cap).tanh(), 1 - (own / cap).tanh().square()) if cap else (own, 1)
        odds = peak - own + total.log()  # log((1 - p) / p)
        rest, ctx.cap = odds.sigmoid(), cap
        ctx.save_for_backward(hidden, head, targets, peak, rest / total, rest * cap_slope, weighted_rows)
        return F.logsigmoid(-odds).squeeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, head, targets, peak, to_others, to_target, weighted_rows = ctx.saved_tensors
        to_others, to_target, grad_head = -grad[:, None] * to_others, grad[:, None] * to_target, None
        if ctx.needs_input_grad[1]:
            grad_head, scaled = torch.zeros_like(head), (hidden * to_others).to(head.dtype)
            for tokens, block, logits, weights in _blocks(hidden, LMHead(head, ctx.cap), targets):
                weights = weights.sub_(peak.to(weights.dtype)).exp_()
                matmul(block.before_cap(weights, logits).T, scaled, onto=grad_head[tokens])
            grad_head.index_add_(0, targets, (hidden * to_target).to(head.dtype))
        return to_target * head[targets] + to_others * weighted_rows, grad_head, None, None


def _blocks(hidden: Tensor, head: LMHead, targets: Tensor) -> Iterator[tuple[slice, LMHead, Tensor, Tensor]]:
    """For each block: its tokens, its part of the head, its logits [N, B], and those with the targets masked."""
    size = 1 << max(6, (most_logits(hidden) // len(hidden)).bit_length() - 1)
    rows = torch.arange(len(hidden), device=hidden.device)
    for start in range(0, len(head.matrix), size):
        block = LMHead(head.matrix[start : start + size], head.cap)
        logits = block.logits(hidden)
        others = logits.clone() if head.cap else logits.float() if logits.dtype == torch.float16 else logits
        at = (targets - start).clamp(0, len(block.matrix) - 1)
        others[rows, at] = others[rows, at].masked_fill(at + start == targets, -torch.inf)
        yield slice(start, start + size), block, logits, others


def most_logits(hidden: Tensor) -> int:
    return CHUNK_LOGITS * BACKENDS[hidden.device.type].chunk_factor
