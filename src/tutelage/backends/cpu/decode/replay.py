"""Runs a recorded program on all threads, in one compiled call.

Threads claim an instruction's tasks from a counter, and only once its inputs are ready. So a thread that is descheduled
between tasks blocks no other, and the result is the same for any number of threads.
"""

import numpy as np

from tutelage.backends.cpu.decode import attention, exact, linear, lora, moe, recurrence, rowwise
from tutelage.backends.cpu.decode.instruction import CHANNELS, INSTRUCTION, Instruction, Kind, Step
from tutelage.backends.cpu.jit import dispatch, worker
from tutelage.backends.cpu.simd import increment, ints_at, kernel, nap, observe, pause

SPACING = 16  # each counter has a cache line to itself
# After about 0.1 ms, the thread that is waited for has probably lost its core, and may need this one.
MAX_SPINS, NAP_MICROSECONDS = 4096, 50


@kernel
def _run(op: Instruction, step: Step, item: int, thread: int) -> None:
    if op.kind == Kind.LINEAR_INT8:
        linear.linear_int8(op, item, step.rows)
    elif op.kind == Kind.LINEAR_INT4:
        linear.linear_int4(op, item, step.rows)
    elif op.kind == Kind.LINEAR_EXACT:
        exact.linear(op, item, step.rows)
    elif op.kind == Kind.QUANTIZE:
        linear.quantize(op, item)
    elif op.kind == Kind.WRITE_CACHE:
        attention.write_cache(op, step, item)
    elif op.kind == Kind.ATTEND:
        attention.attend(op, step, item, thread)
    elif op.kind == Kind.NORM:
        rowwise.norm(op, item)
    elif op.kind == Kind.ROPE:
        rowwise.rope(op, item)
    elif op.kind == Kind.ADD:
        rowwise.add(op, item)
    elif op.kind == Kind.EMBEDDING:
        rowwise.embedding(op, item)
    elif op.kind == Kind.EMBEDDING_INT8:
        rowwise.embedding_int8(op, item)
    elif op.kind == Kind.SINCOS:
        rowwise.sincos(op, item)
    elif op.kind == Kind.SELECT:
        rowwise.select(op, item)
    elif op.kind == Kind.SPLIT:
        rowwise.split(op, item)
    elif op.kind == Kind.SCALE:
        rowwise.scale(op, item)
    elif op.kind == Kind.SOFTPLUS:
        rowwise.softplus(op, item)
    elif op.kind == Kind.MULTIPLY:
        rowwise.multiply(op, item)
    elif op.kind == Kind.CAUSAL_CONV1D:
        recurrence.causal_conv1d(op, step, item)
    elif op.kind == Kind.SCAN:
        recurrence.scan(op, step, item)
    elif op.kind == Kind.CONCAT:
        rowwise.concat(op, item)
    elif op.kind == Kind.PER_HEAD_LINEAR:
        rowwise.per_head_linear(op, item)
    elif op.kind == Kind.ROUTE:
        moe.route(op, item)
    elif op.kind == Kind.GROUPED_LINEAR_INT8:
        moe.grouped_linear_int8(op, item, step.rows)
    elif op.kind == Kind.GROUPED_LINEAR_INT4:
        moe.grouped_linear_int4(op, item, step.rows)
    elif op.kind == Kind.GROUPED_LINEAR_EXACT:
        moe.grouped_linear_exact(op, item, step.rows)
    elif op.kind == Kind.UNPERMUTE:
        moe.unpermute(op, item)
    elif op.kind == Kind.MULTI_LORA:
        lora.multi_lora(op, step, item, thread)
    else:
        rowwise.activate(op, item)


@kernel
def _share(op: Instruction, rows: int, threads: int) -> tuple[int, int]:
    """How many items an instruction has, and how many tasks to split them into."""
    if op.blocks:  # long tasks stream their weights best
        return op.blocks, min(op.blocks, threads * (1 if op.blocks * rows < 1024 else 8))
    if op.kind == Kind.CAUSAL_CONV1D:
        items = -(-op.stride // CHANNELS)
        return items, min(items, threads)
    if op.kind == Kind.ATTEND or op.kind == Kind.PER_HEAD_LINEAR or op.kind == Kind.SCAN:
        items = rows * (op.kv_heads or op.heads)
        return items, min(items, threads * 16)
    return rows, min((rows + 3) // 4, threads)


@worker(INSTRUCTION)
@kernel
def _work(program: np.ndarray, steps: np.ndarray, thread: int, threads: int) -> None:
    step = steps[0]
    counters = ints_at(step.counters)
    issued = 0
    for index in range(len(program)):
        op = program[index]
        spins = 0
        while op.waits and observe(counters, 0) < issued:
            spins += 1
            if spins < MAX_SPINS:
                pause()
            else:
                nap(NAP_MICROSECONDS)
        items, tasks = _share(op, step.rows, threads)
        issued += tasks
        task = increment(counters, (index + 1) * SPACING)
        while task < tasks:
            for item in range(items * task // tasks, items * (task + 1) // tasks):
                _run(op, step, item, thread)
            increment(counters, 0)
            task = increment(counters, (index + 1) * SPACING)


def replay(program: np.ndarray, step: np.ndarray, threads: int) -> None:
    counters = np.zeros((len(program) + 1) * SPACING, np.int32)
    step["counters"] = counters.ctypes.data
    dispatch(program, step, threads)
