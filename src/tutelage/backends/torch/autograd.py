"""Operations with explicit backward passes, where autograd's would save more activations or be slower."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tutelage.packing import QuantizedWeight, dequantize


class QuantizedLinear(torch.autograd.Function):
    """Dequantizes the weight again in the backward pass, so that no float copy of it is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: QuantizedWeight, backend: Any) -> Tensor:
        ctx.weight, ctx.backend = weight, backend
        return backend.quantized_matmul(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backend.matmul(grad, dequantize(ctx.weight, grad.dtype)), None, None


class RmsNorm(torch.autograd.Function):
    """weight * x / sqrt(mean(x^2) + eps). Saves one copy of the activations, in `dtype`, in place of two in fp32."""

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
        projection = (grad * unit).mean(-1, keepdim=True)
        return grad.addcmul_(unit, projection, value=-1).mul_(scale), grad_weight, None, None


class Rope(torch.autograd.Function):
    """The gradient of a rotation is the inverse rotation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
        ctx.save_for_backward(sin, cos)
        return _rotate(x, sin, cos, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        sin, cos = ctx.saved_tensors
        return _rotate(grad, sin, cos, -1), None, None


def _rotate(x: Tensor, sin: Tensor, cos: Tensor, direction: int) -> Tensor:
    pairs = x.unflatten(-1, (2, -1)).to(sin.dtype)
    rotated = pairs * cos.unsqueeze(-2)
    rotated[..., 0, :].addcmul_(pairs[..., 1, :], sin, value=-direction)
    rotated[..., 1, :].addcmul_(pairs[..., 0, :], sin, value=direction)
    return rotated.flatten(-2).to(x.dtype)


class SwiGlu(torch.autograd.Function):
    """silu(gate) * up. The backward pass recomputes silu(gate)."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)


class DepthwiseConv1d(torch.autograd.Function):
    """y[t] = the sum of weight[j] * x[t + j], for x [T + K - 1, D] and weight [K, D]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _correlate(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        (x, weight), length = ctx.saved_tensors, len(grad)
        shifts = range(len(weight))
        grad_weight = None if x is None else torch.stack([(x[j : j + length] * grad).sum(0) for j in shifts])
        return _correlate(F.pad(grad, (0, 0, len(weight) - 1, len(weight) - 1)), weight.flip(0)), grad_weight


def _correlate(x: Tensor, weight: Tensor) -> Tensor:
    length = len(x) + 1 - len(weight)
    y = x[:length] * weight[0]
    for j in range(1, len(weight)):
        y.addcmul_(x[j : j + length], weight[j])
    return y
