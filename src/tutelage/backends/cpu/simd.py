"""Vectors of 16 floats, raw pointers and atomics for Numba, so that the kernels can be written as plain Python.

The vectors are LLVM's own, which it splits into whatever registers the processor has. Only `decode/dot.py` and
`train/tile.py` name instructions. Nothing here checks bounds.
"""

import ctypes
import math
import operator
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from tutelage.packing import LANES

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)

Pointer = Any  # indexable like an array
Vector = Any

# Kernels are only ever called by other kernels, so they need no wrappers for Python.
_compile = partial(njit, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
kernel = _compile()
inlined = _compile(forceinline=True)
summing = _compile(fastmath={"reassoc"})  # lets LLVM vectorise a sum, but would optimise `nearest` away


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("float32x16")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, FLOATS)


vector = _VectorType()


class Emitter:
    """An LLVM builder with the few helpers that primitives share. `features` are those of the target processor."""

    def __init__(self, builder: Any, triple: str, cpu: str, features: str) -> None:
        self.b = builder
        self.x86 = triple.startswith("x86_64")
        self.features = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
        if cpu.startswith("apple-m"):  # all have these, though LLVM may list none
            self.features |= {"neon", "dotprod"}

    def call(self, name: str, result: Any, *operands: Any) -> Any:
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, kind, name), operands)

    def address(self, pointer: Any, index: Any, kind: Any) -> Any:
        return self.b.bitcast(self.b.gep(pointer, [index]), kind.as_pointer())

    def load(self, pointer: Any, index: Any, kind: Any) -> Any:
        return self.b.load(self.address(pointer, index, kind), align=1)

    def splat(self, value: Any) -> Any:
        one = self.b.insert_element(ir.Constant(ir.VectorType(value.type, LANES), None), value, I32(0))
        return self.b.shuffle_vector(one, one, ir.Constant(INTS, None))


def pick(e: Emitter, first: Any, second: Any, lanes: range) -> Any:
    return e.b.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def in_parts(e: Emitter, name: str, element: Any, *operands: Any, width: int = 256) -> Any:
    """Apply an instruction of `width` bits to each part of wider operands."""
    count = operands[0].type.count * operands[0].type.element.width // element.width
    if count * element.width == width:
        return e.call(name, ir.VectorType(element, count), *operands)
    low, high = (
        in_parts(
            e,
            name,
            element,
            *(pick(e, x, x, range(x.type.count // 2 * i, x.type.count // 2 * (i + 1))) for x in operands),
            width=width,
        )
        for i in (0, 1)
    )
    return pick(e, low, high, range(count))


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(emitter, *values)` callable from kernels. A parameter typed None takes any type."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = cgutils.unpack_tuple(builder, arguments[0])
            values = [
                context.cast(builder, value, given, wanted or given)
                for value, given, wanted in zip(values, signature.args[0], parameters, strict=True)
            ]
            value = emit(Emitter(builder, *context.codegen().magic_tuple()), *values)
            return context.get_dummy_value() if signature.return_type is types.void else value

        def typed(_: Any, *given: Any) -> Any:
            return (given[0] if result is None else result)(types.StarArgTuple.from_types(given)), generate

        typed.__name__ = emit.__name__
        return intrinsic(typed)

    return define


# Pointers


def _pointer_to(element: Any, kind: Any) -> Any:
    return primitive(types.CPointer(element), types.int64)(lambda e, address: e.b.inttoptr(address, kind.as_pointer()))


floats_at = _pointer_to(types.float32, F32)
halves_at = _pointer_to(types.uint16, I16)
bytes_at = _pointer_to(types.int8, I8)
ints_at = _pointer_to(types.int32, I32)
longs_at = _pointer_to(types.int64, I64)


@primitive(None, None, types.int64)
def advance(e: Emitter, pointer: Any, count: Any) -> Any:
    return e.b.gep(pointer, [count])


@primitive(types.void, None, types.int64)
def prefetch(e: Emitter, pointer: Any, index: Any) -> Any:
    """Prefetch a line into the L2 cache. An address outside the program's memory is harmless."""
    return e.call("llvm.prefetch.p0", ir.VoidType(), e.address(pointer, index, I8), I32(0), I32(2), I32(1))


# Atomics


@primitive(types.int32, None, types.int64)
def increment(e: Emitter, counters: Any, index: Any) -> Any:
    """Add one to a counter and return its old value, publishing this thread's earlier writes."""
    return e.b.atomic_rmw("add", e.b.gep(counters, [index]), I32(1), "acq_rel")


@primitive(types.int32, None, types.int64)
def observe(e: Emitter, counters: Any, index: Any) -> Any:
    return e.b.load_atomic(e.b.gep(counters, [index]), "acquire", 4)


@primitive(types.void)
def pause(e: Emitter) -> None:
    if e.x86:
        e.call("llvm.x86.sse2.pause", ir.VoidType())
    elif "neon" in e.features:  # Arm's `yield` takes no time, and its instruction barrier about as long as `pause`
        e.call("llvm.aarch64.isb", ir.VoidType(), I32(15))


if sys.platform == "win32":  # its shortest sleep is milliseconds long; this function ignores the argument
    _sleep = ctypes.windll.kernel32.SwitchToThread
else:
    _sleep = ctypes.CDLL(None).usleep
binding.add_symbol("tutelage_nap", ctypes.cast(_sleep, ctypes.c_void_p).value)


@primitive(types.void, types.int32)
def nap(e: Emitter, microseconds: Any) -> None:
    """Leave this core to another thread."""
    e.call("tutelage_nap", I32, microseconds)


# Vectors


def _converts_halves(e: Emitter) -> bool:
    """Without an instruction for it, LLVM would call a library function that a JIT may not find."""
    return "f16c" in e.features or "neon" in e.features


def _filled(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * LANES)


@primitive(vector, None, types.int64)
def load(e: Emitter, pointer: Any, index: Any) -> Any:
    """16 floats, or 16 halves as floats."""
    if pointer.type.pointee == F32:
        return e.load(pointer, index, FLOATS)
    if _converts_halves(e):
        return e.b.fpext(e.load(pointer, index, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    bits = e.b.shl(e.b.sext(e.load(pointer, index, ir.VectorType(I16, LANES)), INTS), _filled(INTS, 13))
    return e.b.fmul(e.b.bitcast(e.b.and_(bits, _filled(INTS, 0x8FFFE000)), FLOATS), _filled(FLOATS, 2.0**112))


@primitive(vector, None, types.int64)
def _load_bfloat16(e: Emitter, pointer: Any, index: Any) -> Any:
    bits = e.b.zext(e.load(pointer, index, ir.VectorType(I16, LANES)), INTS)
    return e.b.bitcast(e.b.shl(bits, _filled(INTS, 16)), FLOATS)


@inlined
def load_weights(address: int, index: int, itemsize: int) -> Vector:
    """16 numbers of an array of bfloat16 or float32."""
    return _load_bfloat16(halves_at(address), index) if itemsize == 2 else load(floats_at(address), index)


@inlined
def load_floats(address: int, index: int, itemsize: int) -> Vector:
    """16 numbers of an array of float16 or float32."""
    return load(halves_at(address), index) if itemsize == 2 else load(floats_at(address), index)


@primitive(types.uint16, types.float32)
def to_half(e: Emitter, value: Any) -> Any:
    """The bits of the nearest finite float16."""
    value = e.call("llvm.maxnum.f32", F32, e.call("llvm.minnum.f32", F32, value, F32(65504)), F32(-65504))
    if _converts_halves(e):
        return e.b.bitcast(e.b.fptrunc(value, ir.HalfType()), I16)
    bits = e.b.bitcast(e.b.fmul(value, F32(2.0**-112)), I32)
    bits = e.b.add(e.b.add(bits, I32(0xFFF)), e.b.and_(e.b.lshr(bits, I32(13)), I32(1)))  # a tie goes to even
    sign = e.b.and_(e.b.lshr(bits, I32(16)), I32(0x8000))
    return e.b.trunc(e.b.or_(sign, e.b.lshr(bits, I32(13))), I16)


@primitive(types.void, None, types.int64, vector)
def store(e: Emitter, pointer: Any, index: Any, value: Any) -> None:
    """Write 16 floats; to a pointer to bytes, write them as 16 integers, which they must already be."""
    if pointer.type.pointee == I8:
        value = e.b.trunc(e.b.fptosi(value, INTS), ir.VectorType(I8, LANES))
    e.b.store(value, e.address(pointer, index, value.type), align=1)


@primitive(types.void, None, types.int64, vector, types.int32)
def store_some(e: Emitter, pointer: Any, index: Any, value: Any, count: Any) -> None:
    """Write the first `count` floats of a vector."""
    mask = e.b.icmp_signed("<", ir.Constant(INTS, list(range(LANES))), e.splat(count))
    e.call("llvm.masked.store.v16f32.p0", ir.VoidType(), value, e.address(pointer, index, FLOATS), I32(4), mask)


splat = primitive(vector, types.float32)(lambda e, value: e.splat(value))
fma = primitive(vector, vector, vector, vector)(lambda e, *abc: e.call("llvm.fmuladd.v16f32", FLOATS, *abc))
absolute = primitive(vector, vector)(lambda e, a: e.call("llvm.fabs.v16f32", FLOATS, a))
maximum = primitive(vector, vector, vector)(lambda e, a, b: e.b.select(e.b.fcmp_ordered(">", a, b), a, b))
minimum = primitive(vector, vector, vector)(lambda e, a, b: e.b.select(e.b.fcmp_ordered("<", a, b), a, b))


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    apply = primitive(vector, vector, vector)(lambda e, a, b: getattr(e.b, instruction)(a, b))
    overload(function, jit_options={"forceinline": True})(
        lambda a, b: (lambda a, b: apply(a, b)) if a == b == vector else None
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def emit(e: Emitter, value: Any) -> Any:
        for distance in (8, 4, 2, 1):
            partner = ir.Constant(INTS, [lane ^ distance for lane in range(LANES)])
            value = combine(e.b, value, e.b.shuffle_vector(value, value, partner))
        return e.b.extract_element(value, I32(0))

    return primitive(types.float32, vector)(emit)


total = _reduction(lambda b, x, y: b.fadd(x, y))
largest = _reduction(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@primitive(types.float32, vector, vector)
def extreme(e: Emitter, *vectors: Any) -> Any:
    """The value of greatest magnitude. A NaN wins, and a tie goes to the positive: the sign is the key's low bit."""
    bits = [e.b.bitcast(each, INTS) for each in vectors]
    keys = (e.b.xor(e.call("llvm.fshl.v16i32", INTS, x, x, _filled(INTS, 1)), _filled(INTS, 1)) for x in bits)
    key = e.b.xor(e.call("llvm.vector.reduce.umax.v16i32", I32, e.call("llvm.umax.v16i32", INTS, *keys)), I32(1))
    return e.b.bitcast(e.call("llvm.fshr.i32", I32, key, key, I32(1)), F32)


@primitive(vector, vector)
def nearest(e: Emitter, value: Any) -> Any:
    """The nearest integer, for values under 2^22: adding 1.5 * 2^23 leaves no bits for a fraction."""
    shift = _filled(FLOATS, 1.5 * 2**23)
    return e.b.fsub(e.b.fadd(value, shift), shift)


@primitive(vector, vector)
def _power_of_two(e: Emitter, exponent: Any) -> Any:
    biased = e.b.add(e.b.fptosi(exponent, INTS), _filled(INTS, 127))
    return e.b.bitcast(e.b.shl(biased, _filled(INTS, 23)), FLOATS)


_TAYLOR = tuple(np.float32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))


@inlined
def exp(x: Vector) -> Vector:
    """e^x = 2^n 2^r with |r| <= 1/2, to about 1e-6. It is exactly 0 below -88, and stays finite above 88."""
    power = minimum(splat(127), maximum(splat(-127), x * splat(math.log2(math.e))))
    whole = nearest(power)
    series = splat(0)
    for coefficient in _TAYLOR:
        series = fma(series, power - whole, splat(coefficient))
    return series * _power_of_two(whole)
