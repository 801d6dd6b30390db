"""The interfaces through which tokens exchange information. A model is given one for each forward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor


class Recurrence(Protocol):
    """The two stateful operations of recurrent layers."""

    def causal_conv1d(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A depthwise convolution over the last K tokens: x [T, D] and weight [D, 1, K] -> [T, D]."""

    def scan(self, layer: int, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None) -> Tensor:
        """Linear attention whose state decays: Mamba-2's or, given the logits of `beta`, the gated delta rule.

        q, k [T, H or a divisor of it, dk]; v [T, H, dv]; log_decay and beta [T, H] -> [T, H, dv].
        """


class Attend(Protocol):
    def __call__(self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, scale: float) -> Tensor:
        """softmax(scale * q k^T) v over the tokens that each may see: q [T, H, d]; k, v [T, KV, d] -> [T, H, d].

        With no k, the layer shares the keys and values of its `source` layer.
        """

    @property
    def recurrence(self) -> Recurrence: ...


@dataclass(frozen=True)
class Cached:
    """An `Attend` over a KV cache. MLA gives it only the latent, as k with no v, and k then serves as both."""

    attend: Callable[..., Any]
    recurrence: Recurrence

    def __call__(self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, scale: float) -> Tensor:
        return self.attend(layer, q, k, v, scale)
