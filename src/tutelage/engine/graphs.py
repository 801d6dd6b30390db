"""The runner for a GPU. A step's hundreds of launches cost more than its work, so they are recorded and replayed."""

import numpy as np
import torch
from torch import Tensor

from tutelage.config import AttentionConfig
from tutelage.engine.scheduler import Scheduler, Span
from tutelage.engine.torch_runner import TorchRunner
from tutelage.kernels.cpu.instruction import PAGE
from tutelage.kernels.cuda.attention import paged_attention
from tutelage.kernels.reference import LONG
from tutelage.model.attention import Cached
from tutelage.model.transformer import Transformer


class GraphRunner(TorchRunner):
    """A step is padded to a power of two, for which there is one CUDA graph. Padding has a spare slot and page."""

    spare_pages = 1

    def __init__(self, model: Transformer, scheduler: Scheduler) -> None:
        super().__init__(model, scheduler)
        (self._spare_slot, width), device = scheduler.page_table.shape, model.device
        pools = [scheduler.pool, scheduler.recent][: 1 + bool(scheduler.room.window)]
        self._tables = [torch.full((self._spare_slot + 1, width), pool.count, device=device).int() for pool in pools]
        # The token, position, rotary position and slot of each row.
        self._inputs = torch.zeros(4, 2 * scheduler.step_tokens, dtype=torch.long, device=device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        # Experts, and the indices of latent and recurrent layers, go through the CPU in each step, which no graph can.
        plain = all(isinstance(mixer, AttentionConfig) for mixer in self._mixers)
        self._records = device.type == "cuda" and plain and not model.routers

    @torch.inference_mode()
    def run(self, spans: list[Span]) -> None:
        rows = [
            (token, at, at + LONG * span.sequence.long, span.sequence.slot)
            for span in spans
            for at, token in enumerate(span.tokens, span.start)
        ]
        size, self._forest = len(rows) if self.states else 1 << (len(rows) - 1).bit_length(), self._recurrence(spans)
        self._inputs[:, :size] = torch.from_numpy(np.array(rows + [(0, 0, 0, self._spare_slot)] * (size - len(rows))).T)
        for own, table in zip(self._tables, (self._scheduler.page_table, self._scheduler.recent_table), strict=False):
            own[:-1] = torch.from_numpy(table)
        if not self._records:
            self._hidden = self._forward(size)
            return
        if size not in self._graphs:
            self._graphs[size] = self._record(size)
        graph, self._hidden = self._graphs[size]
        graph.replay()

    def _record(self, size: int) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        self._forward(size)  # compiles the kernels. It writes to the cache just what the replay will
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # another thread may be loading a model
            return graph, self._forward(size)

    def _forward(self, size: int) -> Tensor:
        tokens, positions, turns, slots = self._inputs[:, :size]
        places = [table[slots, positions // PAGE] * PAGE + positions % PAGE for table in self._tables]

        def attend(layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, scale: float) -> Tensor:
            mixer = self._mixers[layer]
            kind, window = self._scheduler.room.is_recent(mixer), mixer.window or self._model.config.context
            keys, values = self._store(layer, places[kind], k, v)
            return paged_attention(q, keys, values, self._tables[kind], positions, slots, scale, window)

        return self._model(tokens, turns, Cached(attend, self._forest))
