"""The fused kernels as torch operations. The kernels check no bounds and broadcast nothing, so shapes must agree."""

from typing import Any

import torch
from torch import Tensor

from tutelage.kernels.fused.call import PANEL, ROWS, Kind, call, fits
from tutelage.kernels.packing import LANES

_BAND = 1024  # rows that meet a panel each time that it is packed
_DEPTH = 4096  # past this a panel outgrows the cache
# AMD's processors since Zen 4: MKL leaves their AVX-512 unused, and oneDNN is slow to start a product. AMX would win.
_CAPABILITIES = torch.cpu.get_capabilities()
OWN_PRODUCTS = bool(_CAPABILITIES.get("avx512_bf16") and not _CAPABILITIES.get("amx_bf16"))


def multiplies(a: Tensor, b: Tensor) -> bool:
    """Whether `multiply` does a @ b itself. Either may be turned."""
    if not OWN_PRODUCTS or a.shape[1:] != b.shape[:1] or a.shape[0] < ROWS or b.shape[1] % LANES:
        return False
    a, b = a if a.stride(1) == 1 else a.T, b if b.stride(1) == 1 else b.T
    return a.stride(1) == b.stride(1) == 1 and fits(a, b)


def _is_target(onto: Tensor, a: Tensor, b: Tensor) -> bool:
    return onto.shape == (a.shape[0], b.shape[1]) and onto.stride(1) == 1 and fits(onto)


def multiply(
    a: Tensor, b: Tensor, *, onto: Tensor | None = None, scale: float = 1.0, dtype: torch.dtype | None = None
) -> Tensor:
    """scale * a @ b, computed in a's type, on any device. It is added `onto` a matrix, or else returned in `dtype`."""
    if not multiplies(a, b) or not (onto is None or _is_target(onto, a, b)):
        if onto is not None and onto.dtype == a.dtype:
            return onto.addmm_(a, b.to(a.dtype), alpha=scale)
        y = a @ b.to(a.dtype)
        return (y if scale == 1 else y.mul_(scale)).to(dtype or a.dtype) if onto is None else onto.add_(y, alpha=scale)
    (rows, depth), columns, paired = a.shape, b.shape[1], a.itemsize == 2
    out = a.new_empty(rows, columns, dtype=dtype) if onto is None else onto
    if depth > _DEPTH and out.itemsize == 4:
        out = out.zero_() if onto is None else out
        for left, right in zip(a.split(_DEPTH // 2, 1), b.split(_DEPTH // 2), strict=True):
            multiply(left, right, onto=out, scale=scale)
        return out
    a_turned, b_turned = a.stride(1) != 1, b.stride(1) != 1
    if a_turned:
        a, turned = a.new_empty(-(-rows // PANEL), (depth + paired >> paired) * PANEL, dtype=torch.float32), a.T
        call(Kind.PACK, len(a), (a, turned), (depth, rows, paired))
    panels, threads, bands = -(-columns // PANEL), torch.get_num_threads(), -(-rows // _BAND)
    if panels * bands < 8 * threads and panels * bands % threads:
        bands = -(-bands // threads) * threads
    band = -(-rows // (bands * ROWS)) * ROWS
    sizes = rows, columns, depth, band, paired, a_turned, b_turned, onto is not None
    call(Kind.MULTIPLY, panels * -(-rows // band), (out, a, b.T if b_turned else b), sizes, scale)
    return out


class Linear(torch.autograd.Function):
    """x @ weight^T. A weight of another type than x is converted as it is read, and its gradient is in its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return multiply(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        by_weight = None if x is None else multiply(grad.T, x, dtype=weight.dtype)
        return multiply(grad, weight) if ctx.needs_input_grad[0] else None, by_weight


def _rows(x: Tensor) -> Tensor:
    x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        rows, y, ctx.dtype = _rows(x), x.new_empty(x.shape, dtype=dtype), x.dtype
        unit = rows.new_empty(rows.shape, dtype=dtype) if any(ctx.needs_input_grad) else None
        scales = x.new_empty(len(rows), dtype=torch.float32)
        call(Kind.NORM, len(rows), (rows, weight.contiguous(), y.view(rows.shape), unit, scales), [x.shape[-1]], eps)
        ctx.save_for_backward(unit, scales, weight)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (unit, scales, weight), rows = ctx.saved_tensors, _rows(grad)
        by_x = rows.new_empty(rows.shape, dtype=ctx.dtype)
        call(Kind.NORM_BACK, len(rows), (by_x, weight.contiguous(), rows, unit, scales), [rows.shape[1]])
        by_weight = (rows.float() * unit).sum(0) if ctx.needs_input_grad[1] else None
        return by_x.view(grad.shape), by_weight, None, None


class Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, waves: Tensor) -> Tensor:
        ctx.waves = _rows(waves).expand(len(x), -1)
        return _turn(x, ctx.waves, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _turn(grad, ctx.waves, -1), None


def _turn(x: Tensor, waves: Tensor, direction: int) -> Tensor:
    y = x.new_empty(x.shape)
    call(Kind.ROTATE, len(x), (_rows(x.flatten(1)), waves, y), (*x.shape[1:], waves.shape[1] // 2), direction)
    return y


class Gate(torch.autograd.Function):
    """silu(x) * up, or the same with GELU in its form with a tanh."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, gelu: bool) -> Tensor:
        ctx.save_for_backward(x, up)
        y, ctx.sizes = x.new_empty(x.shape, dtype=torch.result_type(x, up)), (x.shape[-1], gelu)
        call(Kind.GATE, x.numel() // x.shape[-1], [_rows(each) for each in (x, up, y)], ctx.sizes)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, up = ctx.saved_tensors
        by_x, by_up = x.new_empty(x.shape), up.new_empty(up.shape)
        call(Kind.GATE_BACK, x.numel() // x.shape[-1], [_rows(each) for each in (x, up, grad, by_x, by_up)], ctx.sizes)
        return by_x, by_up, None


class ForestAttention(torch.autograd.Function):
    """`forest` is int32 [2, T]: where each token's descendants end, and its position."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, forest: Tensor, scale: float, window: int | None) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.options, y = (forest, scale, window), q.new_empty(*q.shape[:2], v.shape[2])
        _attend(q, k, v, *ctx.options, y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        by_q, by_heads = q.new_empty(q.shape), [torch.zeros(q.shape[1] * len(q), x.shape[2]) for x in (k, v)]
        _attend(q, k, v, *ctx.options, grad.contiguous(), by_q, *by_heads)
        by_keys = (x.view(k.shape[1], -1, len(k), x.shape[1]).sum(1).transpose(0, 1) for x in by_heads)
        return by_q, *(x.to(k.dtype, memory_format=torch.contiguous_format) for x in by_keys), None, None, None


def _attend(q: Tensor, k: Tensor, v: Tensor, forest: Tensor, scale: float, window: int | None, *rest: Tensor) -> None:
    by_head = (torch.empty(x.shape[1], len(x), x.shape[2]).copy_(x.transpose(0, 1)).flatten(0, 1) for x in (k, v))
    sizes = len(q), q.shape[1] // k.shape[1], q.shape[2], v.shape[2], window or 2**23, len(rest) > 1
    call(Kind.ATTEND, q.shape[1], (forest, q.contiguous(), *by_head, *rest), sizes, scale)
