"""Operations with their backward passes written out, where autograd's would keep more or take longer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tutelage.hardware import HAS_TRITON
from tutelage.kernels.fused.ops import multiply
from tutelage.kernels.packing import Packed, unpack

FEW_ROWS = 256  # past these, a product repays unpacking its weight


class PackedProduct(torch.autograd.Function):
    """Unpacks the weight again for the backward pass, so that no float copy of it outlives a product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Packed) -> Tensor:
        ctx.weight = weight
        if x.is_cuda and HAS_TRITON and 0 < len(x) <= FEW_ROWS:
            from tutelage.kernels.cuda.linear import packed_product

            return packed_product(x, weight)
        return multiply(x, unpack(weight, x.dtype).T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return multiply(grad, unpack(ctx.weight, grad.dtype)), None


class RmsNorm(torch.autograd.Function):
    """weight * x / sqrt(mean(x^2) + eps). Keeps one copy of the activations, in `dtype`, in place of two in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        unit = x * scale
        ctx.save_for_backward(unit.to(dtype), scale, weight)
        return (unit * weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        unit, scale, weight = ctx.saved_tensors
        unit, grad = unit.to(scale.dtype), grad.to(scale.dtype)
        grad_weight = (grad * unit).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        grad = grad * weight
        along = (grad * unit).mean(-1, keepdim=True)
        return grad.addcmul_(unit, along, value=-1).mul_(scale), grad_weight, None, None


class Rotation(torch.autograd.Function):
    """The gradient of a rotation is the rotation back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
        ctx.save_for_backward(sin, cos)
        return _turn(x, sin, cos, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        sin, cos = ctx.saved_tensors
        return _turn(grad, sin, cos, -1), None, None


def _turn(x: Tensor, sin: Tensor, cos: Tensor, direction: int) -> Tensor:
    pairs = x.unflatten(-1, (2, -1)).to(sin.dtype)
    turned = pairs * cos.unsqueeze(-2)
    turned[..., 0, :].addcmul_(pairs[..., 1, :], sin, value=-direction)
    turned[..., 1, :].addcmul_(pairs[..., 0, :], sin, value=direction)
    return turned.flatten(-2).to(x.dtype)


class SwiGlu(torch.autograd.Function):
    """silu(gate) * up. Computes silu(gate) again rather than keep it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)


class Convolution(torch.autograd.Function):
    """y[t] = the sum of taps[j] * x[t + j], for x [T + K - 1, D] and taps [K, D]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, taps)
        return _slide(x, taps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        (x, taps), length = ctx.saved_tensors, len(grad)
        by_taps = None if x is None else torch.stack([(x[j : j + length] * grad).sum(0) for j in range(len(taps))])
        return _slide(F.pad(grad, (0, 0, len(taps) - 1, len(taps) - 1)), taps.flip(0)), by_taps


def _slide(x: Tensor, taps: Tensor) -> Tensor:
    length = len(x) + 1 - len(taps)
    y = x[:length] * taps[0]
    for j in range(1, len(taps)):
        y.addcmul_(x[j : j + length], taps[j])
    return y
