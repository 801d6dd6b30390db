"""Muon (Jordan et al., 2024): a matrix moves along its momentum, with every singular value set to about 1.

`torch.optim.Muon` always iterates in bf16. On one thread it measured 1.6 times as fast as this with native bf16, but
40 times as slow with torch's fallback for it, which is what most laptops run.
"""

from collections import defaultdict

import torch
from torch import Tensor

from tutelage.backends.kernels import bmm
from tutelage.train.adam import Adam

MOMENTUM = 0.95
_COEFFICIENTS = 3.4445, -4.7750, 2.0315  # a quintic that takes (0, 1] to about 1 in five steps


def orthogonalized(matrices: Tensor) -> Tensor:
    """[N, rows, columns], by Newton-Schulz iteration."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalized(matrices.mT.contiguous()).mT
    x, (a, b, c) = matrices / (matrices.norm(dim=(-2, -1), keepdim=True) + 1e-7), _COEFFICIENTS
    for _ in range(5):
        gram = bmm(x, x.mT, onto=x.new_zeros(*x.shape[:2], x.shape[1]))
        x = bmm(bmm(gram, gram, onto=b * gram, scale=c), x, onto=a * x)
    return x


class Muon(Adam):
    """For the layers' matrices; the rest get AdamW. Steps are scaled to AdamW's size, so one rate serves both."""

    def __init__(self, weights: dict[str, Tensor], decay: float, beta2: float, dtype: torch.dtype) -> None:
        matrices = {name: weight for name, weight in weights.items() if weight.ndim == 2}
        own = {name: weight for name, weight in matrices.items() if name.startswith("layers.") and "router" not in name}
        super().__init__({name: weight for name, weight in weights.items() if name not in own}, decay, beta2)
        self._dtype, self._own = dtype, own
        self.state["muon_momentum"] = {name: torch.zeros_like(weight) for name, weight in own.items()}

    @torch.no_grad()
    def step(self, lr: float) -> None:
        super().step(lr)
        by_shape = defaultdict(list)
        for name, weight in self._own.items():
            by_shape[weight.shape].append((weight, self.state["muon_momentum"][name]))
        for shape, pairs in by_shape.items():
            nesterov = [w.grad.lerp(momentum.lerp_(w.grad, 1 - MOMENTUM), MOMENTUM) for w, momentum in pairs]  # type: ignore[union-attr, arg-type]
            for (weight, _), step in zip(pairs, orthogonalized(torch.stack(nesterov).to(self._dtype)), strict=True):
                weight.mul_(1 - lr * self._decay).sub_(step, alpha=0.2 * lr * max(shape) ** 0.5)
