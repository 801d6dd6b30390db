"""Recurrent layers, a token at a time: `torch.recurrence` has the equations. A sequence's rows are consecutive."""

import math

import numpy as np

from tutelage.backends.cpu.decode.instruction import CHANNELS, Instruction, Step
from tutelage.backends.cpu.simd import (
    Pointer,
    advance,
    floats_at,
    fma,
    inlined,
    ints_at,
    kernel,
    load,
    prefetch,
    splat,
    store,
    store_some,
)
from tutelage.ops import MIN_LOG_DECAY
from tutelage.packing import GROUP, LANES

AHEAD = 1024  # the prefetch distance, in floats


@inlined
def _state_index(op: Instruction, step: Step, row: int) -> int:
    return ints_at(op.table)[ints_at(step.slots)[row]]


@inlined
def _padded(size: int) -> int:
    return size + -size % GROUP


@inlined
def _prefetch_row(strip: Pointer, i: int) -> None:
    prefetch(strip, i * GROUP + AHEAD)
    prefetch(strip, i * GROUP + AHEAD + LANES)


@kernel
def causal_conv1d(op: Instruction, step: Step, item: int) -> None:
    """Some channels of all rows. The weight is [K, stride], and a state is the last inputs [K - 1, stride]."""
    weight, stride, reach = floats_at(op.weight), op.stride, op.window - 1
    for row in range(step.rows):
        x, out = floats_at(op.x + 4 * row * stride), floats_at(op.out + 4 * row * stride)
        tail = floats_at(op.state + 4 * _state_index(op, step, row) * reach * stride)
        for i in range(item * CHANNELS, min(stride, (item + 1) * CHANNELS), LANES):
            later = load(x, i)
            total = later * load(weight, reach * stride + i)
            if op.bias:
                total = total + load(floats_at(op.bias), i)
            for at in range((reach - 1) * stride + i, -1, -stride):
                earlier = load(tail, at)
                store(tail, at, later)
                total, later = fma(earlier, load(weight, at), total), earlier
            store(out, i, total)


@kernel
def scan(op: Instruction, step: Step, item: int) -> None:
    """One head, for the sequence whose rows start at a row. Items for its other rows return at once.

    A state is [heads, strips, key_dim, GROUP]. A strip of columns stays in the L1 cache for all the rows. One pass
    over it updates S, computes S^T q, and for the delta rule computes S^T k for the next token.
    """
    head, first = divmod(item, step.rows)
    slots = ints_at(step.slots)
    if first and slots[first] == slots[first - 1]:
        return
    end = first + 1
    while end < step.rows and slots[end] == slots[first]:
        end += 1
    key_dim, value_dim, heads = op.width, op.y_width, op.kv_heads
    own, gates = head * op.heads // heads * key_dim, _padded(heads)
    state = floats_at(op.state + 4 * (_state_index(op, step, first) * heads + head) * key_dim * _padded(value_dim))
    for column in range(0, value_dim, GROUP):
        strip, k = advance(state, column * key_dim), floats_at(op.y + 4 * (first * op.stride + own))
        left = right = splat(0)
        if op.beta:
            for i in range(key_dim):
                _prefetch_row(strip, i)
                left, right = (
                    fma(splat(k[i]), load(strip, i * GROUP), left),
                    fma(splat(k[i]), load(strip, i * GROUP + LANES), right),
                )
        for row in range(first, end):
            q, following = floats_at(op.x + 4 * (row * op.stride + own)), advance(k, op.stride * (row + 1 < end))
            at = 4 * (row * op.out_stride + head * value_dim + column)
            kept = splat(math.exp(max(floats_at(op.log_decay)[row * gates + head], np.float32(MIN_LOG_DECAY))))
            u, w = load(floats_at(op.v + at), 0), load(floats_at(op.v + at), LANES)
            if op.beta:
                beta = splat(1 / (1 + math.exp(-floats_at(op.beta)[row * gates + head])))
                u, w = beta * (u - kept * left), beta * (w - kept * right)
            left = right = y = z = splat(0)
            for i in range(key_dim):
                one = fma(splat(k[i]), u, kept * load(strip, i * GROUP))
                two = fma(splat(k[i]), w, kept * load(strip, i * GROUP + LANES))
                store(strip, i * GROUP, one)
                store(strip, i * GROUP + LANES, two)
                y, z = fma(splat(q[i]), one, y), fma(splat(q[i]), two, z)
                if op.beta:
                    left, right = fma(splat(following[i]), one, left), fma(splat(following[i]), two, right)
                else:
                    _prefetch_row(strip, i)
            store_some(floats_at(op.out + at), 0, y, value_dim - column)
            store_some(floats_at(op.out + at), LANES, z, value_dim - column - LANES)
            k = following
