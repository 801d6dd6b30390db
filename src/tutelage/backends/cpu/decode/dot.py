"""The integer primitive: one group of 32 inputs times a block of 16 outputs, for each kind of processor.

A quantized group of activations is a record of `RECORD` bytes: 32 int8 values, their float32 scale, and an int32
`-offset * sum(values)`. The last cancels the offset that makes the weights unsigned, as x86's instructions need.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types

from tutelage.backends.cpu.simd import F32, FLOATS, I8, I16, I32, I64, INTS, Emitter, in_parts, pick, primitive, vector
from tutelage.packing import GROUP, LANES

RECORD = GROUP + 8
BYTES = ir.VectorType(I8, 4 * LANES)


def _all(byte: int) -> Any:
    return ir.Constant(BYTES, [byte] * BYTES.count)


# Each takes 8 vectors of weights (int8, or 0 to 15 with 4 bits), 8 of inputs and the correction, and returns INTS.


def _vnni(e: Emitter, bits: int, weights: list[Any], inputs: list[Any], correction: Any) -> Any:
    sums = correction
    for w, x in zip(weights, inputs, strict=True):
        operands = sums, e.b.bitcast(e.b.xor(w, _all(-128)) if bits == 8 else w, INTS), e.b.bitcast(x, INTS)
        if "avx512vnni" in e.features:
            sums = e.call("llvm.x86.avx512.vpdpbusd.512", INTS, *operands)
        else:
            sums = in_parts(e, "llvm.x86.avx512.vpdpbusd.256", I32, *operands)
    return sums


def _avx2(e: Emitter, bits: int, weights: list[Any], inputs: list[Any], correction: Any) -> Any:
    def pairs(unsigned: Any, signed: Any) -> Any:
        return in_parts(e, "llvm.x86.avx2.pmadd.ub.sw", I16, unsigned, signed)

    def widen(shorts: Any) -> Any:
        return in_parts(e, "llvm.x86.avx2.pmadd.wd", I32, shorts, ir.Constant(shorts.type, [1] * 2 * LANES))

    def signed_like(w: Any, x: Any) -> Any:
        return in_parts(e, "llvm.x86.avx2.psign.b", I8, x, w)

    if bits == 4:  # sixteen products of at most 15 * 127 fit in 16 bits
        return e.b.add(correction, widen(reduce(e.b.add, map(pairs, weights, inputs))))
    # A pair of 255 * 127 would saturate, so move the weight's sign to the input rather than add an offset.
    products = (pairs(signed_like(w, w), signed_like(w, x)) for w, x in zip(weights, inputs, strict=True))
    return reduce(e.b.add, map(widen, products))


def _arm(e: Emitter, bits: int, weights: list[Any], inputs: list[Any], correction: Any) -> Any:
    sums = correction if bits == 4 else ir.Constant(INTS, None)  # both operands are signed
    for w, x in zip(weights, inputs, strict=True):
        sums = in_parts(e, "llvm.aarch64.neon.sdot.v4i32.v16i8", I32, sums, w, x, width=128)
    return sums


def _portable(e: Emitter, bits: int, weights: list[Any], inputs: list[Any], correction: Any) -> Any:
    shorts, ints = ir.VectorType(I16, BYTES.count), ir.VectorType(I32, BYTES.count)
    products = [e.b.mul(e.b.sext(w, shorts), e.b.sext(x, shorts)) for w, x in zip(weights, inputs, strict=True)]
    pairs = map(e.b.add, products[::2], products[1::2])  # two products of at most 127 * 127 fit in 16 bits
    sums = reduce(e.b.add, (e.b.sext(pair, ints) for pair in pairs))
    sums = reduce(e.b.add, (pick(e, sums, sums, range(first, BYTES.count, 4)) for first in range(4)))
    return e.b.add(sums, correction) if bits == 4 else sums


def _choose(features: set[str]) -> Callable[..., Any]:
    if features & {"avx512vnni", "avxvnni"}:
        return _vnni
    return _avx2 if "avx2" in features else _arm if "dotprod" in features else _portable


def emit_product(bits: int, e: Emitter, group: Any, record: Any) -> Any:
    weights = [e.load(group, I64(BYTES.count * i), BYTES) for i in range(bits)]
    if bits == 4:
        weights = [half for w in weights for half in (e.b.and_(w, _all(15)), e.b.lshr(w, _all(4)))]
    inputs = [e.b.bitcast(e.splat(e.load(record, I64(i), I32)), BYTES) for i in range(0, GROUP, 4)]
    sums = _choose(e.features)(e, bits, weights, inputs, e.splat(e.load(record, I64(GROUP + 4), I32)))
    return e.b.fmul(e.b.sitofp(sums, FLOATS), e.splat(e.load(record, I64(GROUP), F32)))


def group_product(bits: int) -> Any:
    """`product(weights, record)`: the 16 dot products of a group of weights with a record, times the record's scale."""

    def product(e: Emitter, group: Any, record: Any) -> Any:
        return emit_product(bits, e, group, record)

    return primitive(vector, types.CPointer(types.int8), types.CPointer(types.int8))(product)
