"""The matmul's microkernel: a tile of 8 rows by 16 or 32 columns, accumulated in registers."""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tutelage.backends.cpu.simd import F32, FLOATS, I16, I32, INTS, Emitter, in_parts, kernel, primitive
from tutelage.backends.cpu.train.call import ROWS, Word
from tutelage.backends.cpu.train.matrix import Matrix, emit_read, emit_write
from tutelage.packing import LANES


def _pair_products(e: Emitter, a: Any, b: Any) -> Any:
    """For each word, the dot product of its two INT16s in `a` with those in `b`."""
    if "avx2" in e.features:
        a, b = (e.b.bitcast(words, ir.VectorType(I16, 2 * LANES)) for words in (a, b))
        if "avx512bw" in e.features:
            return e.call("llvm.x86.avx512.pmaddw.d.512", INTS, a, b)
        return in_parts(e, "llvm.x86.avx2.pmadd.wd", I32, a, b)
    half, a, b = ir.Constant(INTS, [16] * LANES), e.b.bitcast(a, INTS), e.b.bitcast(b, INTS)
    lower = e.b.mul(*(e.b.ashr(e.b.shl(words, half), half) for words in (a, b)))
    return e.b.add(lower, e.b.mul(e.b.ashr(a, half), e.b.ashr(b, half)))


def _multiply_add(e: Emitter, word: Word, total: Any, a: Any, b: Any) -> Any:
    """With INT16 words, `total` holds the bits of integers."""
    if word == Word.FP32:
        return e.call("llvm.fmuladd.v16f32", FLOATS, a, b, total)
    if word == Word.INT16:
        return e.b.bitcast(e.b.add(e.b.bitcast(total, INTS), _pair_products(e, a, b)), FLOATS)
    a, b = e.b.bitcast(a, INTS), e.b.bitcast(b, INTS)
    if "avx512bf16" in e.features:
        return e.call("llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, a, b)
    for half, operand in (e.b.shl, 16), (e.b.and_, 0xFFFF0000):
        halves = (e.b.bitcast(half(words, ir.Constant(INTS, [operand] * LANES)), FLOATS) for words in (a, b))
        total = _multiply_add(e, Word.FP32, total, *halves)
    return total


def _tile(word: Word, vectors: int) -> Any:
    def emit(e: Emitter, *values: Any) -> None:
        out, out_row, size, a, a_row, a_step, b, b_step, height, depth, scale, add = values
        whole = out.type

        def offset(start: Any, index: Any, stride: Any) -> Any:
            return e.b.add(start, e.b.mul(index, stride))

        def block(rows: range, columns: range) -> None:
            # Rows past the end repeat the last row, which avoids a mask.
            kept = [e.call("llvm.smin.i64", whole, whole(row), e.b.sub(height, whole(1))) for row in rows]
            sums = [[cgutils.alloca_once_value(e.b, ir.Constant(FLOATS, None)) for _ in columns] for _ in rows]
            starts = [offset(a, row, a_row) for row in kept]

            def operands(index: Any) -> Iterator[tuple[Any, Any, Any]]:
                line = offset(b, index, b_step)
                right = [emit_read(e, e.b.add(line, whole(4 * LANES * column)), False) for column in columns]
                for start, totals in zip(starts, sums, strict=True):
                    left = e.splat(e.b.load(e.b.inttoptr(offset(start, index, a_step), F32.as_pointer()), align=1))
                    yield from ((total, left, words) for total, words in zip(totals, right, strict=True))

            with cgutils.for_range(e.b, depth) as loop:
                for total, left, right in operands(loop.index):
                    e.b.store(_multiply_add(e, word, e.b.load(total), left, right), total)
            for total, left, right in operands(depth) if word == Word.INT16 else ():  # the steps follow the last word
                integers = e.b.bitcast(e.b.load(total), INTS)
                e.b.store(e.b.fmul(e.b.sitofp(integers, FLOATS), e.b.fmul(left, right)), total)
            places = [offset(offset(out, r, out_row), whole(LANES * c), size) for r in kept for c in columns]
            finish(list(zip(places, (total for totals in sums for total in totals), strict=True)))

        def finish(results: list[tuple[Any, Any]]) -> None:
            for _, total in results:
                e.b.store(e.b.fmul(e.b.load(total), e.splat(scale)), total)
            with e.b.if_else(e.b.icmp_signed("==", size, whole(2))) as branches:
                for branch, narrow in zip(branches, (True, False), strict=True):
                    with branch:
                        with e.b.if_then(e.b.icmp_signed("!=", add, whole(0))):
                            for place, total in results:
                                e.b.store(e.b.fadd(e.b.load(total), emit_read(e, place, narrow)), total)
                        for place, total in results:
                            emit_write(e, place, e.b.load(total), narrow)

        if "avx512f" in e.features:
            block(range(ROWS), range(vectors))
            return
        for column in range(vectors):  # without AVX-512, the registers hold only a quarter of the tile
            block(range(ROWS // 2), range(column, column + 1))
            with e.b.if_then(e.b.icmp_signed(">", height, whole(ROWS // 2))):
                block(range(ROWS // 2, ROWS), range(column, column + 1))

    return primitive(types.void, *[types.int64] * 10, types.float32, types.int64)(emit)


def _tiles(word: Word) -> Callable[..., None]:
    narrow, wide = _tile(word, 1), _tile(word, 2)

    @kernel
    def tiles(out: Matrix, a: Matrix, b: Matrix, rows: int, columns: int, depth: int, scale: float, add: int) -> None:
        """out[:rows, :columns] = scale * a @ b, plus out if `add`. `a.size` is a stride, so `a` may be transposed.

        `a` and `b` hold `Word`s, and `depth` counts words.
        """
        for column in range(0, columns, 2 * LANES):
            right = b.address + 4 * column
            for row in range(0, rows, ROWS):
                to, left = out.address + row * out.stride + column * out.size, a.address + row * a.stride
                if columns - column > LANES:
                    wide(
                        to, out.stride, out.size, left, a.stride, a.size, right, b.stride, rows - row, depth, scale, add
                    )
                else:
                    narrow(
                        to, out.stride, out.size, left, a.stride, a.size, right, b.stride, rows - row, depth, scale, add
                    )

    return tiles


tiles, bf16_tiles, int16_tiles = map(_tiles, Word)
