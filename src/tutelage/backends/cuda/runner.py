"""The runner for a GPU. A step's hundreds of kernel launches cost more than its work, so it is a CUDA graph."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from tutelage.backends.attention import Cached
from tutelage.backends.cuda.paged_attention import paged_attention
from tutelage.backends.torch.runner import TorchRunner
from tutelage.config import AttentionConfig
from tutelage.ops import LONG_ROPE
from tutelage.packing import PAGE

if TYPE_CHECKING:
    from tutelage.engine.scheduler import Scheduler, Span
    from tutelage.models.transformer import Transformer


class GraphRunner(TorchRunner):
    """A step is padded to a power of two, with one graph for each size. Padding writes to a spare slot and page."""

    spare_pages = 1

    def __init__(self, model: Transformer, scheduler: Scheduler) -> None:
        super().__init__(model, scheduler)
        (self._spare_slot, width), device = scheduler.page_table.shape, model.device
        pools = [scheduler.pool, scheduler.window_pool][: 1 + bool(scheduler.cache.window)]
        self._tables = [torch.full((self._spare_slot + 1, width), pool.count, device=device).int() for pool in pools]
        # The token, position, RoPE position and slot of each row.
        self._inputs = torch.zeros(4, 2 * scheduler.step_tokens, dtype=torch.long, device=device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        # MoE, MLA and recurrent layers exchange data with the host at each step, which a graph cannot capture.
        plain = all(isinstance(mixer, AttentionConfig) for mixer in self._mixers)
        self._captures = self._inputs.is_cuda and plain and not model.routers

    @torch.inference_mode()
    def run(self, spans: list[Span]) -> None:
        rows = [
            (token, at, at + LONG_ROPE * span.sequence.long, span.sequence.slot)
            for span in spans
            for at, token in enumerate(span.tokens, span.start)
        ]
        size = len(rows) if self.states else 1 << (len(rows) - 1).bit_length()
        self._step_recurrence = self._recurrence(spans)
        self._inputs[:, :size] = torch.from_numpy(np.array(rows + [(0, 0, 0, self._spare_slot)] * (size - len(rows))).T)
        for own, table in zip(self._tables, (self._scheduler.page_table, self._scheduler.window_table), strict=False):
            own[:-1] = torch.from_numpy(table)
        if not self._captures:
            self._hidden = self._forward(size)
            return
        if size not in self._graphs:
            self._graphs[size] = self._capture(size)
        graph, self._hidden = self._graphs[size]
        graph.replay()

    def _capture(self, size: int) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        self._forward(size)  # compiles the kernels. The replay overwrites what this caches
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # another thread may be loading a model
            return graph, self._forward(size)

    def _forward(self, size: int) -> Tensor:
        tokens, positions, rope_positions, slots = self._inputs[:, :size]
        places = [table[slots, positions // PAGE] * PAGE + positions % PAGE for table in self._tables]

        def attend(layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, scale: float) -> Tensor:
            mixer = self._mixers[layer]
            kind, window = self._scheduler.cache.in_window_pool(mixer), mixer.window or self._model.config.max_seq_len
            keys, values = self._store(layer, places[kind], k, v)
            return paged_attention(q, keys, values, self._tables[kind], positions, slots, scale, window)

        return self._model(tokens, rope_positions, Cached(attend, self._step_recurrence))
