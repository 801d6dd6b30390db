"""The runner for a GPU. A step is one copy to the device and one CUDA graph, and the host waits for neither."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutelage.backends.attention import Cached
from tutelage.backends.cuda.graphs import GraphPool, download, padded_size, upload
from tutelage.backends.cuda.matvec import MAX_EXPERT_TOKENS, packed_experts
from tutelage.backends.cuda.paged_attention import Tiles, append, paged_attention
from tutelage.backends.cuda.recurrence import StepRecurrence
from tutelage.backends.cuda.sampling import draw_tokens
from tutelage.backends.runner import Draw
from tutelage.backends.torch.runner import TorchRunner
from tutelage.ops import LONG_ROPE
from tutelage.packing import PAGE, round_up

if TYPE_CHECKING:
    from tutelage.engine.scheduler import Scheduler, Span
    from tutelage.models.transformer import Transformer

PREFILL_TILE = 32  # tokens that read a sequence's keys together, in a step that has a prompt
LISTS = 12  # that describe a step, each as long as the step: 4 of its rows, 5 of its tiles and 3 of its spans


class Shape(NamedTuple):
    """Steps of one shape share a graph."""

    rows: int  # with padding
    tile: int

    @property
    def stride(self) -> int:
        """Triton compiles a kernel again for each alignment of its arguments, so every list starts at 16 bytes."""
        return round_up(self.rows, 4)


class GraphRunner(TorchRunner):
    """A `DeviceRunner`."""

    def __init__(self, model: Transformer, scheduler: Scheduler) -> None:
        super().__init__(model, scheduler)
        self._tables = [scheduler.page_table, scheduler.window_table][: 1 + bool(scheduler.cache.window)]
        size = LISTS * self._shape(scheduler.step_tokens, 1).stride + sum(table.size for table in self._tables)
        self._inputs = torch.zeros(size, dtype=torch.int32, device=model.device)
        self._drawn = torch.zeros(len(scheduler.page_table), dtype=torch.int32, device=model.device)
        self._pool = GraphPool() if self._inputs.is_cuda else None
        self._graphs: dict[Shape, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        # Experts in any other step are given their rows by the host, which a graph cannot capture.
        routed = [experts for layer in model.layers.values() if (experts := getattr(layer.mlp, "experts", None))]
        plain = all(packed_experts([expert.down for expert in experts]) for experts in routed)
        self._most_captured = MAX_EXPERT_TOKENS * plain if routed else len(self._inputs)

    @torch.no_grad()
    def refresh(self) -> None:
        """The graphs read the layers' weights where they lie. Only the head may be a copy."""
        self.head = self._model.lm_head(self._model.norm.dtype)

    @staticmethod
    def _shape(rows: int, longest: int) -> Shape:
        return Shape(padded_size(rows, 2 if rows <= 64 else 4), PREFILL_TILE if longest > 12 else 1)

    @torch.inference_mode()
    def run(self, spans: list[Span]) -> None:
        sizes = [span.stop - span.start for span in spans]
        shape = self._shape(sum(sizes), max(sizes))
        inputs = upload(self._describe(spans, shape), self._inputs.device)
        self._inputs[: len(inputs)] = inputs
        if shape in self._graphs:
            graph, self._hidden = self._graphs[shape]
            graph.replay()
            return
        self._hidden = self._forward(shape)  # which also compiles the kernels
        if self._pool and shape.rows <= self._most_captured:
            self._graphs[shape] = self._pool.capture(partial(self._forward, shape))

    def _describe(self, spans: list[Span], shape: Shape) -> np.ndarray:
        """The lists that `_forward` reads, and then the pages of each span's sequence."""
        tokens: list[int] = []
        positions: list[int] = []
        tiles, whole, pages, offset = [], [], [], 0
        for span in spans:
            slot, count, first = span.sequence.slot, -(-span.stop // PAGE), len(tokens)
            starts = range(span.start, span.stop, shape.tile)
            tiles += [
                (first + at - span.start, min(shape.tile, span.stop - at), at, offset, offset + count) for at in starts
            ]
            whole.append((first, span.stop - span.start, self._scheduler.state_table[slot], slot, span.sequence.long))
            tokens += span.tokens
            positions += range(span.start, span.stop)
            pages += [table[slot, :count] for table in self._tables]
            offset += count * len(self._tables)
        lists, at, by_span = np.zeros((LISTS, shape.stride), np.int32), np.array(positions), np.array(whole).T
        slots, long = by_span[3:].repeat(by_span[1], 1)
        lists[:2, : len(at)], lists[2:4] = (tokens, at + LONG_ROPE * long), -1
        for places, table in zip(lists[2:4], self._tables, strict=False):
            places[: len(at)] = table[slots, at // PAGE] * PAGE + at % PAGE
        lists[4:9, : len(tiles)], lists[9:, : len(spans)] = np.array(tiles).T, by_span[:3]
        return np.concatenate([lists.ravel(), *pages])

    def _forward(self, shape: Shape) -> Tensor:
        lists, pages = self._inputs.tensor_split([LISTS * shape.stride])
        lists, spans = lists.view(LISTS, -1)[:, : shape.rows], len(self._drawn)
        tokens, rope_positions, *places = lists[:4]
        firsts, counts, positions, *offsets = lists[4:9, : spans + shape.rows // shape.tile]

        def attend(layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, scale: float) -> Tensor:
            mixer = self._mixers[layer]
            pool, window = self._scheduler.cache.in_window_pool(mixer), mixer.window or self._model.config.max_seq_len
            keys, values = self.kv_cache[layer if mixer.source is None else mixer.source]
            if k is not None:
                append(k, v, keys, values, places[pool])
            tiles = Tiles(firsts, counts, positions, offsets[pool], pages, shape.tile)
            return paged_attention(q, keys, values if values.numel() else keys, tiles, scale, window)

        tokens = tokens.where(tokens >= 0, self._drawn[(~tokens).clamp(min=0)])
        return self._model(
            tokens, rope_positions, Cached(attend, StepRecurrence(self._state_caches, *lists[9:, :spans]))
        )

    @torch.inference_mode()
    def draw(self, rows: list[int], draws: Sequence[Draw]) -> Callable[[], list[tuple[int, float]]]:
        is_run = rows[-1] - rows[0] + 1 == len(rows)
        hidden = self._hidden[slice(rows[0], rows[-1] + 1) if is_run else upload(np.array(rows), self._hidden.device)]
        tokens, logprobs = draw_tokens(self.head.logits(hidden), draws)
        self._drawn[: len(rows)] = tokens
        fetch = download(torch.stack([tokens.float(), logprobs], 1))
        return lambda: [(int(token), logprob) for token, logprob in fetch().tolist()]
