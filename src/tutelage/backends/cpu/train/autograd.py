"""The fused kernels as torch operations. The kernels check no bounds and broadcast nothing, so shapes must agree."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tutelage import ops
from tutelage.backends.cpu.train.call import MATRICES, PANEL, ROWS, Kind, Word
from tutelage.backends.self_check import passes
from tutelage.packing import LANES

_BAND = 1024  # rows of `a` that reuse one packed panel of `b`
_DEPTH = 4096  # a longer inner dimension is split, or its panel would outgrow the cache
_CAPABILITIES = torch.cpu.get_capabilities()
NATIVE_BF16 = any(map(_CAPABILITIES.get, ("avx512_bf16", "amx_bf16")))
# The types that our matmul takes on this processor, and how it holds each.
WORDS: dict[torch.dtype, Word] = {}
if NATIVE_BF16 and not _CAPABILITIES.get("amx_bf16"):
    # AMD's since Zen 4, where MKL leaves AVX-512 unused and oneDNN's calls are slow to start.
    WORDS = {torch.float32: Word.FP32, torch.bfloat16: Word.BF16}
elif _CAPABILITIES.get("avx2") and not NATIVE_BF16:
    WORDS = {torch.bfloat16: Word.INT16}


def supports(*tensors: Tensor) -> bool:
    """The kernels take plain CPU tensors of fp32 or bf16, whose rows are whole SIMD vectors."""
    for x in tensors:
        plain = type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype in (torch.float32, torch.bfloat16)
        if not plain or x.shape[-1] % LANES or not x.numel():
            return False
    return not torch.compiler.is_compiling() and passes("cpu", "training")


def _call(kind: Kind, items: int, matrices: Sequence[Tensor | None], sizes: Sequence[int], number: float = 0.0) -> None:
    """Run a kernel on all of torch's threads. A matrix's rows are its first axis, and each must be contiguous."""
    from tutelage.backends.cpu.train.launch import launch  # importing Numba is slow

    integers = [kind.value, items]
    for x in matrices:
        integers += (0, 0, 0) if x is None else (x.data_ptr(), x.stride(0) * x.itemsize, x.itemsize)
    integers += [0] * (3 * (MATRICES - len(matrices)))
    launch(np.array([*integers, *sizes], np.int64), number)


def supports_matmul(a: Tensor, b: Tensor) -> bool:
    """Whether our kernel takes a @ b. Either may be transposed."""
    if a.dtype not in WORDS or a.shape[1:] != b.shape[:1] or a.shape[0] < ROWS or b.shape[1] % LANES:
        return False
    a, b = a if a.stride(1) == 1 else a.T, b if b.stride(1) == 1 else b.T
    return a.stride(1) == b.stride(1) == 1 and supports(a, b)


def is_emulated(x: Tensor) -> bool:
    """Torch multiplies bf16 matrices many times as slowly as fp32 ones, on a processor with no instruction for it."""
    return x.dtype == torch.bfloat16 and not NATIVE_BF16


def _is_target(onto: Tensor, a: Tensor, b: Tensor) -> bool:
    return onto.shape == (a.shape[0], b.shape[1]) and onto.stride(1) == 1 and supports(onto)


def matmul(
    a: Tensor, b: Tensor, *, onto: Tensor | None = None, scale: float = 1.0, dtype: torch.dtype | None = None
) -> Tensor:
    """`ops.matmul`, by our kernel where it supports the operands."""
    if not supports_matmul(a, b) or not (onto is None or _is_target(onto, a, b)):
        return ops.matmul(a.float() if is_emulated(a) else a, b, onto=onto, scale=scale, dtype=dtype or a.dtype)
    (rows, depth), columns = a.shape, b.shape[1]
    out = a.new_empty(rows, columns, dtype=dtype) if onto is None else onto
    if depth > _DEPTH and out.itemsize == 4:
        out = out.zero_() if onto is None else out
        for left, right in zip(a.split(_DEPTH // 2, 1), b.split(_DEPTH // 2), strict=True):
            matmul(left, right, onto=out, scale=scale)
        return out
    trans_a, trans_b = a.stride(1) != 1, b.stride(1) != 1
    word, words = WORDS[a.dtype], -(-depth * a.itemsize // 4)
    if trans_a:
        a, transposed = a.new_empty(-(-rows // PANEL), (words + 1) * PANEL, dtype=torch.float32), a.T
        _call(Kind.PACK, len(a), (a, transposed), (depth, rows, word))
    elif word == Word.INT16:
        a, exact = a.new_empty(rows, words + LANES, dtype=torch.float32), a
        _call(Kind.QUANTIZE, rows, (a, exact), [depth])
    panels, threads, bands = -(-columns // PANEL), torch.get_num_threads(), -(-rows // _BAND)
    if panels * bands < 8 * threads and panels * bands % threads:
        bands = -(-bands // threads) * threads
    band = -(-rows // (bands * ROWS)) * ROWS
    sizes = rows, columns, depth, band, word, trans_a, trans_b, onto is not None
    _call(Kind.MATMUL, panels * -(-rows // band), (out, a, b.T if trans_b else b), sizes, scale)
    return out


class Linear(torch.autograd.Function):
    """x @ weight^T. The weight is cast to x's type as it is read, and its gradient has its own type."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return matmul(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_weight = None if x is None else matmul(grad.T, x, dtype=weight.dtype)
        return matmul(grad, weight) if ctx.needs_input_grad[0] else None, grad_weight


def _rows(x: Tensor) -> Tensor:
    x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        rows, y, ctx.dtype = _rows(x), x.new_empty(x.shape, dtype=dtype), x.dtype
        unit = rows.new_empty(rows.shape, dtype=dtype) if any(ctx.needs_input_grad) else None
        scales = x.new_empty(len(rows), dtype=torch.float32)
        matrices = rows, weight.contiguous(), y.view(rows.shape), unit, scales
        _call(Kind.RMS_NORM, len(rows), matrices, [x.shape[-1]], eps)
        ctx.save_for_backward(unit, scales, weight)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (unit, scales, weight), rows = ctx.saved_tensors, _rows(grad)
        grad_x = rows.new_empty(rows.shape, dtype=ctx.dtype)
        _call(Kind.RMS_NORM_BACKWARD, len(rows), (grad_x, weight.contiguous(), rows, unit, scales), [rows.shape[1]])
        grad_weight = (rows.float() * unit).sum(0) if ctx.needs_input_grad[1] else None
        return grad_x.view(grad.shape), grad_weight, None, None


class Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sincos: Tensor) -> Tensor:
        ctx.sincos = _rows(sincos).expand(len(x), -1)
        return _rotate(x, ctx.sincos, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _rotate(grad, ctx.sincos, -1), None


def _rotate(x: Tensor, sincos: Tensor, direction: int) -> Tensor:
    y = x.new_empty(x.shape)
    _call(Kind.ROPE, len(x), (_rows(x.flatten(1)), sincos, y), (*x.shape[1:], sincos.shape[1] // 2), direction)
    return y


class Glu(torch.autograd.Function):
    """SwiGLU, silu(x) * up, or GeGLU with the tanh approximation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, gelu: bool) -> Tensor:
        ctx.save_for_backward(x, up)
        y, ctx.sizes = x.new_empty(x.shape, dtype=torch.result_type(x, up)), (x.shape[-1], gelu)
        _call(Kind.GLU, x.numel() // x.shape[-1], [_rows(each) for each in (x, up, y)], ctx.sizes)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, up = ctx.saved_tensors
        grad_x, grad_up = x.new_empty(x.shape), up.new_empty(up.shape)
        matrices = [_rows(each) for each in (x, up, grad, grad_x, grad_up)]
        _call(Kind.GLU_BACKWARD, x.numel() // x.shape[-1], matrices, ctx.sizes)
        return grad_x, grad_up, None


class Attention(torch.autograd.Function):
    """`tree` is int32 [2, T]: the index at which each token's descendants end, and its position."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tree: Tensor, scale: float, window: int | None) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.options, y = (tree, scale, window), q.new_empty(*q.shape[:2], v.shape[2])
        _attend(q, k, v, *ctx.options, y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        grad_q, grad_per_head = q.new_empty(q.shape), [torch.zeros(q.shape[1] * len(q), x.shape[2]) for x in (k, v)]
        _attend(q, k, v, *ctx.options, grad.contiguous(), grad_q, *grad_per_head)
        grad_kv = (x.view(k.shape[1], -1, len(k), x.shape[1]).sum(1).transpose(0, 1) for x in grad_per_head)
        return grad_q, *(x.to(k.dtype, memory_format=torch.contiguous_format) for x in grad_kv), None, None, None


def _attend(q: Tensor, k: Tensor, v: Tensor, tree: Tensor, scale: float, window: int | None, *rest: Tensor) -> None:
    by_head = (torch.empty(x.shape[1], len(x), x.shape[2]).copy_(x.transpose(0, 1)).flatten(0, 1) for x in (k, v))
    sizes = len(q), q.shape[1] // k.shape[1], q.shape[2], v.shape[2], window or 2**23, len(rest) > 1
    _call(Kind.ATTENTION, q.shape[1], (tree, q.contiguous(), *by_head, *rest), sizes, scale)
