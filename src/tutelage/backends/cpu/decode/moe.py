"""Kernels of a mixture of experts. A token's routing holds its experts' indices, as floats, and then their weights."""

import math
from collections.abc import Callable

import numpy as np

from tutelage.backends.cpu.decode import exact, linear
from tutelage.backends.cpu.decode.dot import RECORD
from tutelage.backends.cpu.decode.instruction import Instruction
from tutelage.backends.cpu.simd import (
    Pointer,
    Vector,
    advance,
    bytes_at,
    floats_at,
    fma,
    halves_at,
    inlined,
    kernel,
    load,
    longs_at,
    splat,
    store,
)
from tutelage.packing import GROUP, LANES


@kernel
def _best(values: Pointer, count: int, but: int) -> int:
    best = 1 if but == 0 else 0
    for i in range(count):
        if i != but and values[i] > values[best]:
            best = i
    return best


@kernel
def _score(op: Instruction, logit: float, peak: float, whole: float) -> float:
    return math.exp(logit - peak) / whole if op.softmax else 1 / (1 + math.exp(-logit))


@kernel
def route(op: Instruction, row: int) -> None:
    """x holds the experts' logits. The routing's row has scratch space at its end."""
    logits, out = floats_at(op.x + 4 * row * op.stride), floats_at(op.out + 4 * row * op.out_stride)
    biased, size = advance(out, 2 * op.active), op.width // op.groups
    of_groups = advance(biased, op.width)
    peak, whole = logits[_best(logits, op.width, -1)], 0.0
    for expert in range(op.width if op.softmax else 0):
        whole += math.exp(logits[expert] - peak)
    for expert in range(op.width):
        biased[expert] = _score(op, logits[expert], peak, whole) + floats_at(op.bias)[expert]
    if op.active_groups < op.groups:  # a group's score is the sum of its two best experts'; mask the worst groups
        for group in range(op.groups):
            own = advance(biased, group * size)
            first = _best(own, size, -1)
            of_groups[group] = -own[first] - own[_best(own, size, first)]
        for _ in range(op.groups - op.active_groups):
            worst = _best(of_groups, op.groups, -1)
            of_groups[worst] = -np.inf
            for expert in range(worst * size, (worst + 1) * size):
                biased[expert] = -np.inf
    total = 1e-20
    for slot in range(op.active):
        expert = _best(biased, op.width, -1)
        biased[expert], out[slot], out[op.active + slot] = -np.inf, expert, _score(op, logits[expert], peak, whole)
        total += out[op.active + slot]
    for slot in range(op.active):
        out[op.active + slot] *= op.number / (total if op.normalised else 1)


# A product is of one block of an expert's weights with one head of x. `weight` and `scales` list experts' addresses.
type Product = Callable[[Instruction, int, int, int], Vector]


def _quantized_product(bits: int) -> Product:
    add_products, group_bytes = linear.one_row(bits), LANES * GROUP * bits // 8

    @inlined
    def product(op: Instruction, expert: int, block: int, head: int) -> Vector:
        groups = op.width // GROUP
        weights = bytes_at(longs_at(op.weight)[expert] + block * groups * group_bytes)
        scales = halves_at(longs_at(op.scales)[expert] + 2 * block * groups * LANES)
        return add_products(weights, scales, bytes_at(op.x + head * groups * RECORD), groups, splat(0))

    return product


@inlined
def _exact_product(op: Instruction, expert: int, block: int, head: int) -> Vector:
    weights = longs_at(op.weight)[expert] + block * op.width * LANES * op.itemsize
    return exact.one_row(weights, op.itemsize, floats_at(op.x + 4 * head * op.width), op.width, splat(0))


def _grouped_linear(product: Product) -> Callable[[Instruction, int, int], None]:
    @kernel
    def grouped_linear(op: Instruction, item: int, rows: int) -> None:
        """One block of 16 outputs of one expert, for each row that chose it."""
        outputs = op.out_stride // op.active
        block, expert = divmod(item, op.blocks // (outputs // LANES))
        for row in range(rows):
            for slot in range(op.active):
                if floats_at(op.y)[row * op.y_stride + slot] == expert:
                    head = row * op.heads + slot % op.heads
                    y = product(op, expert, block, head) if block * LANES < op.y_width else splat(0)
                    store(floats_at(op.out), row * op.out_stride + slot * outputs + block * LANES, y)

    return grouped_linear


grouped_linear_int8, grouped_linear_int4 = (_grouped_linear(_quantized_product(bits)) for bits in (8, 4))
grouped_linear_exact = _grouped_linear(_exact_product)


@kernel
def unpermute(op: Instruction, row: int) -> None:
    x, weights = floats_at(op.x + 4 * row * op.stride), floats_at(op.y + 4 * (row * op.y_stride + op.heads))
    for i in range(0, op.width, LANES):
        total = splat(0)
        for slot in range(op.heads):
            total = fma(splat(weights[slot]), load(x, slot * op.width + i), total)
        store(floats_at(op.out), row * op.out_stride + i, total)
