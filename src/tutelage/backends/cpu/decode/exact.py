"""Matmuls in fp32, with weights that are not quantized: bfloat16 or float32 [blocks, inputs, LANES].

A row's sums are taken in the same order however many rows there are, so results are batch-invariant.
"""

from tutelage.backends.cpu.decode.instruction import Instruction
from tutelage.backends.cpu.decode.linear import AHEAD
from tutelage.backends.cpu.simd import (
    Pointer,
    Vector,
    bytes_at,
    floats_at,
    fma,
    inlined,
    kernel,
    load,
    load_weights,
    prefetch,
    splat,
    store,
)
from tutelage.packing import LANES

TILE = 6  # rows at a time: their sums fill 12 of AVX2's 16 registers


@inlined
def _streamed(weights: int, index: int, itemsize: int) -> Vector:
    prefetch(bytes_at(weights), AHEAD + index * LANES * itemsize)
    return load_weights(weights, index * LANES, itemsize)


@inlined
def one_row(weights: int, itemsize: int, x: Pointer, inputs: int, sums: Vector) -> Vector:
    for i in range(inputs):
        sums = fma(splat(x[i]), _streamed(weights, i, itemsize), sums)
    return sums


@inlined
def _row(op: Instruction, row: int, rows: int) -> Pointer:
    """A tile that is not full repeats its last row."""
    return floats_at(op.x + 4 * min(row, rows - 1) * op.stride)


@kernel
def linear(op: Instruction, block: int, rows: int) -> None:
    """One block of 16 outputs, for all rows."""
    inputs, itemsize, out = op.stride, op.itemsize, floats_at(op.out + 4 * block * LANES)
    weights = op.weight + block * inputs * LANES * itemsize
    bias = load(floats_at(op.bias), block * LANES) if op.bias else splat(0)
    for row in range(0, rows - 1, TILE):
        p, q, r = _row(op, row, rows), _row(op, row + 1, rows), _row(op, row + 2, rows)
        s, t, u = _row(op, row + 3, rows), _row(op, row + 4, rows), _row(op, row + 5, rows)
        a = b = c = d = e = f = bias
        for i in range(inputs):
            w = _streamed(weights, i, itemsize)
            a, b, c = fma(splat(p[i]), w, a), fma(splat(q[i]), w, b), fma(splat(r[i]), w, c)
            d, e, f = fma(splat(s[i]), w, d), fma(splat(t[i]), w, e), fma(splat(u[i]), w, f)
        for offset, sums in enumerate((a, b, c, d, e, f)):
            if row + offset < rows:
                store(out, (row + offset) * op.out_stride, sums)
    if rows % TILE == 1:
        store(out, (rows - 1) * op.out_stride, one_row(weights, itemsize, _row(op, rows, rows), inputs, bias))
