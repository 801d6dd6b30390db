"""Kernels that treat each row by itself. Most mirror the function of the same name in `ops`."""

import math

import numpy as np

from tutelage.backends.cpu.decode.instruction import Instruction, Kind
from tutelage.backends.cpu.simd import (
    Vector,
    absolute,
    advance,
    bytes_at,
    exp,
    floats_at,
    fma,
    halves_at,
    inlined,
    ints_at,
    kernel,
    load,
    maximum,
    splat,
    store,
    store_some,
    summing,
)
from tutelage.ops import LONG_ROPE
from tutelage.packing import GROUP, LANES


@inlined
def _rows(op: Instruction, row: int) -> tuple:
    return floats_at(op.x + 4 * row * op.stride), floats_at(op.out + 4 * row * op.out_stride)


@kernel
def embedding(op: Instruction, row: int) -> None:
    first, out = ints_at(op.x)[row] * op.width, _rows(op, row)[1]
    for i in range(op.width):
        if op.itemsize == 2:  # a bfloat16 is the upper half of a float32
            ints_at(op.out)[row * op.out_stride + i] = halves_at(op.weight)[first + i] << 16
        else:
            out[i] = floats_at(op.weight)[first + i]


@kernel
def embedding_int8(op: Instruction, row: int) -> None:
    block, lane = divmod(ints_at(op.x)[row], LANES)
    groups, out = op.out_stride // GROUP, _rows(op, row)[1]
    for group in range(groups):
        first = (block * groups + group) * LANES
        store(out, group * GROUP, load(halves_at(op.scales), first))  # `out` is scratch here, to widen scales
        scale, values = out[group * GROUP + lane], bytes_at(op.weight + first * GROUP + 4 * lane)
        for i in range(GROUP):
            out[group * GROUP + i] = scale * np.float32(values[i // 4 * 4 * LANES + i % 4])


@kernel
def sincos(op: Instruction, row: int) -> None:
    (long, position), half, out = divmod(ints_at(op.x)[row], LONG_ROPE), op.width // 2, _rows(op, row)[1]
    frequencies = floats_at(op.weight + 4 * long * half)
    height = op.number * (1 + op.rate * math.log1p(position // op.window))
    for i in range(half):
        out[i] = math.sin(np.float32(position) * frequencies[i]) * height
        out[half + i] = math.cos(np.float32(position) * frequencies[i]) * height


@summing
def norm(op: Instruction, row: int) -> None:
    x, out = _rows(op, row)
    weight, bias, width = floats_at(op.weight), floats_at(op.bias), op.width
    for first in range(0, op.heads * width, width):
        mean = square = np.float32(0)
        if op.bias:
            for i in range(width):
                mean += x[first + i]
            mean /= np.float32(width)
        for i in range(width):
            square += (x[first + i] - mean) * (x[first + i] - mean)
        scale = np.float32(1 / math.sqrt(square / width + op.number))
        for i in range(width):
            out[first + i] = (x[first + i] - mean) * scale * weight[i]
        if op.bias:
            for i in range(width):
                out[first + i] += bias[i]


@kernel
def rope(op: Instruction, row: int) -> None:
    x, out = _rows(op, row)
    half, sincos = op.y_width // 2, floats_at(op.y + 4 * row * op.y_stride)
    whole = half - half % LANES
    for a in range(0, op.heads * op.width, op.width):
        b = a + half
        for i in range(0, whole, LANES):
            sin, cos = load(sincos, i), load(sincos, half + i)
            store(out, a + i, load(x, a + i) * cos - load(x, b + i) * sin)
            store(out, b + i, load(x, b + i) * cos + load(x, a + i) * sin)
        for i in range(whole, half):
            out[a + i] = x[a + i] * sincos[half + i] - x[b + i] * sincos[i]
            out[b + i] = x[b + i] * sincos[half + i] + x[a + i] * sincos[i]
        for i in range(op.y_width, op.width):
            out[a + i] = x[a + i]


@kernel
def add(op: Instruction, row: int) -> None:
    x, out = _rows(op, row)
    y = floats_at(op.y + 4 * row * op.stride)
    for i in range(0, op.stride, LANES):
        store(out, i, load(x, i) + load(y, i))


@kernel
def scale(op: Instruction, row: int) -> None:
    x, out = _rows(op, row)
    for i in range(0, op.stride, LANES):
        store(out, i, load(x, i) * splat(op.number))


@kernel
def multiply(op: Instruction, row: int) -> None:
    """y has the shape of x, or else one factor for each head."""
    x, out = _rows(op, row)
    y = floats_at(op.y + 4 * row * op.y_stride)
    if op.y_width == op.width:
        for i in range(0, op.stride, LANES):
            store(out, i, load(x, i) * load(y, i))
        return
    for head in range(op.heads):
        first, end = head * op.width, (head + 1) * op.width
        for i in range(first, end, LANES):
            store_some(out, i, load(x, i) * splat(y[head]), end - i)


@kernel
def softplus(op: Instruction, row: int) -> None:
    x, out = _rows(op, row)
    for i in range(op.width):
        moved = x[i] + floats_at(op.bias)[i]
        out[i] = max(moved, 0) + math.log1p(math.exp(-abs(moved)))


@inlined
def _times_sigmoid(x: Vector, of: Vector) -> Vector:
    return x / (splat(1) + exp(splat(0) - of))


_ERFC = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)  # Abramowitz and Stegun, 7.1.26


@inlined
def _gelu(x: Vector) -> Vector:
    """x Phi(x) = relu(x) - |x| erfc(|x| / sqrt 2) / 2."""
    t = splat(1) / fma(absolute(x), splat(0.3275911 / math.sqrt(2)), splat(1))
    series = splat(0)
    for coefficient in _ERFC:
        series = (series + splat(coefficient)) * t
    return maximum(splat(0), x) - splat(0.5) * absolute(x) * series * exp(splat(-0.5) * x * x)


@kernel
def activate(op: Instruction, row: int) -> None:
    source, out = _rows(op, row)
    gated = floats_at(op.y + 4 * row * op.stride)
    for i in range(0, op.stride, LANES):
        x = load(source, i)
        if op.kind == Kind.SILU:
            x = _times_sigmoid(x, x)
        elif op.kind == Kind.GELU_TANH:  # (1 + tanh u) / 2 = sigmoid 2u
            x = _times_sigmoid(x, splat(2 * math.sqrt(2 / math.pi)) * x * fma(splat(0.044715), x * x, splat(1)))
        elif op.kind == Kind.GELU:
            x = _gelu(x)
        elif op.kind == Kind.SIGMOID:
            x = _times_sigmoid(splat(1), x)
        elif op.kind == Kind.SOFTCAP:
            x = _times_sigmoid(splat(2 * op.number), x * splat(2 / op.number)) - splat(op.number)
        else:
            x = maximum(splat(0), x)
        store(out, i, x * load(gated, i) if op.y else x)


@kernel
def select(op: Instruction, row: int) -> None:
    x, out = _rows(op, row)
    for head in range(op.heads):
        for i in range(op.y_width):
            out[head * op.y_width + i] = x[head * op.width + ints_at(op.weight)[i]]


@kernel
def split(op: Instruction, row: int) -> None:
    """One part of a `Tensor.split`."""
    x, out = _rows(op, row)
    whole = op.y_width - op.y_width % LANES
    for head in range(op.heads):
        source, target = advance(x, head * op.width + op.window), advance(out, head * op.y_width)
        for i in range(0, whole, LANES):
            store(target, i, load(source, i))
        for i in range(whole, op.y_width):
            target[i] = source[i]


@kernel
def concat(op: Instruction, row: int) -> None:
    x, out = _rows(op, row)
    y = floats_at(op.y + 4 * row * op.y_stride)
    for head in range(op.heads):
        start = head * (op.width + op.y_width)
        for i in range(op.width):
            out[start + i] = x[head * op.width + i]
        for i in range(op.y_width):
            out[start + op.width + i] = y[head * op.y_width + i]


@summing
def per_head_linear(op: Instruction, item: int) -> None:
    row, head = divmod(item, op.heads)
    out = _rows(op, row)[1]
    own = floats_at(op.x + 4 * (row * op.stride + head * op.width))
    for output in range(head * op.y_width, (head + 1) * op.y_width):
        weights, total = floats_at(op.weight + 4 * output * op.width), np.float32(0)
        for i in range(op.width):
            total += weights[i] * own[i]
        out[output] = total
