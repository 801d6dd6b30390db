"""The two stateful operations of recurrent layers in a decoding step. A program walks through one sequence's tokens."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tutelage.backends.cuda.launch import begin, launch
from tutelage.backends.torch.recurrence import StateCache

CHANNELS, VALUES = 128, 16  # that a program takes


@triton.jit
def _inputs(
    x: tl.tensor,
    state: tl.tensor,
    token: tl.tensor,
    count: tl.tensor,
    stride: int,
    real: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A sequence's inputs at these tokens of the step. Negative ones count back from `state`, the cache's end."""
    fresh = tl.load(x + token * stride, real & (token >= 0) & (token < count), 0)
    return fresh.to(tl.float32) + tl.load(state + token * WIDTH, real & (token < 0), 0)


@triton.jit
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    places: tl.tensor,
    stride: int,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    begin()
    span, channel = tl.program_id(0), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    first, count, real, row = tl.load(firsts + span), tl.load(counts + span), channel < WIDTH, tl.arange(0, 16)[:, None]
    if count == 0:
        return
    x, state = x + first * stride + channel, states + (tl.load(places + span) + 1) * (TAPS - 1) * WIDTH + channel
    for start in range(0, count, 16):
        sums = tl.zeros((16, CHANNELS), tl.float32)
        for tap in tl.static_range(TAPS):
            inputs = _inputs(x, state, start + row + tap + 1 - TAPS, count, stride, real, WIDTH)
            sums += inputs * tl.load(weight + channel * TAPS + tap, real, 0).to(tl.float32)
        tl.store(out + (first + start + row) * WIDTH + channel, sums, real & (start + row < count))
    real, back = real & (row < TAPS - 1), row + 1 - TAPS
    last = _inputs(x, state, count + back, count, stride, real, WIDTH)
    tl.debug_barrier()  # every thread has read the old state
    tl.store(state + back * WIDTH, last, real)


@triton.jit
def _scan(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    beta: tl.tensor,
    log_decay: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    places: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Some columns of one head's state. `backends.torch.recurrence` gives the rule."""
    begin()
    span, head = tl.program_id(0), tl.program_id(1)
    row, column = tl.arange(0, PADDED)[:, None], tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    first, count, place = tl.load(firsts + span), tl.load(counts + span), tl.load(places + span).to(tl.int64)
    if count == 0:
        return
    states += ((place * HEADS + head) * KEY_DIM + row) * VALUE_DIM + column
    real = (row < KEY_DIM) & (column < VALUE_DIM)
    state = tl.load(states, real, 0)
    for token in range(first, first + count):
        own, key_at = token * HEADS + head, (token * KEY_HEADS + head * KEY_HEADS // HEADS) * KEY_DIM + row
        query = tl.load(q + key_at, row < KEY_DIM, 0).to(tl.float32)
        key = tl.load(k + key_at, row < KEY_DIM, 0).to(tl.float32)
        value = tl.load(v + own * VALUE_DIM + column, column < VALUE_DIM, 0).to(tl.float32)
        state *= tl.exp(tl.load(log_decay + own))
        if beta is not None:
            value = tl.sigmoid(tl.load(beta + own).to(tl.float32)) * (value - tl.sum(state * key, 0, keep_dims=True))
        state += key * value
        tl.store(out + own * VALUE_DIM + column, tl.sum(state * query, 0, keep_dims=True), column < VALUE_DIM)
    tl.store(states, state, real)


@dataclass(frozen=True)
class StepRecurrence:
    """A `Recurrence` over a step's spans. Those that only pad the lists have no rows."""

    caches: Mapping[int, StateCache]
    firsts: Tensor  # each span's first row
    counts: Tensor
    places: Tensor  # of its state in the caches

    def causal_conv1d(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out, (width, _, taps) = x.new_empty(x.shape), weight.shape
        tensors = x, weight.contiguous(), self.caches[layer].conv_states, out, self.firsts, self.counts, self.places
        launch(
            _convolve, (len(self.firsts), triton.cdiv(width, CHANNELS)), *tensors, x.stride(0), width, taps, CHANNELS
        )
        return out if bias is None else out + bias.to(out.dtype)

    def scan(self, layer: int, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None) -> Tensor:
        (_, key_heads, key_dim), (_, heads, value_dim) = k.shape, v.shape
        out = v.new_empty(v.shape, dtype=torch.float32)
        given = (None if x is None else x.contiguous() for x in (q, k, v, beta, log_decay))
        tensors = *given, self.caches[layer].states, out, self.firsts, self.counts, self.places
        sizes = heads, key_heads, key_dim, value_dim, triton.next_power_of_2(key_dim), VALUES
        launch(_scan, (len(self.firsts), heads, triton.cdiv(value_dim, VALUES)), *tensors, *sizes, num_warps=1)
        return out
