"""The runner for a quantized model on a CPU: its forward pass is recorded once, and replayed by Numba kernels."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from tutelage.engine.runner import HEAD_ROWS
from tutelage.engine.scheduler import Scheduler, Span
from tutelage.hardware import untouched
from tutelage.kernels.cpu.instruction import PAGE, STEP
from tutelage.kernels.cpu.record import Recorder
from tutelage.kernels.packing import GROUP, round_up
from tutelage.kernels.reference import LONG
from tutelage.model.attention import Cached
from tutelage.model.transformer import Transformer


class ReplayRunner:
    """It is also the `Recurrence` of the pass that it records. Each layer's cache is made as the pass reaches it."""

    def __init__(self, model: Transformer, scheduler: Scheduler) -> None:
        from tutelage.kernels.cpu.attention import TILE
        from tutelage.kernels.cpu.replay import replay

        self._config, self._scheduler, width = model.config, scheduler, scheduler.page_table.shape[1]
        self._replay, self._threads = replay, torch.get_num_threads()
        self.pages: dict[int, tuple[Tensor, Tensor]] = {}
        self.states: list[Tensor] = []
        self._caches: dict[int, dict[str, Any]] = {}

        body, head = Recorder(scheduler.step_tokens), Recorder(HEAD_ROWS)
        tokens, self._tokens = body.input(1, torch.int32)
        turns, self._turns = body.input(1, torch.int32)
        hidden, self._hidden = head.input(model.config.width, torch.float32)
        self._body = body.finish(model(tokens, turns, Cached(self._attend, self)))
        self._head = head.finish(cast(Any, model.logits(hidden)))

        self._positions, self._slots = np.zeros((2, scheduler.step_tokens), np.int32)
        self._scratch = np.zeros((self._threads, TILE, width * PAGE), np.float32)
        positions, slots, scratch = (array.ctypes.data for array in (self._positions, self._slots, self._scratch))
        self._step = np.array([(0, positions, slots, width, scratch)], STEP)

    def _attend(self, layer: int, q: Any, k: Any, v: Any, scale: float) -> Any:
        mixer, scheduler = self._config.layers[layer].mixer, self._scheduler
        if mixer.source is None:
            (heads, key_width, value_width), (pool, table) = mixer.cached, scheduler.pages_of(mixer)
            keys = untouched(pool.count * heads * PAGE * key_width, torch.float16)
            values = untouched(pool.count * heads * PAGE * round_up(value_width, GROUP), torch.float16)
            self.pages[layer] = (
                keys.view(pool.count, heads, -1, PAGE).mT,
                values.view(pool.count, len(values) // pool.count),
            )
            own = {"keys": keys, "values": values if v else None}
            self._caches[layer] = own | {"table": torch.from_numpy(table), "kv_heads": heads}
        cache = self._caches[layer if mixer.source is None else mixer.source]
        return q.attend(k, v, scale, mixer.window or self._config.context, **cache)

    def _state(self, size: int) -> tuple[Tensor, Tensor]:
        self.states.append(untouched(self._scheduler.room.states * size, torch.float32).view(-1, size))
        return self.states[-1], torch.from_numpy(self._scheduler.state_table)

    def convolve(self, layer: int, x: Any, taps: Tensor) -> Any:
        return x.convolve(taps, *self._state((taps.shape[2] - 1) * x.stride))

    def recur(self, layer: int, q: Any, k: Any, v: Any, write: Any, fade: Any) -> Any:
        return q.recur(k, v, write, fade, *self._state(v.heads * k.width * round_up(v.width, GROUP)))

    def run(self, spans: list[Span]) -> None:
        row = 0
        for span in spans:
            rows = slice(row, row := row + span.stop - span.start)
            self._tokens[rows] = span.tokens
            self._positions[rows] = np.arange(span.start, span.stop)
            self._turns[rows] = self._positions[rows] + LONG * span.sequence.long
            self._slots[rows] = span.sequence.slot
        self._step["rows"] = row
        self._replay(self._body.instructions, self._step, self._threads)

    def logits(self, rows: list[int]) -> np.ndarray:
        self._hidden[: len(rows)] = self._body.result[rows]
        self._step["rows"] = len(rows)
        self._replay(self._head.instructions, self._step, self._threads)
        return self._head.result[: len(rows)]
