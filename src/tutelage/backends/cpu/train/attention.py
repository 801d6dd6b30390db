"""Attention over a tree of shared prefixes, forward and backward, in fp32. Each item is a head.

Token i sees token j if j <= i < until[j], within the window. Queries go 32 at a time, as the columns of a panel whose
rows are the keys that any of them sees. The backward pass recomputes the weights, as FlashAttention's does.
"""

from typing import NamedTuple

import numpy as np

from tutelage.backends.cpu.simd import (
    exp,
    floats_at,
    fma,
    inlined,
    ints_at,
    kernel,
    load,
    maximum,
    minimum,
    splat,
    store,
)
from tutelage.backends.cpu.train.call import PANEL, Word
from tutelage.backends.cpu.train.matrix import PANEL_ROW, Matrix, aligned, pack_columns, part, read, write
from tutelage.backends.cpu.train.tile import tiles
from tutelage.packing import LANES

_MASKED = -1e30


class _Block(NamedTuple):
    """Some queries, and the runs of keys that they see: [runs, 3] of first token, length and row among the weights."""

    start: int
    size: int
    runs: np.ndarray


@kernel
def _block(tree: Matrix, start: int, tokens: int, window: int) -> _Block:
    until, positions = ints_at(tree.address), ints_at(tree.address + tree.stride)
    stop, earliest = min(tokens, start + PANEL), positions[start]
    for query in range(start, stop):
        earliest = min(earliest, positions[query])
    runs, found, rows = np.empty((stop, 3), np.int64), 0, 0
    for key in range(stop):
        if until[key] > start and positions[key] + window > earliest:
            if not found or runs[found - 1, 0] + runs[found - 1, 1] < key:
                runs[found, 0], runs[found, 1], runs[found, 2] = key, 0, rows
                found += 1
            runs[found - 1, 1] += 1
            rows += 1
    return _Block(start, stop - start, runs[:found])


@kernel
def _against_keys(out: Matrix, keys: Matrix, x: Matrix, block: _Block, width: int, scale: float, spare: int) -> None:
    """out[key, query] = scale * keys[key] . x[query]."""
    pack_columns(spare, part(x, block.start, 0), width, block.size, Word.FP32.value)
    for run in range(len(block.runs)):
        first, length, row = block.runs[run, 0], block.runs[run, 1], block.runs[run, 2]
        tiles(part(out, row, 0), part(keys, first, 0), Matrix(spare, PANEL_ROW, 4), length, block.size, width, scale, 0)


@kernel
def _over_keys(out: Matrix, weights: Matrix, keys: Matrix, block: _Block, width: int, spare: int) -> None:
    """out[query] = the sum of weights[key, query] * keys[key]."""
    sums = Matrix(spare, 4 * width, 4)
    for run in range(len(block.runs)):
        first, length, row = block.runs[run, 0], block.runs[run, 1], block.runs[run, 2]
        transposed = Matrix(weights.address + row * PANEL_ROW, 4, PANEL_ROW)
        tiles(sums, transposed, part(keys, first, 0), block.size, width, length, 1.0, run)
    _copy(part(out, block.start, 0), sums, block.size, width)


@kernel
def _over_queries(out: Matrix, weights: Matrix, x: Matrix, block: _Block, width: int, spare: int) -> None:
    """out[key] += the sum of weights[key, query] * x[query]."""
    wide = Matrix(spare, 4 * width, 4)
    _copy(wide, part(x, block.start, 0), block.size, width)
    for run in range(len(block.runs)):
        first, length, row = block.runs[run, 0], block.runs[run, 1], block.runs[run, 2]
        tiles(part(out, first, 0), part(weights, row, 0), wide, length, width, block.size, 1.0, 1)


@kernel
def _copy(out: Matrix, x: Matrix, rows: int, columns: int) -> None:
    for row in range(rows):
        for column in range(0, columns, LANES):
            write(out, row, column, read(x, row, column))


@inlined
def _rows(block: _Block) -> int:
    return block.runs[-1, 1] + block.runs[-1, 2]


@kernel
def _softmax(scores: Matrix, block: _Block, tree: Matrix, window: int, spare: int) -> None:
    until, positions = ints_at(tree.address), ints_at(tree.address + tree.stride)
    x, lanes = floats_at(scores.address), floats_at(spare)
    for column in range(0, block.size, LANES):
        for lane in range(LANES):
            query = block.start + min(column + lane, block.size - 1)
            lanes[lane], lanes[LANES + lane] = query, positions[query]
        queries, places, peak = load(lanes, 0), load(lanes, LANES), splat(_MASKED)
        for run in range(len(block.runs)):
            first, length, row = block.runs[run, 0], block.runs[run, 1], block.runs[run, 2]
            for key in range(first, first + length):
                index = (row + key - first) * PANEL + column
                margin = minimum(queries - splat(key), splat(until[key] - 1) - queries)  # negative if masked
                margin = minimum(margin, splat(positions[key] + window - 1) - places)
                score = fma(maximum(minimum(margin, splat(0)), splat(-1)), splat(-_MASKED), load(x, index))
                store(x, index, score)
                peak = maximum(peak, score)
        total = splat(0)
        for index in range(column, _rows(block) * PANEL, PANEL):
            weight = exp(load(x, index) - peak)
            store(x, index, weight)
            total = total + weight
        inverse = splat(1) / total
        for index in range(column, _rows(block) * PANEL, PANEL):
            store(x, index, load(x, index) * inverse)


@kernel
def _softmax_backward(grad_scores: Matrix, weights: Matrix, block: _Block, scale: float) -> None:
    """Turn the gradients of the attention weights into those of q . k, in place."""
    g, p = floats_at(grad_scores.address), floats_at(weights.address)
    for column in range(0, block.size, LANES):
        mean = splat(0)
        for index in range(column, _rows(block) * PANEL, PANEL):
            mean = fma(load(g, index), load(p, index), mean)
        for index in range(column, _rows(block) * PANEL, PANEL):
            store(g, index, (load(g, index) - mean) * load(p, index) * splat(scale))


@kernel
def attend(m: tuple[Matrix, ...], sizes: np.ndarray, scale: float, items: range) -> None:
    """Forward, `m` is tree, q, k, v, y. Backward, the gradients of y, q, k and v take the place of y.

    k and v are [KV * T, d], and their gradients [H * T, d] of zeros, all in fp32. The others are [T, H * d].
    """
    tokens, group, width, value_width, window, backwards = sizes[:6]
    scratch = np.empty((2 * tokens + max(width, value_width) + 1) * PANEL, np.float32)
    weights = Matrix(aligned(np.int64(scratch.ctypes.data)), PANEL_ROW, 4)
    grad_scores, spare = part(weights, tokens, 0), weights.address + 2 * tokens * PANEL_ROW
    for head in items:
        tree, q, y = m[0], part(m[1], 0, head * width), part(m[4], 0, head * value_width)
        k, v = part(m[2], head // group * tokens, 0), part(m[3], head // group * tokens, 0)
        for start in range(0, tokens, PANEL):
            block = _block(tree, start, tokens, window)
            _against_keys(weights, k, q, block, width, scale, spare)
            _softmax(weights, block, tree, window, spare)
            if not backwards:
                _over_keys(y, weights, v, block, value_width, spare)
                continue
            _over_queries(part(m[7], head * tokens, 0), weights, y, block, value_width, spare)
            _against_keys(grad_scores, v, y, block, value_width, 1.0, spare)
            _softmax_backward(grad_scores, weights, block, scale)
            _over_queries(part(m[6], head * tokens, 0), grad_scores, q, block, width, spare)
            _over_keys(part(m[5], 0, head * width), grad_scores, k, block, width, spare)
    scratch[0] = 0  # Numba frees an array after its last mention
