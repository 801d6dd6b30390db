"""Matrices of fp32 or bf16 as a kernel sees them, and the panels into which one is packed for a matmul.

A panel holds 32 columns as rows of 32 words. A `Word` is one fp32, or the 16-bit numbers of two rows. With INT16, one
more row gives each column's step: what 1 stands for.

The step comes from the column's L2 norm, not its largest value. By the Cauchy-Schwarz inequality, no dot product of
two such vectors can then overflow 32 bits. Up to a depth of 16,000 the rounding error is still less than bf16's.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from tutelage.backends.cpu.simd import (
    FLOATS,
    I16,
    I32,
    INTS,
    Emitter,
    Vector,
    floats_at,
    fma,
    inlined,
    kernel,
    load,
    load_weights,
    primitive,
    splat,
    store,
    total,
    vector,
)
from tutelage.backends.cpu.train.call import PANEL, Word
from tutelage.packing import LANES

PANEL_ROW = 4 * PANEL  # bytes
_HALVES = ir.VectorType(I16, LANES)
_INT16_NORM = 32760  # a little under the largest INT16
_LEAST_SQUARES = 1e-30  # gives a vector of zeros a step


class Matrix(NamedTuple):
    address: int
    stride: int  # bytes from row to row
    size: int  # bytes of a number


def _every(value: int) -> Any:
    return ir.Constant(INTS, [value] * LANES)


def _shuffled(e: Emitter, first: Any, second: Any, lanes: list[int]) -> Any:
    return e.b.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def _rounded_bits(e: Emitter, value: Any) -> Any:
    """Integers whose upper halves are the nearest bf16. A tie goes to even."""
    bits = e.b.bitcast(value, INTS)
    return e.b.add(e.b.add(bits, _every(0x7FFF)), e.b.and_(e.b.lshr(bits, _every(16)), _every(1)))


def emit_read(e: Emitter, address: Any, narrow: bool) -> Any:
    value = e.b.load(e.b.inttoptr(address, (_HALVES if narrow else FLOATS).as_pointer()), align=1)
    return e.b.bitcast(e.b.shl(e.b.zext(value, INTS), _every(16)), FLOATS) if narrow else value


def emit_write(e: Emitter, address: Any, value: Any, narrow: bool) -> None:
    if narrow:
        value = e.b.trunc(e.b.lshr(_rounded_bits(e, value), _every(16)), _HALVES)
    e.b.store(value, e.b.inttoptr(address, value.type.as_pointer()), align=1)


_write_narrow = primitive(types.void, types.int64, vector)(
    lambda e, address, value: emit_write(e, address, value, True)
)
_rounded = primitive(vector, vector)(lambda e, value: e.b.bitcast(_rounded_bits(e, value), FLOATS))
_square_root = primitive(vector, vector)(lambda e, value: e.call("llvm.sqrt.v16f32", FLOATS, value))


@primitive(vector, vector)
def _rounded_to_integer(e: Emitter, value: Any) -> Any:
    """Integers whose upper halves are the nearest INT16. Adding 1.5 * 2^23 leaves that in a float's lowest bits."""
    bits = e.b.bitcast(e.b.fadd(value, ir.Constant(FLOATS, [1.5 * 2**23] * LANES)), INTS)
    return e.b.bitcast(e.b.shl(bits, _every(16)), FLOATS)


def _upper_halves(order: list[int]) -> Any:
    def emit(e: Emitter, *values: Any) -> Any:
        first, second = (e.b.bitcast(value, ir.VectorType(I16, 2 * LANES)) for value in values)
        return e.b.bitcast(_shuffled(e, first, second, [2 * index + 1 for index in order]), FLOATS)

    return primitive(vector, vector, vector)(emit)


_ZIP = [index // 2 + index % 2 * LANES for index in range(2 * LANES)]
_joined, _zipped = _upper_halves(list(range(2 * LANES))), _upper_halves(_ZIP)


@primitive(types.void, types.int64)
def _transpose(e: Emitter, corner: Any) -> None:
    """Transpose 16 by 16 words of a panel in place, by four perfect shuffles."""
    addresses = [e.b.add(corner, corner.type(row * PANEL_ROW)) for row in range(LANES)]
    rows = [emit_read(e, address, False) for address in addresses]
    for _ in range(4):
        pairs = zip(rows[: LANES // 2], rows[LANES // 2 :], strict=True)
        rows = [_shuffled(e, *pair, lanes) for pair in pairs for lanes in (_ZIP[:LANES], _ZIP[LANES:])]
    for address, row in zip(addresses, rows, strict=True):
        emit_write(e, address, row, False)


@inlined
def at(matrix: Matrix, row: int, column: int) -> int:
    return matrix.address + row * matrix.stride + column * matrix.size


@inlined
def part(matrix: Matrix, row: int, column: int) -> Matrix:
    """matrix[row:, column:]."""
    return Matrix(at(matrix, row, column), matrix.stride, matrix.size)


@inlined
def read(matrix: Matrix, row: int, column: int) -> Vector:
    return load_weights(at(matrix, row, column), 0, matrix.size)


@inlined
def write(matrix: Matrix, row: int, column: int, value: Vector) -> None:
    if matrix.size == 2:
        _write_narrow(at(matrix, row, column), value)
    else:
        store(floats_at(at(matrix, row, column)), 0, value)


@inlined
def _read_for_pair(matrix: Matrix, row: int, column: int, word: int, factor: Vector) -> Vector:
    """Each number is in the upper half of its lane. `factor` takes an INT16 one to its range."""
    value = read(matrix, row, column)
    if word == Word.INT16:
        return _rounded_to_integer(value * factor)
    return value if matrix.size == 2 else _rounded(value)


@inlined
def _steps(matrix: Matrix, depth: int, column: int) -> Vector:
    """The INT16 step of each of 16 columns."""
    squares = splat(_LEAST_SQUARES)
    for row in range(depth):
        value = read(matrix, row, column)
        squares = fma(value, value, squares)
    return _square_root(squares) / splat(_INT16_NORM)


@inlined
def _step(matrix: Matrix, row: int, depth: int) -> float:
    """The INT16 step of a row."""
    squares = splat(_LEAST_SQUARES)
    for column in range(0, depth, LANES):
        value = read(matrix, row, column)
        squares = fma(value, value, squares)
    return math.sqrt(total(squares)) / _INT16_NORM


@inlined
def _row_words(matrix: Matrix, row: int, column: int, depth: int, word: int, factor: Vector) -> Vector:
    """16 words of a row, from `column` on."""
    if word == Word.FP32:
        return read(matrix, row, column)
    second = _read_for_pair(matrix, row, column + LANES, word, factor) if column + LANES < depth else splat(0)
    return _joined(_read_for_pair(matrix, row, column, word, factor), second)


@kernel
def pack_rows(panel: int, matrix: Matrix, depth: int, count: int, word: int) -> None:
    """The panel of matrix[:depth, :count]."""
    paired = int(word != Word.FP32)
    for column in range(0, count, LANES):
        step = _steps(matrix, depth, column) if word == Word.INT16 else splat(1)
        factor = splat(1) / step
        for row in range(0, depth, 1 + paired):
            if paired:
                second = _read_for_pair(matrix, row + 1, column, word, factor) if row + 1 < depth else splat(0)
                words = _zipped(_read_for_pair(matrix, row, column, word, factor), second)
            else:
                words = read(matrix, row, column)
            store(floats_at(panel), (row >> paired) * PANEL + column, words)
        if word == Word.INT16:
            store(floats_at(panel), (depth + 1) // 2 * PANEL + column, step)


@kernel
def pack_columns(panel: int, matrix: Matrix, depth: int, count: int, word: int) -> None:
    """The panel of the transpose of matrix[:count, :depth]. The last row is repeated to fill a vector."""
    paired, integers = int(word != Word.FP32), word == Word.INT16
    steps = floats_at(panel + (depth // 2 + LANES) * PANEL_ROW)  # kept past the reach of the last transpose
    for first in range(0, count, LANES):
        for lane in range(LANES * integers):
            steps[lane] = _step(matrix, min(first + lane, count - 1), depth)
        for column in range(0, depth, LANES << paired):
            corner = panel + (column >> paired) * PANEL_ROW + 4 * first
            for lane in range(LANES):
                row, factor = min(first + lane, count - 1), splat(np.float32(1) / steps[lane] if integers else 1)
                store(floats_at(corner), lane * PANEL, _row_words(matrix, row, column, depth, word, factor))
            _transpose(corner)
        if integers:
            store(floats_at(panel), depth // 2 * PANEL + first, load(steps, 0))


@kernel
def quantize_rows(out: Matrix, matrix: Matrix, depth: int, rows: range) -> None:
    """Each row as INT16 words, followed by its step."""
    for row in rows:
        words, step = floats_at(at(out, row, 0)), _step(matrix, row, depth)
        factor = splat(1 / step)
        for column in range(0, depth, 2 * LANES):
            store(words, column // 2, _row_words(matrix, row, column, depth, Word.INT16.value, factor))
        words[depth // 2] = step


@inlined
def aligned(address: int) -> int:
    """Rounded up to a cache line."""
    return (address + 63) // 64 * 64
