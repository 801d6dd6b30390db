"""Matrices of fp32 or bf16 as a kernel sees them, and the panels into which one is packed for a matmul.

A panel holds 32 columns as rows of 32 words. A word is one fp32 or, in a `paired` panel, the bf16 of two rows.
"""

from typing import Any, NamedTuple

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
    inlined,
    kernel,
    load,
    primitive,
    splat,
    store,
    vector,
)
from tutelage.backends.cpu.train.call import PANEL
from tutelage.packing import LANES

PANEL_ROW = 4 * PANEL  # bytes
_HALVES = ir.VectorType(I16, LANES)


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


_read_narrow = primitive(vector, types.int64)(lambda e, address: emit_read(e, address, True))
_write_narrow = primitive(types.void, types.int64, vector)(
    lambda e, address, value: emit_write(e, address, value, True)
)
_rounded = primitive(vector, vector)(lambda e, value: e.b.bitcast(_rounded_bits(e, value), FLOATS))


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
    address = at(matrix, row, column)
    return _read_narrow(address) if matrix.size == 2 else load(floats_at(address), 0)


@inlined
def write(matrix: Matrix, row: int, column: int, value: Vector) -> None:
    if matrix.size == 2:
        _write_narrow(at(matrix, row, column), value)
    else:
        store(floats_at(at(matrix, row, column)), 0, value)


@inlined
def _read_for_pair(matrix: Matrix, row: int, column: int) -> Vector:
    return read(matrix, row, column) if matrix.size == 2 else _rounded(read(matrix, row, column))


@kernel
def pack_rows(panel: int, matrix: Matrix, depth: int, count: int, paired: int) -> None:
    """The panel of matrix[:depth, :count]."""
    for row in range(0, depth, 1 + paired):
        for column in range(0, count, LANES):
            if paired:
                second = _read_for_pair(matrix, row + 1, column) if row + 1 < depth else splat(0)
                words = _zipped(_read_for_pair(matrix, row, column), second)
            else:
                words = read(matrix, row, column)
            store(floats_at(panel), (row >> paired) * PANEL + column, words)


@kernel
def pack_columns(panel: int, matrix: Matrix, depth: int, count: int, paired: int) -> None:
    """The panel of the transpose of matrix[:count, :depth]. The last row is repeated to fill a vector."""
    for first in range(0, count, LANES):
        for column in range(0, depth, LANES << paired):
            corner = panel + (column >> paired) * PANEL_ROW + 4 * first
            for lane in range(LANES):
                row = min(first + lane, count - 1)
                if paired:
                    second = _read_for_pair(matrix, row, column + LANES) if column + LANES < depth else splat(0)
                    words = _joined(_read_for_pair(matrix, row, column), second)
                else:
                    words = read(matrix, row, column)
                store(floats_at(corner), lane * PANEL, words)
            _transpose(corner)


@inlined
def aligned(address: int) -> int:
    """Rounded up to a cache line."""
    return (address + 63) // 64 * 64
