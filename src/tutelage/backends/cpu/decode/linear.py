"""Matmuls with INT8 and INT4 weights, on activations that are quantized to 8 bits on the fly.

A row's sums are taken in the same order however many rows there are, so results are batch-invariant.
"""

from collections.abc import Callable

import numpy as np

from tutelage.backends.cpu.decode.dot import RECORD, group_product
from tutelage.backends.cpu.decode.instruction import Instruction
from tutelage.backends.cpu.simd import (
    Pointer,
    Vector,
    absolute,
    advance,
    bytes_at,
    floats_at,
    fma,
    halves_at,
    inlined,
    ints_at,
    kernel,
    largest,
    load,
    maximum,
    nearest,
    prefetch,
    splat,
    store,
    total,
)
from tutelage.packing import GROUP, LANES

AHEAD = 4096  # the prefetch distance, in bytes


@kernel
def quantize(op: Instruction, row: int) -> None:
    """Write a row as the records of `dot.py`. `op.number` is the weights' zero point."""
    groups = op.stride // GROUP
    for group in range(row * groups, (row + 1) * groups):
        low, high = load(floats_at(op.x), group * GROUP), load(floats_at(op.x), group * GROUP + LANES)
        peak = largest(maximum(absolute(low), absolute(high))) + np.float32(1e-30)
        inverse = splat(np.float32(127) / peak)
        low, high = nearest(low * inverse), nearest(high * inverse)
        record = op.out + group * RECORD
        store(bytes_at(record), 0, low)
        store(bytes_at(record), LANES, high)
        floats_at(record + GROUP)[0] = peak / np.float32(127)
        ints_at(record + GROUP)[1] = -op.number * total(low + high)


def one_row(bits: int) -> Callable[[Pointer, Pointer, Pointer, int, Vector], Vector]:
    product, group_bytes = group_product(bits), LANES * GROUP * bits // 8

    @inlined
    def add_products(weights: Pointer, scales: Pointer, x: Pointer, groups: int, sums: Vector) -> Vector:
        for group in range(groups):
            w = advance(weights, group * group_bytes)
            for line in range(0, group_bytes, 64):
                prefetch(w, AHEAD + line)
            sums = fma(product(w, advance(x, group * RECORD)), load(scales, group * LANES), sums)
        return sums

    return add_products


def _linear(bits: int) -> Callable[[Instruction, int, int], None]:
    product, alone, group_bytes = group_product(bits), one_row(bits), LANES * GROUP * bits // 8

    @kernel
    def linear(op: Instruction, block: int, rows: int) -> None:
        """One block of 16 outputs, for all rows: four at a time, so that each load of weights is used four times."""
        groups = op.stride // GROUP
        weights, scales = (
            bytes_at(op.weight + block * groups * group_bytes),
            halves_at(op.scales + 2 * block * groups * LANES),
        )
        bias = load(floats_at(op.bias), block * LANES) if op.bias else splat(0)
        out, out_stride, x_stride = floats_at(op.out + 4 * block * LANES), op.out_stride, groups * RECORD
        for row in range(0, rows - 3, 4):
            a = b = c = d = bias
            for group in range(groups):
                w, x = advance(weights, group * group_bytes), bytes_at(op.x + row * x_stride + group * RECORD)
                if row == 0:
                    for line in range(0, group_bytes, 64):
                        prefetch(w, AHEAD + line)
                scale = load(scales, group * LANES)
                a = fma(product(w, x), scale, a)
                b = fma(product(w, advance(x, x_stride)), scale, b)
                c = fma(product(w, advance(x, 2 * x_stride)), scale, c)
                d = fma(product(w, advance(x, 3 * x_stride)), scale, d)
            store(out, row * out_stride, a)
            store(out, (row + 1) * out_stride, b)
            store(out, (row + 2) * out_stride, c)
            store(out, (row + 3) * out_stride, d)
        for row in range(rows - rows % 4, rows):
            store(out, row * out_stride, alone(weights, scales, bytes_at(op.x + row * x_stride), groups, bias))

    return linear


linear_int8, linear_int4 = _linear(8), _linear(4)
