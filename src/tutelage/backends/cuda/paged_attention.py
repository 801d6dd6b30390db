"""FlashAttention over a paged KV cache (Kwon et al., 2023). Lengths are read on the device, so a graph can replay it.

A program takes a tile of one sequence's neighbouring tokens, in all the heads that share a key. When there are too few
tiles to fill the card, each one's context is split between programs, as in Flash-Decoding (Dao et al., 2023).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tutelage.backends.cuda.launch import begin, launch, processors
from tutelage.backends.cuda.softmax import nothing_seen, see
from tutelage.packing import PAGE

MAX_SPLITS = 32
TUNING: dict[str, int] = {}


class Tiles(NamedTuple):
    """Runs of a step's rows, each from one sequence. Those that only pad the list have no rows."""

    firsts: Tensor
    counts: Tensor
    positions: Tensor  # of each one's first token
    offsets: Tensor  # where its sequence's pages start in `pages`
    pages: Tensor
    most: int  # rows in a tile


@triton.jit
def _store(
    x: tl.tensor,
    cache: tl.tensor,
    place: tl.tensor,
    token_stride: int,
    head_stride: int,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    index = tl.arange(0, PADDED)
    own = tl.load(x + tl.program_id(0) * token_stride + index // WIDTH * head_stride + index % WIDTH, index < SIZE)
    tl.store(cache + place.to(tl.int64) * SIZE + index, own, index < SIZE)


@triton.jit
def _append(
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    places: tl.tensor,
    k_token_stride: int,
    k_head_stride: int,
    v_token_stride: int,
    v_head_stride: int,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    begin()
    place = tl.load(places + tl.program_id(0))
    if place < 0:
        return
    _store(k, keys, place, k_token_stride, k_head_stride, WIDTH, SIZE, PADDED)
    if v is not None:
        _store(v, values, place, v_token_stride, v_head_stride, WIDTH, SIZE, PADDED)


def append(k: Tensor, v: Tensor | None, keys: Tensor, values: Tensor, places: Tensor) -> None:
    """Write k and v [T, KV, d] into the cache. A row whose place is negative is padding."""
    strides, size = (*k.stride()[:2], *(k if v is None else v).stride()[:2]), k[0].numel()
    launch(_append, (len(k),), k, v, keys, values, places, *strides, k.shape[2], size, triton.next_power_of_2(size))


@triton.jit(do_not_specialize=["window"])
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    positions: tl.tensor,
    offsets: tl.tensor,
    pages: tl.tensor,
    scale: float,
    window: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """ROWS of a tile's (token, head) pairs, over one split of their context. `out` is [T, HEADS, splits, WIDTH]."""
    begin()
    group: tl.constexpr = HEADS // KV_HEADS
    kv_head, first_pair = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS * ROWS
    tile, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first, count, position = tl.load(firsts + tile), tl.load(counts + tile), tl.load(positions + tile)
    pages += tl.load(offsets + tile)
    if first_pair < count * group:
        pair, column = first_pair + tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
        own, latest = (first + pair // group) * HEADS + kv_head * group + pair % group, position + pair // group
        real = (pair < count * group)[:, None] & (column < WIDTH)
        queries = tl.load(q + own[:, None] * WIDTH + column, real, 0)
        oldest, end = tl.maximum(0, position + 1 - window), position + count
        share = tl.cdiv(tl.cdiv(end - oldest, STEP), splits) * STEP
        stop = tl.minimum(end, oldest + (split + 1) * share)
        peak, total, mixed = nothing_seen(ROWS, PADDED)
        for start in range(oldest + split * share, stop, STEP):
            token = start + tl.arange(0, STEP)
            place = tl.load(pages + token // PAGE, token < stop, 0).to(tl.int64) * PAGE + token % PAGE
            at, there = (
                (place[:, None] * KV_HEADS + kv_head) * WIDTH + column,
                (token < stop)[:, None] & (column < WIDTH),
            )
            age = latest[:, None] - token[None, :]
            k, v = tl.load(keys + at, there, 0), tl.load(values + at, there, 0)
            peak, total, mixed = see(queries, k, v, (age >= 0) & (age < window), scale, peak, total, mixed)
        total = tl.maximum(total, 1e-30)  # a split may be empty
        tl.store(out + (own[:, None] * splits + split) * WIDTH + column, mixed / total[:, None], real)
        if log_totals is not None:
            tl.store(log_totals + own * splits + split, peak + tl.log2(total), pair < count * group)


@triton.jit(do_not_specialize=["splits"])
def _combine(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    splits: int,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    begin()
    split, column = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED)
    at = tl.program_id(0) * splits + split
    mixed = tl.load(parts + at[:, None] * WIDTH + column[None, :], (split < splits)[:, None] & (column < WIDTH), 0)
    own = tl.load(log_totals + at, split < splits, -float("inf"))
    weights = tl.exp2(own - tl.max(own, 0))
    tl.store(
        out + tl.program_id(0) * WIDTH + column,
        tl.sum(mixed * weights[:, None], 0) / tl.sum(weights, 0),
        column < WIDTH,
    )


def paged_attention(q: Tensor, keys: Tensor, values: Tensor, tiles: Tiles, scale: float, window: int) -> Tensor:
    """q [T, H, d] and a cache [pages, PAGE, KV, d] -> [T, H, d]. Rows that are in no tile are left undefined."""
    (tokens, heads, width), kv_heads, out = q.shape, keys.shape[2], q.new_empty(q.shape)
    padded = max(16, triton.next_power_of_2(width))
    step = max(16, min(64, 16384 // (padded * q.itemsize)))  # so that a block of keys is 16 KB, if it can be
    rows = 16 if tiles.most == 1 else step
    grid = kv_heads * triton.cdiv(tiles.most * heads // kv_heads, rows), len(tiles.firsts)
    splits = max(1, min(MAX_SPLITS, TUNING.get("fill", 2) * processors() // (grid[0] * grid[1])))
    parts, log_totals = out, None
    if splits > 1:
        parts, log_totals = (q.new_empty(tokens * heads * splits, size, dtype=torch.float32) for size in (width, 1))
    tensors = q.contiguous(), keys, values, parts, log_totals, *tiles[:-1]
    sizes = heads, kv_heads, width, padded, rows, TUNING.get("step", step), PAGE
    launch(
        _attend,
        (*grid, splits),
        *tensors,
        scale,
        window,
        *sizes,
        num_stages=TUNING.get("stages", 3) if padded <= 256 else 1,
        num_warps=TUNING.get("warps", 4),
    )
    if splits > 1:
        launch(_combine, (tokens * heads,), parts, log_totals, out, splits, width, padded, MAX_SPLITS)
    return out
