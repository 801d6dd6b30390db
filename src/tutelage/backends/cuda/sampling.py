"""Draws a step's tokens on the device, all at once. From the same random numbers they are `engine.sampling`'s."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tutelage.backends.cuda.graphs import upload
from tutelage.backends.runner import BLOCK, Draw
from tutelage.packing import round_up


def draw_tokens(logits: Tensor, draws: Sequence[Draw]) -> tuple[Tensor, Tensor]:
    """A token for each row of logits [N, V], and its log-probability, which is NaN if the logits are not finite."""
    size, device = logits.shape[1], logits.device
    padded = logits.new_empty(len(logits), round_up(size, BLOCK), dtype=torch.float32)
    padded[:, :size], padded[:, size:] = logits, -torch.inf
    _penalize(padded, draws)
    _constrain(padded, draws)
    peaks, tokens = padded.max(1, keepdim=True)
    logprobs = peaks - peaks
    if any(draw.random for draw in draws):
        settings = [(d.scale, d.top_k or size, d.top_p, d.min_p, *(*d.random, 0, 0)[:2], len(d.random)) for d in draws]
        scale, top_k, top_p, min_p, first, second, kind = upload(np.array(settings), device).split(1, 1)
        weights = padded.sub_(peaks).mul_(scale.float()).exp_()  # each token's probability over the likeliest one's
        if any(len(draw.random) == 2 for draw in draws):
            blocks = weights.unflatten(1, (-1, BLOCK))
            block = _pick(totals := blocks.sum(2), first)
            drawn = BLOCK * block + _pick(blocks.take_along_dim(block[..., None], 1)[:, 0], second)
            tokens, logprobs = drawn.where(kind == 2, tokens), (weights.gather(1, drawn) / totals.sum(1, True)).log()
        if most := max((draw.top_k or size for draw in draws if len(draw.random) == 1), default=0):
            best, order = weights.topk(most)
            best *= torch.arange(most, device=device) < top_k
            sums = best.cumsum(1, dtype=torch.float64)
            best *= (sums - best < top_p * sums[:, -1:]) & (best >= min_p) | (sums == best)
            tokens = order.gather(1, _pick(best, first)).where(kind == 1, tokens)
    return tokens[:, 0].clamp(max=size - 1), logprobs[:, 0]


def _pick(weights: Tensor, random: Tensor) -> Tensor:
    sums = weights.cumsum(1, dtype=torch.float64)
    return torch.searchsorted(sums, random * sums[:, -1:], right=True).clamp_(max=weights.shape[1] - 1)


def _penalize(logits: Tensor, draws: Sequence[Draw]) -> None:
    flat, width = logits.view(-1), logits.shape[1]
    for name in "bias", "repetition", "frequency":
        if edits := [(row, edit) for row, draw in enumerate(draws) if (edit := getattr(draw, name))]:
            at = upload(np.concatenate([row * width + edit.tokens for row, edit in edits]), flat.device)
            amounts = upload(np.concatenate([edit.amounts for _, edit in edits]), flat.device)
            own = flat[at]
            flat[at] = own * amounts.where(own < 0, 1 / amounts) if name == "repetition" else own + amounts


def _constrain(logits: Tensor, draws: Sequence[Draw]) -> None:
    if any(draw.allowed is not None for draw in draws):
        masks = np.full((len(draws), logits.shape[1] // 8), 255, np.uint8)
        for mask, draw in zip(masks, draws, strict=True):
            if draw.allowed is not None:
                mask[: len(draw.allowed)] = draw.allowed
        bits = upload(masks, logits.device)[..., None] >> torch.arange(8, dtype=torch.uint8, device=logits.device)
        logits.masked_fill_(bits.flatten(1) & 1 == 0, -torch.inf)
