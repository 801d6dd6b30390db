"""Matmul of a few rows with packed INT8 or INT4 weights, which are dequantized in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tutelage.backends.cuda.launch import begin, launch, processors
from tutelage.packing import QuantizedWeight

OUTPUTS, INPUTS = 64, 128  # a tile


@triton.jit
def _dequantized(
    words: tl.tensor,
    scales: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    BITS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """[outputs, INPUTS] of the matrix in fp32, from input `start` on.

    The numbers are the layout of `packing`. A word of 32 bits has neighbouring inputs of one output, a group of 32
    inputs has BITS words, and a block has 16 outputs.
    """
    count: tl.constexpr = (inputs + 31) // 32 * BITS
    word = start * BITS // 32 + tl.arange(0, INPUTS * BITS // 32)[None, :]
    block, lane, real = (output // 16).to(tl.int64), output % 16, (output < outputs) & (word < count)
    packed = tl.load(words + (block * count + word) * 16 + lane, real, 0)[:, :, None]
    scale = tl.load(scales + (block * (count // BITS) + word // BITS) * 16 + lane, real, 0)[:, :, None]
    own = tl.arange(0, 32 // BITS)[None, None, :]
    integers = packed << 24 - 8 * own >> 24 if BITS == 8 else (packed >> own % 4 * 8 + own // 4 * 4 & 15) - 8
    return tl.reshape(integers.to(tl.float32) * scale.to(tl.float32), (output.shape[0], INPUTS))


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: int,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    BITS: tl.constexpr,
    SHARE: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """A program sums over a SHARE of the inputs, into its own part of `out` [shares, rows, outputs]."""
    begin()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for offset in range(0, SHARE, INPUTS):
        start = tl.program_id(2) * SHARE + offset
        column = start + tl.arange(0, INPUTS)[:, None]
        part = tl.load(x + row * inputs + column, (row < rows) & (column < inputs), 0)
        weights = _dequantized(words, scales, output, start, outputs, inputs, BITS, INPUTS)
        sums = tl.dot(weights.to(part.dtype), part, sums, input_precision="ieee")
    tl.store(out + (tl.program_id(2) * rows + row) * outputs + output, sums, (row < rows) & (output < outputs))


def quantized_matmul(x: Tensor, weight: QuantizedWeight) -> Tensor:
    """x [T, inputs] -> [T, outputs]. Where the outputs alone would leave the card idle, the inputs are split too."""
    rows, outputs, inputs = 16 if len(x) <= 16 else 64, weight.outputs, weight.inputs
    tiles, blocks = triton.cdiv(inputs, INPUTS), triton.cdiv(outputs, OUTPUTS)
    share = triton.cdiv(tiles, max(1, 4 * processors() // blocks))
    shares = triton.cdiv(tiles, share)
    out = x.new_empty(shares, len(x), outputs, dtype=x.dtype if shares == 1 else torch.float32)
    tensors = x.contiguous(), weight.values.view(torch.int32), weight.scales, out
    sizes = len(x), outputs, inputs, weight.bits, share * INPUTS, rows, OUTPUTS, INPUTS
    launch(_matmul, (triton.cdiv(len(x), rows), blocks, shares), *tensors, *sizes, num_stages=2)
    return out[0] if shares == 1 else out.sum(0).to(x.dtype)


@triton.jit
def _dequantize(
    words: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    BITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    begin()
    output, start = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None], tl.program_id(1) * INPUTS
    column, weights = (
        start + tl.arange(0, INPUTS),
        _dequantized(words, scales, output, start, outputs, inputs, BITS, INPUTS),
    )
    tl.store(
        out + output.to(tl.int64) * inputs + column[None, :], weights, (output < outputs) & (column < inputs)[None, :]
    )


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    out = weight.scales.new_empty(weight.outputs, weight.inputs, dtype=dtype)
    grid = triton.cdiv(weight.outputs, OUTPUTS), triton.cdiv(weight.inputs, INPUTS)
    launch(
        _dequantize, grid, weight.values.view(torch.int32), weight.scales, out, *out.shape, weight.bits, OUTPUTS, INPUTS
    )
    return out
