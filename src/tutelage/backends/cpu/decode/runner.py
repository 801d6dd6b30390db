"""The runners for packed weights on a CPU: a forward pass is recorded once, and replayed by Numba kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from tutelage.backends.attention import Cached
from tutelage.backends.cpu.decode.attention import TILE
from tutelage.backends.cpu.decode.instruction import STEP
from tutelage.backends.cpu.decode.record import Recorder
from tutelage.backends.cpu.decode.replay import replay
from tutelage.backends.runner import HEAD_ROWS
from tutelage.hardware import lazy_zeros
from tutelage.ops import LONG_ROPE
from tutelage.packing import GROUP, PAGE, round_up

if TYPE_CHECKING:
    from tutelage.engine.scheduler import Scheduler, Span
    from tutelage.models.transformer import Transformer


class ReplayRunner:
    """It is also the `Recurrence` of the pass that it records. A layer's cache is allocated as that pass reaches it."""

    cache_dtype = torch.float16
    cache_itemsize: ClassVar[int | None] = cache_dtype.itemsize

    def __init__(self, model: Transformer, scheduler: Scheduler) -> None:
        self._config, self._scheduler, width = model.config, scheduler, scheduler.page_table.shape[1]
        self._threads = torch.get_num_threads()
        self.kv_cache: dict[int, tuple[Tensor, Tensor]] = {}
        self.states: list[Tensor] = []
        self._caches: dict[int, dict[str, Any]] = {}

        body, head = Recorder(scheduler.step_tokens), Recorder(HEAD_ROWS)
        tokens, self._tokens = body.input(1, torch.int32)
        rope_positions, self._rope_positions = body.input(1, torch.int32)
        hidden, self._hidden = head.input(model.config.hidden_size, torch.float32)
        self._body = body.finish(model(tokens, rope_positions, Cached(self._attend, self)))
        self._head = head.finish(cast(Any, model.logits(hidden)))

        self._positions, self._slots = np.zeros((2, scheduler.step_tokens), np.int32)
        self._scratch = np.zeros((self._threads, TILE, width * PAGE), np.float32)
        positions, slots, scratch = (array.ctypes.data for array in (self._positions, self._slots, self._scratch))
        self._step = np.array([(0, positions, slots, width, scratch, 0)], STEP)

    def _attend(self, layer: int, q: Any, k: Any, v: Any, scale: float) -> Any:
        mixer, scheduler = self._config.layers[layer].mixer, self._scheduler
        if mixer.source is None:
            (heads, key_width, value_width), (pool, table) = mixer.cached, scheduler.pages_of(mixer)
            keys = lazy_zeros(pool.count * heads * PAGE * key_width, self.cache_dtype)
            values = lazy_zeros(pool.count * heads * PAGE * round_up(value_width, GROUP), self.cache_dtype)
            key_pages = keys.view(pool.count, heads, -1, PAGE).mT
            self.kv_cache[layer] = key_pages, values.view(pool.count, len(values) // pool.count)
            own = {"keys": keys, "values": values if v else None, "itemsize": keys.itemsize}
            self._caches[layer] = own | {"table": torch.from_numpy(table), "kv_heads": heads}
        cache = self._caches[layer if mixer.source is None else mixer.source]
        return q.attend(k, v, scale, mixer.window or self._config.max_seq_len, **cache)

    def _state(self, size: int) -> tuple[Tensor, Tensor]:
        self.states.append(lazy_zeros(self._scheduler.cache.states * size, torch.float32).view(-1, size))
        return self.states[-1], torch.from_numpy(self._scheduler.state_table)

    def causal_conv1d(self, layer: int, x: Any, weight: Tensor, bias: Tensor | None) -> Any:
        return x.causal_conv1d(weight, bias, *self._state((weight.shape[2] - 1) * x.stride))

    def scan(self, layer: int, q: Any, k: Any, v: Any, log_decay: Any, beta: Any) -> Any:
        return q.scan(k, v, log_decay, beta, *self._state(v.heads * k.width * round_up(v.width, GROUP)))

    def run(self, spans: list[Span]) -> None:
        row = 0
        for span in spans:
            rows = slice(row, row := row + span.stop - span.start)
            self._tokens[rows] = span.tokens
            self._positions[rows] = np.arange(span.start, span.stop)
            self._rope_positions[rows] = self._positions[rows] + LONG_ROPE * span.sequence.long
            self._slots[rows] = span.sequence.slot
        self._step["rows"] = row
        replay(self._body.instructions, self._step, self._threads)

    def logits(self, rows: list[int]) -> np.ndarray:
        self._hidden[: len(rows)] = self._body.result[rows]
        self._step["rows"] = len(rows)
        replay(self._head.instructions, self._step, self._threads)
        return self._head.result[: len(rows)]


class ExactReplayRunner(ReplayRunner):
    """Weights that are not quantized get a cache that is not rounded either."""

    cache_dtype = torch.float32
    cache_itemsize = cache_dtype.itemsize

    def __init__(self, model: Transformer, scheduler: Scheduler) -> None:
        super().__init__(model, scheduler)
        self._model = model

    @property
    def head(self) -> Any:
        """With this, the engine scores given text in packed batches, which is faster for exact weights."""
        return self._model.lm_head(torch.float32)
