"""Runs a training kernel on all threads.

Each thread has an equal range of the call's items, so the rows that it wrote in one call are in its cache for the next.
It claims that range a task at a time, and then what is left of the others'. So a thread that starts late, or has a slow
core, holds up little. No item depends on who computes it.
"""

import numpy as np
import torch

from tutelage.backends.cpu.jit import dispatch, worker
from tutelage.backends.cpu.simd import increment, inlined, ints_at, kernel
from tutelage.backends.cpu.train import attention, gemm, rowwise
from tutelage.backends.cpu.train.call import MATRICES, Kind
from tutelage.backends.cpu.train.matrix import Matrix, quantize_rows

TASKS = 4  # in each thread's range
SPACING = 16  # each thread's counter of claimed tasks has a cache line to itself


@inlined
def _matrix(call: np.ndarray, index: int) -> Matrix:
    return Matrix(call[2 + 3 * index], call[3 + 3 * index], call[4 + 3 * index])


@kernel
def _run(call: np.ndarray, number: float, items: range) -> None:
    kind = call[0]
    m = _matrix(call, 0), _matrix(call, 1), _matrix(call, 2), _matrix(call, 3)
    m, sizes = m + (_matrix(call, 4), _matrix(call, 5), _matrix(call, 6), _matrix(call, 7)), call[2 + 3 * MATRICES :]  # type: ignore[assignment]  # noqa: RUF005
    if kind == Kind.MATMUL:
        gemm.matmul(m[0], m[1], m[2], sizes, number, items)
    elif kind == Kind.PACK:
        gemm.pack(m[0], m[1], sizes, items)
    elif kind == Kind.QUANTIZE:
        quantize_rows(m[0], m[1], sizes[0], items)
    elif kind == Kind.ATTENTION:
        attention.attend(m, sizes, number, items)
    elif kind == Kind.RMS_NORM:
        rowwise.rms_norm(m, sizes[0], number, items)
    elif kind == Kind.RMS_NORM_BACKWARD:
        rowwise.rms_norm_backward(m, sizes[0], items)
    elif kind == Kind.ROPE:
        rowwise.rope(m, sizes, number, items)
    elif kind == Kind.GLU:
        rowwise.glu(m, sizes[0], sizes[1], items)
    else:
        rowwise.glu_backward(m, sizes[0], sizes[1], items)


@worker(np.dtype(np.int64))
@kernel
def _work(call: np.ndarray, shared: tuple[float, int], thread: int, threads: int) -> None:
    number, counters, tasks = shared[0], ints_at(shared[1]), TASKS if threads > 1 else 1
    for turn in range(threads):
        owner = (thread + turn) % threads
        claimed = increment(counters, owner * SPACING)
        while claimed < tasks:
            task = owner * tasks + claimed
            start, stop = call[1] * task // (threads * tasks), call[1] * (task + 1) // (threads * tasks)
            if start < stop:
                _run(call, number, range(start, stop))
            claimed = increment(counters, owner * SPACING)


def launch(call: np.ndarray, number: float) -> None:
    threads = torch.get_num_threads()
    counters = np.zeros(threads * SPACING, np.int32)
    dispatch(call, (float(number), counters.ctypes.data), threads)
