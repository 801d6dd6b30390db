"""Adds each row's own LoRA update to a matmul's result. Rows are independent, so results are batch-invariant."""

from tutelage.backends.cpu.decode.attention import TILE
from tutelage.backends.cpu.decode.instruction import Instruction, Step
from tutelage.backends.cpu.simd import floats_at, fma, ints_at, kernel, load, load_floats, splat, store
from tutelage.packing import LANES, PAGE


@kernel
def multi_lora(op: Instruction, step: Step, row: int, thread: int) -> None:
    """`ops.multi_lora`, in place on y. A rank above LANES is a sum of updates of that rank."""
    adapter, rank, size = ints_at(op.table)[row], op.window, op.itemsize
    if adapter < 0:
        return
    x, y = floats_at(op.x + 4 * row * op.stride), floats_at(op.y + 4 * row * op.y_stride)
    low = floats_at(step.scratch + 4 * thread * TILE * step.table_width * PAGE)  # x A, for these ranks
    for first in range(0, rank, LANES):
        a = op.weight + size * (adapter * op.stride * rank + first)
        p = q = r = s = splat(0)  # four sums, to hide the latency of each
        for i in range(0, op.stride, 4):
            p = fma(splat(x[i]), load_floats(a, i * rank, size), p)
            q = fma(splat(x[i + 1]), load_floats(a, (i + 1) * rank, size), q)
            r = fma(splat(x[i + 2]), load_floats(a, (i + 2) * rank, size), r)
            s = fma(splat(x[i + 3]), load_floats(a, (i + 3) * rank, size), s)
        store(low, 0, (p + q) + (r + s))
        for j in range(0, LANES, 4):
            b = op.scales + size * (adapter * rank + first + j) * op.y_stride
            p, q, r, s = splat(low[j]), splat(low[j + 1]), splat(low[j + 2]), splat(low[j + 3])
            for i in range(0, op.y_stride, LANES):
                sums = fma(p, load_floats(b, i, size), load(y, i))
                sums = fma(q, load_floats(b, i + op.y_stride, size), sums)
                sums = fma(r, load_floats(b, i + 2 * op.y_stride, size), sums)
                store(y, i, fma(s, load_floats(b, i + 3 * op.y_stride, size), sums))
