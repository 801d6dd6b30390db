"""FlashAttention (Dao, 2023) over a batch's prefix tree: token i sees token j if j <= i < ends[j].

Torch's kernel for packed rows would need a copy of a shared prefix's keys for each row, and shapes that change with
every batch, which a CUDA graph cannot follow. Nothing here is added atomically, so gradients repeat exactly.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tutelage.backends.cuda.launch import begin, launch
from tutelage.backends.cuda.softmax import LOG2_E, nothing_seen, see
from tutelage.backends.torch.attention import Uncached, subtree_ends
from tutelage.batch import Batch
from tutelage.config import ModelConfig

BLOCK = 64  # tokens in a block of the tables that say which blocks meet
TUNING: dict[str, dict[str, int]] = {}


class Tree(NamedTuple):
    """A batch's tokens, padded to whole blocks."""

    ends: Tensor  # [T]: the index at which each token's descendants end
    positions: Tensor  # [T]
    seen: Tensor  # [B, B]: for a block of queries, the blocks of keys that it sees, and then the others
    counts: Tensor  # [B]: how many it sees

    @classmethod
    def of(cls, ends: Tensor, positions: Tensor) -> "Tree":
        ends, positions = (F.pad(x.int(), (0, -len(x) % BLOCK)) for x in (ends, positions))
        starts = torch.arange(0, len(ends), BLOCK, device=ends.device)
        sees = (starts <= starts[:, None]) & (starts[:, None] < ends.view(-1, BLOCK).amax(1))
        return cls(ends, positions, (~sees).byte().argsort(dim=1, stable=True).int(), sees.sum(1).int())


@triton.jit
def _visible(
    query: tl.tensor, key: tl.tensor, ends: tl.tensor, positions: tl.tensor, WINDOW: tl.constexpr
) -> tl.tensor:
    visible = (key <= query) & (query < tl.load(ends + key))
    if WINDOW:
        visible &= tl.load(positions + query) - tl.load(positions + key) < WINDOW
    return visible


@triton.jit
def _vectors(
    token: tl.tensor, head: tl.tensor, tokens: int, HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where one head of these tokens lies in a tensor [T, HEADS, WIDTH], and which of those places are real."""
    column = tl.arange(0, PADDED)[None, :]
    return (token[:, None] * HEADS + head) * WIDTH + column, (token[:, None] < tokens) & (column < WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    seen: tl.tensor,
    counts: tl.tensor,
    tokens: int,
    scale: float,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One head of a block of queries. It takes its keys STEP at a time."""
    begin()
    head, block, blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    query = block * BLOCK + tl.arange(0, BLOCK)
    own, real = _vectors(query, head, tokens, HEADS, WIDTH, PADDED)
    queries = tl.load(q + own, real, 0)
    peak, total, mixed = nothing_seen(BLOCK, PADDED)
    for done in range(0, tl.load(counts + block) * BLOCK, STEP):
        key = tl.load(seen + block * blocks + done // BLOCK) * BLOCK + done % BLOCK + tl.arange(0, STEP)
        at, there = _vectors(key, head // (HEADS // KV_HEADS), tokens, KV_HEADS, WIDTH, PADDED)
        visible = _visible(query[:, None], key[None, :], ends, positions, WINDOW)
        keys, values = tl.load(k + at, there, 0), tl.load(v + at, there, 0)
        peak, total, mixed = see(queries, keys, values, visible, scale, peak, total, mixed)
    total = tl.where(query < tokens, total, 1)
    tl.store(out + own, mixed / total[:, None], real)
    tl.store(log_totals + head * blocks * BLOCK + query, peak + tl.log2(total))


@triton.jit(do_not_specialize=["tokens"])
def _backward_queries(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    grad: tl.tensor,
    means: tl.tensor,
    grad_q: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    seen: tl.tensor,
    counts: tl.tensor,
    tokens: int,
    scale: float,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """It also stores `means`: each query's mean gradient of a weight, which the softmax's gradient subtracts."""
    begin()
    head, block, blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    query = block * BLOCK + tl.arange(0, BLOCK)
    own, real = _vectors(query, head, tokens, HEADS, WIDTH, PADDED)
    queries, incoming = tl.load(q + own, real, 0), tl.load(grad + own, real, 0)
    mean = tl.sum(incoming.to(tl.float32) * tl.load(out + own, real, 0).to(tl.float32), 1)
    tl.store(means + head * blocks * BLOCK + query, mean)
    log_total, sums = tl.load(log_totals + head * blocks * BLOCK + query), tl.zeros((BLOCK, PADDED), tl.float32)
    for done in range(0, tl.load(counts + block) * BLOCK, STEP):
        key = tl.load(seen + block * blocks + done // BLOCK) * BLOCK + done % BLOCK + tl.arange(0, STEP)
        at, there = _vectors(key, head // (HEADS // KV_HEADS), tokens, KV_HEADS, WIDTH, PADDED)
        keys, values = tl.load(k + at, there, 0), tl.load(v + at, there, 0)
        scores = tl.dot(queries, tl.trans(keys)) * (scale * LOG2_E) - log_total[:, None]
        weights = tl.where(_visible(query[:, None], key[None, :], ends, positions, WINDOW), tl.exp2(scores), 0)
        grad_scores = weights * (tl.dot(incoming, tl.trans(values)) - mean[:, None])
        sums = tl.dot(grad_scores.to(keys.dtype), keys, sums)
    tl.store(grad_q + own, sums * scale, real)


@triton.jit(do_not_specialize=["tokens"])
def _backward_keys(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_totals: tl.tensor,
    grad: tl.tensor,
    means: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    tokens: int,
    scale: float,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One head of a block of keys and values. The queries that see them are one run of tokens, in a group of heads."""
    begin()
    group: tl.constexpr = HEADS // KV_HEADS
    kv_head, first, length = tl.program_id(0), tl.program_id(1) * BLOCK, tl.num_programs(1) * BLOCK
    key = first + tl.arange(0, BLOCK)
    own, real = _vectors(key, kv_head, tokens, KV_HEADS, WIDTH, PADDED)
    keys, values = tl.load(k + own, real, 0), tl.load(v + own, real, 0)
    key_sums, value_sums = tl.zeros((BLOCK, PADDED), tl.float32), tl.zeros((BLOCK, PADDED), tl.float32)
    for step in range(tl.cdiv(tl.max(tl.load(ends + key), 0) - first, STEP) * group):
        query, head = first + step // group * STEP + tl.arange(0, STEP), kv_head * group + step % group
        at, there = _vectors(query, head, tokens, HEADS, WIDTH, PADDED)
        queries, incoming = tl.load(q + at, there, 0), tl.load(grad + at, there, 0)
        log_total, mean = tl.load(log_totals + head * length + query), tl.load(means + head * length + query)
        scores = tl.dot(keys, tl.trans(queries)) * (scale * LOG2_E) - log_total[None, :]
        weights = tl.where(_visible(query[None, :], key[:, None], ends, positions, WINDOW), tl.exp2(scores), 0)
        value_sums = tl.dot(weights.to(incoming.dtype), incoming, value_sums)
        grad_scores = weights * (tl.dot(values, tl.trans(incoming)) - mean[None, :])
        key_sums = tl.dot(grad_scores.to(queries.dtype), queries, key_sums)
    tl.store(grad_k + own, key_sums * scale, real)
    tl.store(grad_v + own, value_sums, real)


@cache
def _sizes(window: int | None, heads: int, kv_heads: int, width: int) -> dict[str, int]:
    """The tiles fit the 99 KB of shared memory that consumer cards have."""
    padded = max(16, triton.next_power_of_2(width))
    sizes = {"WINDOW": window or 0, "HEADS": heads, "KV_HEADS": kv_heads, "WIDTH": width, "PADDED": padded}
    tiles = {"STEP": 64, "num_stages": 2} if padded <= 128 else {"STEP": 16, "num_stages": 1, "num_warps": 8}
    return sizes | {"BLOCK": BLOCK} | tiles


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tree: Tree, scale: float, window: int | None) -> Tensor:
        q, k, v = (x.contiguous() for x in (q, k, v))
        out, log_totals = torch.empty_like(q), q.new_empty(q.shape[1], len(tree.ends), dtype=torch.float32)
        sizes = _sizes(window, q.shape[1], *k.shape[1:])
        launch(
            _forward,
            (q.shape[1], len(tree.counts)),
            q,
            k,
            v,
            out,
            log_totals,
            *tree,
            len(q),
            scale,
            **sizes | TUNING.get("f", {}),
        )
        ctx.save_for_backward(q, k, v, out)
        ctx.rest = log_totals, tree, scale, sizes
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, out), (log_totals, tree, scale, sizes) = ctx.saved_tensors, ctx.rest
        grad_q, grad_k, grad_v, means = map(torch.empty_like, (q, k, v, log_totals))
        blocks, shared = len(tree.counts), (log_totals, grad.contiguous(), means)
        launch(
            _backward_queries,
            (q.shape[1], blocks),
            q,
            k,
            v,
            out,
            *shared,
            grad_q,
            *tree,
            len(q),
            scale,
            **sizes | TUNING.get("q", {}),
        )
        launch(
            _backward_keys,
            (k.shape[1], blocks),
            q,
            k,
            v,
            *shared,
            grad_k,
            grad_v,
            *tree[:2],
            len(q),
            scale,
            **sizes | TUNING.get("k", {}),
        )
        return grad_q, grad_k, grad_v, None, None, None


class TreeAttention(Uncached):
    def __init__(self, config: ModelConfig, batch: Batch, ends: Tensor | None = None) -> None:
        """`ends` is `subtree_ends(batch)`, given where a graph is to read it from a tensor of its own."""
        super().__init__(config, batch)
        self._tree = Tree.of(subtree_ends(batch) if ends is None else ends, batch.positions)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return _Attention.apply(q, k, v, self._tree, scale, self.windows[layer])
