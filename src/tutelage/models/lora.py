"""LoRA (Hu et al., 2021): freeze a matrix W and train a low-rank update, W + (alpha / rank) B A."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tutelage.backends.kernels import linear, matmul
from tutelage.models.linear import DenseLinear, Linear, swap
from tutelage.models.transformer import Transformer

SCALE = 2  # alpha / rank


class LoRA(Linear):
    """Wraps any linear layer, so QLoRA is this around a quantized one."""

    def __init__(self, base: Linear, rank: int, generator: torch.Generator) -> None:
        super().__init__(base.outputs, base.inputs)
        self.base = base
        bound = base.inputs**-0.5
        self.a = nn.Parameter(torch.empty(rank, base.inputs).uniform_(-bound, bound, generator=generator))
        self.b = nn.Parameter(torch.zeros(base.outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_grouped(x)[0]

    def forward_grouped(self, x: Tensor, *others: Linear) -> Sequence[Tensor]:
        group = [member for member in (self, *others) if isinstance(member, LoRA)]
        if len(group) <= len(others):
            return super().forward_grouped(x, *others)
        ys = self.base.forward_grouped(x, *(member.base for member in group[1:]))
        if torch.compiler.is_compiling():  # it fuses these itself, and torch 2.11 cannot trace `_AddUpdates`
            return [y + linear(SCALE * linear(x, own.a, None), own.b, None) for y, own in zip(ys, group, strict=True)]
        return _AddUpdates.apply(x, *ys, *(member.a for member in group), *(member.b for member in group))

    def dense(self) -> Tensor:
        return torch.addmm(self.base.dense().float(), self.b.float(), self.a.float(), alpha=SCALE)

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        return self.base.bias


class _AddUpdates(torch.autograd.Function):
    """y += SCALE x A^T B^T in place, for each y, A and B.

    Matmuls this thin are mostly call overhead, so the As are stacked, and the whole update is one autograd node.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        count = len(tensors) // 3
        ys, a, bs = tensors[:count], torch.cat(tensors[count:-count]), tensors[-count:]
        ctx.ranks = [b.shape[1] for b in bs]
        lows = [low.contiguous() for low in matmul(x, a.T, scale=SCALE).split(ctx.ranks, 1)]
        ctx.save_for_backward(x, *tensors[count:], *lows)
        ctx.mark_dirty(*ys)
        return tuple(matmul(low, b.T, onto=y) for y, low, b in zip(ys, lows, bs, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, *rest), count = ctx.saved_tensors, len(grads)
        a, bs, lows = torch.cat(rest[:count]), rest[count:-count], rest[-count:]
        grad_low = torch.cat([matmul(grad, b, scale=SCALE) for grad, b in zip(grads, bs, strict=True)], 1)
        grad_x = matmul(grad_low, a) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[-1]:  # a frozen adapter, as a reward model's under its critic
            return grad_x, *grads, *[None] * (2 * count)
        grad_bs = (matmul(grad.T, low, dtype=a.dtype) for grad, low in zip(grads, lows, strict=True))
        return grad_x, *grads, *matmul(grad_low.T, x, dtype=a.dtype).split(ctx.ranks), *grad_bs


class TunedRows(Linear):
    """A frozen vocabulary matrix in which a few tokens' rows are trained."""

    ids: Tensor

    def __init__(self, base: Linear, ids: Sequence[int]) -> None:
        super().__init__(base.outputs, base.inputs)
        self.base, self.bias = base, None
        self.register_buffer("ids", torch.tensor(ids), persistent=False)
        self.rows = nn.Parameter(base.lookup(self.ids).detach())

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x).index_copy(1, self.ids, linear(x, self.rows, None))

    def lookup(self, ids: Tensor) -> Tensor:
        tuned = ids[:, None] == self.ids
        return torch.where(tuned.any(1, keepdim=True), tuned.float() @ self.rows, self.base.lookup(ids))

    def dense(self) -> Tensor:
        frozen = self.base.dense()
        return frozen.index_copy(0, self.ids, self.rows.to(frozen.dtype))


def add_lora(model: Transformer, rank: int, seed: int, tuned_tokens: Sequence[int] = ()) -> None:
    """Freeze the model and add LoRA to every linear of its layers. The embeddings of `tuned_tokens` train too."""
    model.requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    swap(model.layers, lambda layer: LoRA(layer, rank, generator))
    if model.score:
        model.score.requires_grad_()
    if tuned_tokens:
        model.map_vocabulary(lambda layer: TunedRows(layer, tuned_tokens), per_layer=False)


@torch.no_grad()
def merge(model: Transformer) -> None:
    """Merge each adapter into its base, dequantizing it if need be."""
    swap(model, lambda layer: DenseLinear(layer.dense(), layer.bias))
