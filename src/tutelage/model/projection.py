"""Matrices that can be applied or looked up in. Quantization and LoRA are further kinds, swapped in from outside."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tutelage.backends import kernels


class Projection(nn.Module, ABC):
    """A map from `inputs` to `outputs`, whose matrix is [outputs, inputs]. Calling it applies it to x [T, inputs]."""

    def __init__(self, outputs: int, inputs: int) -> None:
        super().__init__()
        self.outputs, self.inputs = outputs, inputs

    @abstractmethod
    def dense(self) -> Tensor:
        """The effective matrix."""

    def beside(self, x: Tensor, *others: "Projection") -> Sequence[Tensor]:
        """This projection and others of the same x. A kind that can share work between them does."""
        return [projection(x) for projection in (self, *others)]

    def lookup(self, ids: Tensor) -> Tensor:
        """Rows of the matrix, as an embedding reads them."""
        return kernels.embedding(ids, self.dense())

    def for_logits(self, dtype: torch.dtype) -> Tensor:
        """The matrix of a head, in `dtype`. Before any rounding it loses its mean row, which a softmax cannot see."""
        matrix = self.dense()
        return matrix if matrix.dtype == dtype else (matrix - matrix.detach().mean(0)).to(dtype)

    @property
    def offset(self) -> Tensor | None:
        """The effective bias."""
        return None


class Dense(Projection):
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(*weight.shape)
        self.weight = nn.Parameter(weight)
        self.bias = None if bias is None else nn.Parameter(bias)
        self._for_logits: Tensor | None = None

    @classmethod
    def empty(cls, outputs: int, inputs: int, bias: bool = False) -> "Dense":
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

    @property
    def offset(self) -> Tensor | None:
        return self.bias


class Exit(NamedTuple):
    """A head, for code that takes its gradients by hand."""

    matrix: Tensor  # [V, D]
    cap: float | None

    def logits(self, hidden: Tensor) -> Tensor:
        logits = kernels.linear(hidden, self.matrix, None)
        return logits.float().div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits

    def before_cap(self, slope: Tensor, logits: Tensor) -> Tensor:
        """Turn a gradient by these logits into the one by the product, in the matrix's type."""
        if self.cap:
            slope = slope.addcmul(slope * logits, logits, value=-(self.cap**-2))
        return slope.to(self.matrix.dtype)


def has_flat_columns(vocabulary: Tensor) -> bool:
    """Whether some columns are nearly the same for all tokens, as in GPT-2.

    Those meet huge activations and put every logit near -100, where rounding swamps the differences that matter.
    """
    spreads = vocabulary.detach()[:: 1 + len(vocabulary) // 2048].float().std(0)
    return bool(spreads.min() < 0.2 * spreads.median())


Convert = Callable[[str, Projection], Projection]  # given a projection's name in the model, what to put in its place


def projections(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Projection]]:
    """Each outermost projection under `module`, with its name. One may be replaced as soon as it is given."""
    for name in [name for name, _ in module.named_children()]:
        child = getattr(module, name)
        yield from [(prefix + name, child)] if isinstance(child, Projection) else projections(child, f"{prefix}{name}.")


def swap(module: nn.Module, make: Callable[[Projection], Projection]) -> None:
    """Replace the projections one at a time, so that the model is never held twice."""
    for name, projection in projections(module):
        module.set_submodule(name, make(projection))
