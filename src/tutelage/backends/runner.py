"""What the engine needs of a device: to compute a step, and to own the KV cache's tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Protocol

import numpy as np
from torch import Tensor

if TYPE_CHECKING:
    from tutelage.engine.scheduler import Scheduler, Span
    from tutelage.models.transformer import Transformer

HEAD_ROWS = 64  # the most rows of logits that exist at once


class Runner(Protocol):
    cache_itemsize: ClassVar[int | None]  # bytes of a cached number; None for the model's own type
    kv_cache: dict[int, tuple[Tensor, Tensor]]  # by layer, views of its keys [pages, _, _, d] and values [pages, ...]
    states: list[Tensor]  # the recurrent layers' tensors, each [states, ...]

    def __init__(self, model: Transformer, scheduler: Scheduler) -> None: ...

    def run(self, spans: list[Span]) -> None:
        """Compute the spans as one flat batch, and cache their keys and values."""

    def logits(self, rows: list[int]) -> np.ndarray:
        """[len(rows), V] for at most HEAD_ROWS tokens of the last step, valid until the next call."""
