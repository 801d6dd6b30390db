"""PagedAttention (Kwon et al., 2023) over a KV cache of float16 or float32.

A page keeps its keys transposed, so that one vector holds a dimension of all 16 tokens and a score needs no sum
across lanes. Four queries go through the cache together: the heads that share keys, and neighbouring tokens.
"""

import numpy as np

from tutelage.backends.cpu.decode.instruction import Instruction, Step
from tutelage.backends.cpu.simd import (
    Pointer,
    Vector,
    advance,
    bytes_at,
    exp,
    floats_at,
    fma,
    halves_at,
    inlined,
    ints_at,
    kernel,
    largest,
    load,
    load_floats,
    maximum,
    prefetch,
    splat,
    store,
    store_some,
    to_half,
    total,
)
from tutelage.packing import GROUP, LANES, PAGE

TILE = 4  # queries at a time, and the most tokens that one task takes


@inlined
def _pages(op: Instruction, step: Step, row: int) -> Pointer:
    return ints_at(op.table + 4 * ints_at(step.slots)[row] * step.table_width)


@inlined
def _keys(op: Instruction, page: int, head: int) -> int:
    return op.keys + op.itemsize * (page * op.kv_heads + head) * op.width * PAGE


@inlined
def _values(op: Instruction, page: int, head: int, token: int) -> int:
    return op.values + op.itemsize * ((page * op.kv_heads + head) * PAGE + token) * (op.width + -op.width % GROUP)


@inlined
def _write(address: int, index: int, itemsize: int, value: float) -> None:
    if itemsize == 2:
        halves_at(address)[index] = to_half(value)
    else:
        floats_at(address)[index] = value


@kernel
def write_cache(op: Instruction, step: Step, row: int) -> None:
    """Write a token's keys (x) and values (y) into its page."""
    page, token = divmod(ints_at(step.positions)[row], PAGE)
    page, width, size = _pages(op, step, row)[page], op.width, op.itemsize
    for head in range(op.kv_heads):
        first = 4 * (row * op.stride + head * width)
        key, value = floats_at(op.x + first), floats_at(op.y + first)
        keys, values = _keys(op, page, head), _values(op, page, head, token)
        for i in range(width):
            _write(keys, i * PAGE + token, size, key[i])
        for i in range(width if op.values else 0):
            _write(values, i, size, value[i])


@kernel
def attend(op: Instruction, step: Step, item: int, thread: int) -> None:
    """One KV head, for the tile of tokens that starts at a row. Items for the tile's other rows return at once."""
    row, head = divmod(item, op.kv_heads)
    positions, slots = ints_at(step.positions), ints_at(step.slots)
    if row % TILE and slots[row] == slots[row - 1]:
        return
    end = row + 1
    while end % TILE and end < step.rows and slots[end] == slots[row]:
        end += 1
    group, pages, length = op.heads // op.kv_heads, _pages(op, step, row), step.table_width * PAGE
    scores = floats_at(step.scratch + 4 * thread * TILE * length)
    last = end * group - 1
    for first in range(row * group, last + 1, TILE):
        # A query is numbered row * group + head in group. A tile that is not full repeats its last query.
        queries = first, min(first + 1, last), min(first + 2, last), min(first + 3, last)
        start, stop = max(0, positions[first // group] + 1 - op.window), positions[queries[3] // group] + 1
        offsets = (
            _offset(op, queries[0], group, head),
            _offset(op, queries[1], group, head),
            _offset(op, queries[2], group, head),
            _offset(op, queries[3], group, head),
        )
        _score(op, pages, head, offsets, start, stop, scores, length)
        for i in range(min(TILE, last + 1 - first)):
            _softmax(advance(scores, i * length), start, stop, positions[queries[i] // group], op.window)
        if op.values:
            _mix(op, pages, head, offsets, start, stop, scores, length, min(TILE, last + 1 - first))
        else:
            _mix_keys(op, pages, head, offsets, start, stop, scores, length, min(TILE, last + 1 - first))


@inlined
def _offset(op: Instruction, query: int, group: int, head: int) -> int:
    """Where a query starts in x, and its result in out."""
    return query // group * op.stride + (head * group + query % group) * op.width


@kernel
def _score(
    op: Instruction, pages: Pointer, head: int, offsets: tuple, start: int, stop: int, scores: Pointer, length: int
) -> None:
    q, scale, final, size = floats_at(op.x), splat(op.number), (stop - 1) // PAGE, op.itemsize
    for near in range(start // PAGE, final + 1, 2):  # two pages at a time keep eight sums in flight
        far = min(near + 1, final)
        near_keys, far_keys = _keys(op, pages[near], head), _keys(op, pages[far], head)
        next_near, next_far = _keys(op, pages[min(near + 2, final)], head), _keys(op, pages[min(near + 3, final)], head)
        a = b = c = d = e = f = g = h = splat(0)
        for i in range(op.width):
            # Pages are scattered, so the hardware cannot prefetch them.
            prefetch(bytes_at(next_far if i & 1 else next_near), i * PAGE * size)
            one, two = load_floats(near_keys, i * PAGE, size), load_floats(far_keys, i * PAGE, size)
            a, e = _accumulate(q[offsets[0] + i], one, two, a, e)
            b, f = _accumulate(q[offsets[1] + i], one, two, b, f)
            c, g = _accumulate(q[offsets[2] + i], one, two, c, g)
            d, h = _accumulate(q[offsets[3] + i], one, two, d, h)
        for i, (one, two) in enumerate(((a, e), (b, f), (c, g), (d, h))):
            store(scores, i * length + near * PAGE, one * scale)
            store(scores, i * length + far * PAGE, two * scale)


@inlined
def _accumulate(factor: float, one: Vector, two: Vector, first: Vector, second: Vector) -> tuple:
    return fma(splat(factor), one, first), fma(splat(factor), two, second)


@kernel
def _softmax(scores: Pointer, start: int, stop: int, position: int, window: int) -> None:
    """Turn one query's scores into weights, with exactly 0 for each token of the tile that it may not see."""
    start, stop = start - start % PAGE, stop + -stop % PAGE
    for token in range(start, position + 1 - window):
        scores[token] = -np.inf
    for token in range(position + 1, stop):
        scores[token] = -np.inf
    peaks, sums = splat(-np.inf), splat(0)
    for token in range(start, stop, PAGE):
        peaks = maximum(peaks, load(scores, token))
    peak = splat(largest(peaks))
    for token in range(start, stop, PAGE):
        weights = exp(load(scores, token) - peak)
        store(scores, token, weights)
        sums = sums + weights
    share = splat(np.float32(1) / total(sums))
    for token in range(start, stop, PAGE):
        store(scores, token, load(scores, token) * share)


@kernel
def _mix(
    op: Instruction,
    pages: Pointer,
    head: int,
    offsets: tuple,
    start: int,
    stop: int,
    weights: Pointer,
    length: int,
    count: int,
) -> None:
    out, width, size = floats_at(op.out), op.width, op.itemsize
    stride = size * (width + -width % GROUP)
    for first in range(0, width, GROUP):
        a = b = c = d = e = f = g = h = splat(0)
        for page in range(start // PAGE, (stop - 1) // PAGE + 1):
            values = _values(op, pages[page], head, 0) + first * size
            coming = _values(op, pages[min(page + 3, (stop - 1) // PAGE)], head, 0) + first * size
            for token in range(page * PAGE, min(stop, (page + 1) * PAGE)):
                prefetch(bytes_at(coming), 0)
                one, two = load_floats(values, 0, size), load_floats(values, LANES, size)
                a, e = _accumulate(weights[token], one, two, a, e)
                b, f = _accumulate(weights[length + token], one, two, b, f)
                c, g = _accumulate(weights[2 * length + token], one, two, c, g)
                d, h = _accumulate(weights[3 * length + token], one, two, d, h)
                values, coming = values + stride, coming + stride
        for i, (one, two) in enumerate(((a, e), (b, f), (c, g), (d, h))):
            if i < count:
                store_some(out, offsets[i] + first, one, width - first)
                store_some(out, offsets[i] + first + LANES, two, width - first - LANES)


@kernel
def _mix_keys(
    op: Instruction,
    pages: Pointer,
    head: int,
    offsets: tuple,
    start: int,
    stop: int,
    weights: Pointer,
    length: int,
    count: int,
) -> None:
    """`_mix` for MLA, whose keys are also its values. A page's unused slots are finite, and their weights are 0."""
    for i in range(op.width):
        a = b = c = d = splat(0)
        for page in range(start // PAGE, (stop - 1) // PAGE + 1):
            keys, own = load_floats(_keys(op, pages[page], head), i * PAGE, op.itemsize), advance(weights, page * PAGE)
            a, b = fma(load(own, 0), keys, a), fma(load(own, length), keys, b)
            c, d = fma(load(own, 2 * length), keys, c), fma(load(own, 3 * length), keys, d)
        for query, sums in enumerate((a, b, c, d)):
            if query < count:
                floats_at(op.out)[offsets[query] + i] = total(sums)
