"""Matmul of a few rows with packed INT8 or INT4 weights, which are dequantized in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tutelage.packing import QuantizedWeight

ROWS, OUTPUTS, WORDS = 16, 32, 32  # a tile. A word is 32 bits: one byte each of 4 neighbouring inputs


@triton.jit
def _matmul(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: int,
    outputs: int,
    inputs: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """The numbers here are the layout of `packing`: 32 inputs in a group, and 16 outputs in a block."""
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    sums = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for start in range(0, (inputs + 3) // 4, WORDS):
        four = start + tl.arange(0, WORDS)  # which 4 inputs
        group = (output // 16).to(tl.int64) * ((inputs + 31) // 32) + four[:, None] // 8
        real = (output < outputs) & (4 * four[:, None] < inputs)
        word = tl.load(words + (group * BITS + four[:, None] % 8 * BITS // 8) * 16 + output % 16, real, 0)
        scale = tl.load(scales + group * 16 + output % 16, real, 0).to(tl.float32)
        for byte in tl.static_range(4):
            if BITS == 8:
                integers = word << (24 - 8 * byte) >> 24
            else:
                integers = (word >> (8 * byte + 4 * (four[:, None] % 2)) & 15) - 8
            column = 4 * four[None, :] + byte
            part = tl.load(x + row * inputs + column, (row < rows) & (column < inputs), 0)
            sums += tl.dot(part, (integers.to(tl.float32) * scale).to(part.dtype), input_precision="ieee")
    tl.store(out + row * outputs + output, sums.to(out.dtype.element_ty), (row < rows) & (output < outputs))


def quantized_matmul(x: Tensor, weight: QuantizedWeight) -> Tensor:
    """x [T, inputs] -> [T, outputs]."""
    out = x.new_empty(len(x), weight.outputs)
    grid = triton.cdiv(weight.outputs, OUTPUTS), triton.cdiv(len(x), ROWS)
    tensors = x.contiguous(), weight.values.view(torch.int32), weight.scales, out
    _matmul[grid](*tensors, len(x), weight.outputs, weight.inputs, weight.bits, ROWS, OUTPUTS, WORDS)
    return out
