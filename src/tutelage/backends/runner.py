"""What the engine needs of a device: to compute a step, and to own the KV cache's tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol, runtime_checkable

import numpy as np
from torch import Tensor

if TYPE_CHECKING:
    from tutelage.engine.scheduler import Scheduler, Span
    from tutelage.models.transformer import Transformer

HEAD_ROWS = 64  # the most rows of logits that exist at once on the host
BLOCK = 256  # a draw from all tokens picks a block of this many, and then a token of the block


class Edit(NamedTuple):
    """A change to some tokens' logits."""

    tokens: np.ndarray
    amounts: np.ndarray  # in fp32


class Draw(NamedTuple):
    """All that decides a token, given its logits. The fields apply in this order."""

    bias: Edit | None  # added
    repetition: Edit | None  # divides a positive logit and multiplies a negative one, once for each distinct token
    frequency: Edit | None  # added
    allowed: np.ndarray | None  # a bit for each token, the lowest first
    scale: float  # 1 / temperature
    top_k: int  # 0 keeps every token
    top_p: float
    min_p: float
    random: tuple[float, ...]  # in [0, 1): none takes the likeliest token, one draws from the top, and two from all


class Runner(Protocol):
    cache_itemsize: ClassVar[int | None]  # bytes of a cached number; None for the model's own type
    kv_cache: dict[int, tuple[Tensor, Tensor]]  # by layer, views of its keys [pages, _, _, d] and values [pages, ...]
    states: list[Tensor]  # the recurrent layers' tensors, each [states, ...]

    def __init__(self, model: Transformer, scheduler: Scheduler) -> None: ...

    def run(self, spans: list[Span]) -> None:
        """Compute the spans as one flat batch, and cache their keys and values."""

    def logits(self, rows: list[int]) -> np.ndarray:
        """[len(rows), V] for at most HEAD_ROWS tokens of the last step, valid until the next call."""


@runtime_checkable
class DeviceRunner(Protocol):
    """A runner that works while the host goes on. In a step, the token `~i` stands for the last `draw`'s i-th."""

    def refresh(self) -> None:
        """Follow the model's weights, which were changed in place."""

    def draw(self, rows: list[int], draws: Sequence[Draw]) -> Callable[[], list[tuple[int, float]]]:
        """Start to draw after these tokens of the last step. The function waits for each token and log-probability."""
