"""The operations between a layer's matmuls, each in one pass over memory, forward and backward."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tutelage.backends.cuda.launch import begin, launch, processors

TILE = 2048  # numbers that a program takes at once


def _by_head(x: Tensor) -> tuple[Tensor, int, int, int, int]:
    """x [T, d] or [T, H, d] as kernels take it: itself, its vectors, its heads, and a token's and a head's strides."""
    x = x if x.stride(-1) == 1 else x.contiguous()
    heads, head_stride = (x.shape[1], x.stride(1)) if x.ndim == 3 else (1, 0)
    return x, len(x) * heads, heads, x.stride(0), head_stride


def _tiling(width: int) -> dict[str, int]:
    padded = triton.next_power_of_2(width)
    warps = min(16, max(4, padded // 512))
    return {"WIDTH": width, "PADDED": padded, "ROWS": max(1, TILE // padded), "num_warps": warps}


@triton.jit
def _offsets(row: tl.tensor, heads: tl.constexpr, token_stride: int, head_stride: int) -> tl.tensor:
    return (row // heads).to(tl.int64) * token_stride + row % heads * head_stride


@triton.jit(do_not_specialize=["rows"])
def _norm(
    x: tl.tensor,
    rows: int,
    heads: tl.constexpr,
    token_stride: int,
    head_stride: int,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    begin()
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    real = (row < rows) & (column < WIDTH)
    gain = tl.load(weight + column, column < WIDTH, 0).to(tl.float32)
    own = tl.load(x + _offsets(row, heads, token_stride, head_stride) + column, real, 0).to(tl.float32)
    unit = own * tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / WIDTH + eps)
    tl.store(out + row.to(tl.int64) * WIDTH + column, unit * gain, real)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward(
    x: tl.tensor,
    rows: int,
    heads: tl.constexpr,
    token_stride: int,
    head_stride: int,
    weight: tl.tensor,
    grad: tl.tensor,
    grad_x: tl.tensor,
    grad_weights: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each program sums the weight's gradient over its own rows, so that the total does not depend on timing."""
    begin()
    column, sums = tl.arange(0, PADDED)[None, :], tl.zeros((ROWS, PADDED), tl.float32)
    gain = tl.load(weight + column, column < WIDTH, 0).to(tl.float32)
    first = tl.program_id(0) * ROWS
    while first < rows:
        row = first + tl.arange(0, ROWS)[:, None]
        real, at = (row < rows) & (column < WIDTH), row.to(tl.int64) * WIDTH + column
        own = tl.load(x + _offsets(row, heads, token_stride, head_stride) + column, real, 0).to(tl.float32)
        incoming = tl.load(grad + at, real, 0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / WIDTH + eps)
        unit, grad_unit = own * scale, incoming * gain
        tl.store(grad_x + at, (grad_unit - unit * tl.sum(grad_unit * unit, 1, keep_dims=True) / WIDTH) * scale, real)
        sums += incoming * unit
        first += tl.num_programs(0) * ROWS
    if grad_weights is not None:
        tl.store(grad_weights + tl.program_id(0) * WIDTH + column, tl.sum(sums, 0, keep_dims=True), column < WIDTH)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps, out, given, tiling = eps, x.new_empty(x.shape, dtype=dtype), _by_head(x), _tiling(x.shape[-1])
        launch(_norm, (triton.cdiv(given[1], tiling["ROWS"]),), *given, weight, out, eps, **tiling)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, weight = ctx.saved_tensors
        grad_x, given, tiling = x.new_empty(x.shape), _by_head(x), _tiling(x.shape[-1])
        programs, parts = triton.cdiv(given[1], tiling["ROWS"]), None
        if ctx.needs_input_grad[1]:
            programs = min(programs, 8 * processors())
            parts = x.new_empty(programs, len(weight), dtype=torch.float32)
        launch(_norm_backward, (programs,), *given, weight, grad.contiguous(), grad_x, parts, ctx.eps, **tiling)
        return grad_x, None if parts is None else parts.sum(0), None, None


@triton.jit(do_not_specialize=["rows"])
def _rope(
    x: tl.tensor,
    rows: int,
    heads: tl.constexpr,
    token_stride: int,
    head_stride: int,
    sincos: tl.tensor,
    out: tl.tensor,
    direction: float,
    PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    begin()
    row, pair = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED // 2)[None, :]
    x, out = x + _offsets(row, heads, token_stride, head_stride), out + row.to(tl.int64) * WIDTH
    real, angle = (row < rows) & (pair < PAIRS), sincos + row // heads * 2 * PAIRS + pair
    sin, cos = direction * tl.load(angle, real, 0), tl.load(angle + PAIRS, real, 0)
    first, second = tl.load(x + pair, real, 0).to(tl.float32), tl.load(x + PAIRS + pair, real, 0).to(tl.float32)
    tl.store(out + pair, first * cos - second * sin, real)
    tl.store(out + PAIRS + pair, second * cos + first * sin, real)
    if WIDTH > 2 * PAIRS:
        rest = 2 * PAIRS + tl.arange(0, PADDED)[None, :]
        tl.store(out + rest, tl.load(x + rest, (row < rows) & (rest < WIDTH)), (row < rows) & (rest < WIDTH))


def _rotate(x: Tensor, sincos: Tensor, direction: float) -> Tensor:
    out, given, tiling = x.new_empty(x.shape), _by_head(x), _tiling(x.shape[-1])
    grid = (triton.cdiv(given[1], tiling["ROWS"]),)
    launch(_rope, grid, *given, sincos.expand(len(x), -1).contiguous(), out, direction, sincos.shape[1] // 2, **tiling)
    return out


class Rope(torch.autograd.Function):
    """The gradient of a rotation is the inverse rotation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sincos: Tensor) -> Tensor:
        ctx.sincos = sincos
        return _rotate(x, sincos, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _rotate(grad, ctx.sincos, -1.0), None


@triton.jit
def _glu(
    gate: tl.tensor,
    up: tl.tensor,
    gate_stride: int,
    up_stride: int,
    out: tl.tensor,
    grad: tl.tensor,
    grad_gate: tl.tensor,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """SiLU and tanh's GELU are both x * sigmoid(z(x)). Given a `grad`, `out` takes the gradient of `up`."""
    begin()
    row = tl.program_id(0).to(tl.int64) // tl.cdiv(WIDTH, TILE)
    column = tl.program_id(0) % tl.cdiv(WIDTH, TILE) * TILE + tl.arange(0, TILE)
    real, at = column < WIDTH, row * WIDTH + column
    x = tl.load(gate + row * gate_stride + column, real, 0).to(tl.float32)
    factor = tl.load(up + row * up_stride + column, real, 0).to(tl.float32)
    share = tl.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x) if GELU else x)
    if grad is None:
        tl.store(out + at, x * share * factor, real)
    else:
        incoming = tl.load(grad + at, real, 0).to(tl.float32)
        slope = 1.5957691216 + 3 * 0.0713548163 * x * x if GELU else 1.0
        tl.store(out + at, x * share * incoming, real)
        tl.store(grad_gate + at, incoming * factor * share * (1 + x * (1 - share) * slope), real)


def _gate(gate: Tensor, up: Tensor, gelu: bool, grad: Tensor | None = None, grad_gate: Tensor | None = None) -> Tensor:
    (gate, *_), (up, *_), out, (rows, width) = _by_head(gate), _by_head(up), up.new_empty(up.shape), up.shape
    grid = (rows * triton.cdiv(width, 1024),)
    launch(_glu, grid, gate, up, gate.stride(0), up.stride(0), out, grad, grad_gate, gelu, width, 1024)
    return out


class Glu(torch.autograd.Function):
    """activation(gate) * up, for gate and up [T, D]."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.gelu = gelu
        return _gate(gate, up, gelu)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        grad_gate = gate.new_empty(gate.shape)
        return grad_gate, _gate(gate, up, ctx.gelu, grad.contiguous(), grad_gate), None


@triton.jit
def _add(x: tl.tensor, y: tl.tensor, out: tl.tensor, count: int, TILE: tl.constexpr) -> None:
    begin()
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    tl.store(out + at, tl.load(x + at, at < count) + tl.load(y + at, at < count).to(tl.float32), at < count)


class Add(torch.autograd.Function):
    """Torch does not vectorize a sum of two types."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        launch(_add, (triton.cdiv(x.numel(), 1024),), x.contiguous(), y.contiguous(), out, x.numel(), 1024, num_warps=8)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad


@triton.jit
def _exp_below_peak(
    logits: tl.tensor, peaks: tl.tensor, higher: tl.tensor, totals: tl.tensor, width: int, TILE: tl.constexpr
) -> None:
    begin()
    row, column = tl.program_id(0), tl.arange(0, TILE)
    logits += row.to(tl.int64) * width
    highest, sums = tl.zeros((TILE,), tl.float32) + tl.load(peaks + row), tl.zeros((TILE,), tl.float32)
    for start in range(0, width, TILE):
        own = tl.load(logits + start + column, start + column < width, -float("inf"))
        highest = tl.maximum(highest, own.to(tl.float32))
    peak = tl.max(highest, 0)
    for start in range(0, width, TILE):
        own = tl.load(logits + start + column, start + column < width, -float("inf"))
        weights = tl.exp(own.to(tl.float32) - peak)
        tl.store(logits + start + column, weights, start + column < width)
        sums += weights
    tl.store(higher + row, peak)
    tl.store(totals + row, tl.sum(sums, 0))


def exp_below_peak(logits: Tensor, peak: Tensor) -> tuple[Tensor, Tensor]:
    higher, totals = torch.empty_like(peak), torch.empty_like(peak)
    launch(_exp_below_peak, (len(logits),), logits, peak, higher, totals, logits.shape[1], 8192, num_warps=16)
    return higher, totals
