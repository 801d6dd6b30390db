"""Recurrent layers over a batch's tree of segments. Each segment starts from its parent's last state.

A head's state is a matrix S. At each token it decays, is written to, and is read:

    S <- exp(log_decay) S        S <- S + k u^T        y = S^T q

In Mamba-2 (Dao and Gu, 2024), u = v. Gated DeltaNet (Yang et al., 2024) adds the delta rule, which writes only what S
gets wrong: u = sigmoid(beta) (v - S^T k). This is both papers' chunkwise form, in which only the chunks are sequential.
One triangular solve gives all the u of a chunk.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from tutelage.backends.torch.autograd import DepthwiseConv1d
from tutelage.batch import Segment
from tutelage.ops import MIN_LOG_DECAY

CHUNKS = 1, 8, 16, 24, 32, 48, 64  # the sizes to choose from
STATE_COST = 12  # handling a chunk's state costs about as much as this many tokens


class StateCache(NamedTuple):
    """A layer's cache for N sequences."""

    conv_states: Tensor  # [N, K - 1, D]: the convolution's last inputs
    states: Tensor  # [N, H, dk, dv]


@dataclass(eq=False)
class _Chunk:
    tokens: range
    segment: int
    parent: "_Chunk | None"
    depth: int
    continues: bool = False  # whether its final state is needed
    place: int = 0  # its index among the chunks of its depth


class ChunkedRecurrence:
    """A `Recurrence`. Roots start from zeros or, with a `cache`, from its rows `places`, which are updated."""

    def __init__(
        self,
        segments: Sequence[Segment],
        device: torch.device,
        cache: Mapping[int, StateCache] | None = None,
        places: Sequence[int] = (),
    ) -> None:
        self._segments, self._device, self._cache, self._places = segments, device, cache, list(places)
        self._spacings: dict[int, list[Tensor]] = {}

    def _tensor(self, values: object) -> Tensor:
        return torch.tensor(values, device=self._device)

    def causal_conv1d(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        reach = weight.shape[2] - 1
        if reach not in self._spacings:
            self._spacings[reach] = self._spacing(reach)
        gather, own, last = self._spacings[reach]
        cache = self._cache[layer].conv_states if self._cache else None
        before = x.new_zeros(reach, len(weight)) if cache is None else cache[self._places].flatten(0, 1)
        spaced = torch.cat([x, before.to(x.dtype)]).index_select(0, gather)
        if cache is not None:
            cache[self._places] = spaced[last].float()
        y = DepthwiseConv1d.apply(spaced, weight.flatten(1).T.to(x.dtype).contiguous()).index_select(0, own)
        return y if bias is None else y + bias.to(y.dtype)

    def _spacing(self, reach: int) -> list[Tensor]:
        """Indices that put `reach` earlier tokens before each segment, find its outputs, and find its last inputs."""
        gather: list[int] = []
        own: list[int] = []
        last: list[range] = []
        for index, segment in enumerate(self._segments):
            first = self._segments[-1].stop + (index * reach if self._cache else 0)
            own += range(len(gather), len(gather) + segment.stop - segment.start)
            parent = segment.parent
            gather += range(first, first + reach) if parent is None else [gather[i] for i in last[parent]]
            gather += range(segment.start, segment.stop)
            last.append(range(len(gather) - reach, len(gather)))
        return [self._tensor(indices) for indices in (gather, own, last)]

    @cached_property
    def _levels(self) -> list[list[_Chunk]]:
        """The chunks of each depth. Those whose final state is needed come first."""
        lengths = [segment.stop - segment.start for segment in self._segments]
        size = min(CHUNKS, key=lambda size: sum(-(-length // size) for length in lengths) * (size + STATE_COST))
        chunks: list[_Chunk] = []
        ends: list[_Chunk] = []
        for index, segment in enumerate(self._segments):
            parent = None if segment.parent is None else ends[segment.parent]
            for start in range(segment.start, segment.stop, size):
                if parent:
                    parent.continues = True
                tokens = range(start, min(start + size, segment.stop))
                parent = _Chunk(tokens, index, parent, parent.depth + 1 if parent else 0, bool(self._cache))
                chunks.append(parent)
            ends.append(chunks[-1])
        chunks.sort(key=lambda chunk: (chunk.depth, not chunk.continues))
        levels = [list(level) for _, level in groupby(chunks, lambda chunk: chunk.depth)]
        for level in levels:
            for place, chunk in enumerate(level):
                chunk.place = place
        return levels

    @cached_property
    def _layout(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each chunk's tokens [N, C], padded with its last; which are real; and where each token is among them."""
        runs = [chunk.tokens for level in self._levels for chunk in level]
        starts, stops = self._tensor([[run.start, run.stop] for run in runs]).split(1, 1)
        tokens = starts + torch.arange(max(map(len, runs)), device=self._device)
        real = tokens < stops
        return tokens.minimum(stops - 1), real, real.flatten().nonzero()[tokens[real].argsort(), 0]

    def scan(self, layer: int, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None) -> Tensor:
        tokens, real, places = self._layout
        real = real[:, None, :, None]

        def chunked(x: Tensor) -> Tensor:
            """[T, heads, d] -> [N, heads, C, d]."""
            rows = tokens[:, None] * x.shape[1] + torch.arange(x.shape[1], device=x.device)[:, None]
            return x.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape).float()

        q, k, v = map(chunked, (q, k, v))
        cumulative = (chunked(log_decay[..., None]) * real).cumsum(2)  # since the chunk's start
        decay = (cumulative - cumulative.mT).clamp(MIN_LOG_DECAY, 0).exp().tril()
        sizes, outputs = list(map(len, self._levels)), []
        solvers: Sequence[Tensor | None] = [None] * len(sizes)
        if beta is not None:
            beta = chunked(beta[..., None]).sigmoid() * real
            # u_i + sum over j < i of beta_i decay_ij (k_i . k_j) u_j = beta_i (v_i - exp(cumulative_i) S^T k_i)
            solvers = torch.linalg.solve_triangular(
                _grouped_mul(k @ k.mT, beta * decay), beta.squeeze(3).diag_embed(), upper=False, unitriangular=True
            ).split(sizes)
        kept, to_end = cumulative.clamp(min=MIN_LOG_DECAY).exp(), decay[..., -1:, :].mT * real
        parts = (part.split(sizes) for part in (q, k, v, _grouped_mul(q @ k.mT, decay), kept, to_end))
        state = None
        for level, solver, q, k, u, reads, kept, to_end in zip(self._levels, solvers, *parts, strict=True):
            state = self._start(layer, level, state)
            if solver is not None:
                u = solver @ (u if state is None else u.addcmul(kept, _grouped_matmul(k, state), value=-1))
            outputs.append(reads @ u if state is None else (reads @ u).addcmul(kept, _grouped_matmul(q, state)))
            if count := sum(chunk.continues for chunk in level):
                written = _grouped_matmul(_first(k, count).mT, _first(u * to_end, count))
                state = written if state is None else written.addcmul(kept[:count, :, -1:], _first(state, count))
                if self._cache:
                    self._cache[layer].states[[self._places[chunk.segment] for chunk in level]] = state
        return torch.cat([y.transpose(1, 2) for y in outputs]).flatten(0, 1).index_select(0, places)

    def _start(self, layer: int, level: list[_Chunk], earlier: Tensor | None) -> Tensor | None:
        """The states from which a level's chunks start, given the last ones of the level before. None is zeros."""
        if earlier is not None:
            parents = [chunk.parent.place for chunk in level if chunk.parent]
            return earlier if parents == list(range(len(earlier))) else earlier.index_select(0, self._tensor(parents))
        return self._cache[layer].states[[self._places[chunk.segment] for chunk in level]] if self._cache else None


def _grouped_mul(shared: Tensor, x: Tensor) -> Tensor:
    """shared [N, G, i, j] * x [N, H, i, j], where each of G groups of neighbouring heads has one matrix of `shared`."""
    return (shared[:, :, None] * x.unflatten(1, (shared.shape[1], -1))).flatten(1, 2)


def _grouped_matmul(shared: Tensor, x: Tensor) -> Tensor:
    """The same for shared @ x. Broadcasting would copy `shared` for each head, and save that for the backward pass."""
    if shared.shape[1] == x.shape[1]:
        return shared @ x
    return torch.einsum("ngij,nghjk->nghik", shared, x.unflatten(1, (shared.shape[1], -1))).flatten(1, 2)


def _first(x: Tensor, count: int) -> Tensor:
    """Even a slice of all of x would cost a copy in the backward pass."""
    return x if count == len(x) else x[:count]
