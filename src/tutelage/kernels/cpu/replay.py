"""Runs a recorded program on all threads, in one compiled call.

Threads claim an instruction's tasks from a counter, and only once its inputs are ready. A thread that the system has
put aside therefore holds nothing up between tasks, and the result is the same for any number of threads.
"""

import numba
import numpy as np

from tutelage.kernels.cpu import attention, experts, linear, recurrent, rowwise
from tutelage.kernels.cpu.entry import entry
from tutelage.kernels.cpu.instruction import CHANNELS, Instruction, Kind, Step
from tutelage.kernels.cpu.simd import increment, ints_at, kernel, observe, pause
from tutelage.kernels.cpu.threads import on_threads

SPACING = 16  # each counter has a cache line to itself


@kernel
def _run(op: Instruction, step: Step, item: int, thread: int) -> None:
    if op.kind == Kind.LINEAR_INT8:
        linear.linear_int8(op, item, step.rows)
    elif op.kind == Kind.LINEAR_INT4:
        linear.linear_int4(op, item, step.rows)
    elif op.kind == Kind.QUANTIZE:
        linear.quantize(op, item)
    elif op.kind == Kind.REMEMBER:
        attention.remember(op, step, item)
    elif op.kind == Kind.ATTEND:
        attention.attend(op, step, item, thread)
    elif op.kind == Kind.NORM:
        rowwise.norm(op, item)
    elif op.kind == Kind.ROTATE:
        rowwise.rotate(op, item)
    elif op.kind == Kind.ADD:
        rowwise.add(op, item)
    elif op.kind == Kind.LOOKUP:
        rowwise.lookup(op, item)
    elif op.kind == Kind.LOOKUP_INT8:
        rowwise.lookup_int8(op, item)
    elif op.kind == Kind.WAVES:
        rowwise.waves(op, item)
    elif op.kind == Kind.PICK:
        rowwise.pick(op, item)
    elif op.kind == Kind.SLICE:
        rowwise.cut(op, item)
    elif op.kind == Kind.SCALE:
        rowwise.scale(op, item)
    elif op.kind == Kind.FADING:
        rowwise.fading(op, item)
    elif op.kind == Kind.CONVOLVE:
        recurrent.convolve(op, step, item)
    elif op.kind == Kind.RECUR:
        recurrent.recur(op, step, item)
    elif op.kind == Kind.JOIN:
        rowwise.join(op, item)
    elif op.kind == Kind.PER_HEAD:
        rowwise.per_head(op, item)
    elif op.kind == Kind.ROUTE:
        experts.route(op, item)
    elif op.kind == Kind.ROUTED_INT8:
        experts.routed_int8(op, item, step.rows)
    elif op.kind == Kind.ROUTED_INT4:
        experts.routed_int4(op, item, step.rows)
    elif op.kind == Kind.COMBINE:
        experts.combine(op, item)
    else:
        rowwise.activate(op, item)


@kernel
def _share(op: Instruction, rows: int, threads: int) -> tuple[int, int]:
    """How many items an instruction has, and how many tasks to cut them into."""
    if op.blocks:  # long tasks stream their weights best
        return op.blocks, min(op.blocks, threads * (1 if op.blocks * rows < 1024 else 8))
    if op.kind == Kind.CONVOLVE:
        items = -(-op.stride // CHANNELS)
        return items, min(items, threads)
    if op.kind == Kind.ATTEND or op.kind == Kind.PER_HEAD or op.kind == Kind.RECUR:
        items = rows * (op.kv_heads or op.heads)
        return items, min(items, threads * 16)
    return rows, min((rows + 3) // 4, threads)


@kernel
def _work(program: np.ndarray, step: Step, address: int, thread: int, threads: int) -> None:
    counters = ints_at(address)  # tasks finished, then tasks claimed of each instruction
    issued = 0
    for index in range(len(program)):
        op = program[index]
        while op.waits and observe(counters, 0) < issued:
            pause()
        items, tasks = _share(op, step.rows, threads)
        issued += tasks
        task = increment(counters, (index + 1) * SPACING)
        while task < tasks:
            for item in range(items * task // tasks, items * (task + 1) // tasks):
                _run(op, step, item, thread)
            increment(counters, 0)
            task = increment(counters, (index + 1) * SPACING)


@entry(parallel=True, nogil=True)
def _run_threads(program: np.ndarray, step: np.ndarray, counters: int, threads: int) -> None:
    for thread in numba.prange(threads):
        _work(program, step[0], counters, np.int64(thread), threads)


def replay(program: np.ndarray, step: np.ndarray, threads: int) -> None:
    counters = np.zeros((len(program) + 1) * SPACING, np.int32)
    on_threads(_run_threads, threads, program, step, counters.ctypes.data)
