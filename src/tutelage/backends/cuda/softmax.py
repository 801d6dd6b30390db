"""The online softmax of FlashAttention (Dao et al., 2022), in base 2: a running peak, total and weighted sum."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def nothing_seen(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)


@triton.jit
def see(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    visible: tl.tensor,
    scale: float,
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take in a block of keys and values."""
    scores = tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee"), -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
    weights, rescale = tl.exp2(scores * (scale * LOG2_E) - higher[:, None]), tl.exp2(peak - higher)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * rescale[:, None], input_precision="ieee")
    return higher, total * rescale + tl.sum(weights, 1), mixed
