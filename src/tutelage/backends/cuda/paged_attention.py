"""PagedAttention (Kwon et al., 2023). Lengths are read on the device, so a CUDA graph can capture the launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tutelage.packing import PAGE


@triton.jit
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    offsets: tl.tensor,
    scale: float,
    window: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """One head of one token. It uses an online softmax, with a running maximum and sum."""
    row, head = tl.program_id(0), tl.program_id(1)
    dimension, own = tl.arange(0, PADDED), (row * HEADS + head) * WIDTH
    query = tl.load(q + own + dimension, dimension < WIDTH, 0).to(tl.float32) * scale
    stop, pages = tl.load(positions + row) + 1, table + tl.load(offsets + row)
    start = tl.maximum(0, stop - window)
    peak, total, mixed = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32), tl.zeros((PADDED,), tl.float32)
    while start < stop:
        token = start + tl.arange(0, TOKENS)
        place = tl.load(pages + token // PAGE, token < stop, 0).to(tl.int64) * PAGE + token % PAGE
        at = ((place * KV_HEADS + head // (HEADS // KV_HEADS)) * WIDTH)[:, None] + dimension[None, :]
        real = (token < stop)[:, None] & (dimension < WIDTH)[None, :]
        scores = tl.where(token < stop, tl.sum(tl.load(keys + at, real, 0).to(tl.float32) * query[None, :], 1), -1e30)
        higher = tl.maximum(peak, tl.max(scores, 0))
        weights, rescale = tl.exp(scores - higher), tl.exp(peak - higher)
        mixed = mixed * rescale + tl.sum(weights[:, None] * tl.load(values + at, real, 0).to(tl.float32), 0)
        peak, total, start = higher, total * rescale + tl.sum(weights, 0), start + TOKENS
    tl.store(out + own + dimension, (mixed / total).to(out.dtype.element_ty), dimension < WIDTH)


def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    pages: Tensor,
    positions: Tensor,
    offsets: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    """q [T, H, d] and a cache [pages, PAGE, KV, d] -> [T, H, d]. A token's sequence starts at its offset in `pages`."""
    (rows, heads, width), out = q.shape, torch.empty_like(q, memory_format=torch.contiguous_format)
    padded = triton.next_power_of_2(width)
    sizes = heads, keys.shape[2], width, padded, max(PAGE, min(128, 8192 // padded)), PAGE
    _attend[rows, heads](q.contiguous(), keys, values, out, pages, positions, offsets, scale, window, *sizes)
    return out
