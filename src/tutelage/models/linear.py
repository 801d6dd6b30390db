"""Linear layers, which also serve as embeddings. Quantized and LoRA subclasses are swapped in from outside."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from tutelage.backends import kernels
from tutelage.packing import Layout


class Linear(nn.Module, ABC):
    """x [T, inputs] -> [T, outputs], by a matrix [outputs, inputs] that a subclass may store in any form."""

    layout: ClassVar[Layout] = "dense"
    bias: Tensor | None

    def __init__(self, outputs: int, inputs: int) -> None:
        super().__init__()
        self.outputs, self.inputs = outputs, inputs

    @abstractmethod
    def dense(self) -> Tensor:
        """The effective weight: dequantized, and with any LoRA update merged."""

    def forward_grouped(self, x: Tensor, *others: "Linear") -> Sequence[Tensor]:
        """Apply this layer and others to the same x. A subclass may share work between them."""
        return [linear(x) for linear in (self, *others)]

    def lookup(self, ids: Tensor) -> Tensor:
        """Rows of the matrix, as an embedding reads them."""
        return kernels.embedding(ids, self.dense())

    def for_logits(self, dtype: torch.dtype) -> Tensor:
        """An LM head's weight in `dtype`. Subtracting the mean row changes no softmax, and lessens rounding error."""
        matrix = self.dense()
        return matrix if matrix.dtype == dtype else (matrix - matrix.detach().mean(0)).to(dtype)


class DenseLinear(Linear):
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(*weight.shape)
        self.weight = nn.Parameter(weight)
        self.bias = None if bias is None else nn.Parameter(bias)
        self._for_logits: Tensor | None = None

    @classmethod
    def empty(cls, outputs: int, inputs: int, bias: bool = False) -> "DenseLinear":
        return cls(torch.empty(outputs, inputs), torch.empty(outputs) if bias else None)

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.weight, self.bias)

    def dense(self) -> Tensor:
        return self.weight

    def for_logits(self, dtype: torch.dtype) -> Tensor:
        if self.weight.requires_grad or self.weight.dtype == dtype:
            return super().for_logits(dtype)
        if self._for_logits is None:
            self._for_logits = super().for_logits(dtype)
        return self._for_logits


class LMHead(NamedTuple):
    """An LM head as a plain matrix, for fused losses that compute their own gradients."""

    matrix: Tensor  # [V, D]
    cap: float | None

    def logits(self, hidden: Tensor) -> Tensor:
        logits = kernels.linear(hidden, self.matrix, None)
        return logits.float().div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits

    def before_cap(self, grad: Tensor, logits: Tensor) -> Tensor:
        """Backpropagate through the soft cap: grad * (1 - (logits / cap)^2), in the matrix's type."""
        if self.cap:
            grad = grad.addcmul(grad * logits, logits, value=-(self.cap**-2))
        return grad.to(self.matrix.dtype)


def has_flat_columns(vocabulary: Tensor) -> bool:
    """Whether some columns are nearly the same for all tokens, as in GPT-2.

    They multiply huge activations and put every logit near -100, where bf16 or INT8 rounding swamps the differences.
    """
    spreads = vocabulary.detach()[:: 1 + len(vocabulary) // 2048].float().std(0)
    return bool(spreads.min() < 0.2 * spreads.median())


Convert = Callable[[str, Linear], Linear]  # given a linear's name in the model, what to put in its place


def named_linears(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Linear]]:
    """Each outermost linear under `module`, with its name. One may be replaced as soon as it is given."""
    for name in [name for name, _ in module.named_children()]:
        child = getattr(module, name)
        yield from [(prefix + name, child)] if isinstance(child, Linear) else named_linears(child, f"{prefix}{name}.")


def swap(module: nn.Module, make: Callable[[Linear], Linear]) -> None:
    """Replace the linears one at a time, so that the model is never held twice."""
    for name, linear in named_linears(module):
        module.set_submodule(name, make(linear))
