"""The one compiled entry, which gives each thread an even run of a call's items."""

import numba
import numpy as np
import torch

from tutelage.kernels.cpu.entry import entry
from tutelage.kernels.cpu.simd import inlined, kernel
from tutelage.kernels.cpu.threads import on_threads
from tutelage.kernels.fused import attention, product, rowwise
from tutelage.kernels.fused.call import MATRICES, Kind
from tutelage.kernels.fused.matrix import Matrix


@inlined
def _matrix(call: np.ndarray, index: int) -> Matrix:
    return Matrix(call[2 + 3 * index], call[3 + 3 * index], call[4 + 3 * index])


@kernel
def _work(call: np.ndarray, number: float, thread: int, threads: int) -> None:
    kind, items = call[0], range(call[1] * thread // threads, call[1] * (thread + 1) // threads)
    m = _matrix(call, 0), _matrix(call, 1), _matrix(call, 2), _matrix(call, 3)
    m, sizes = m + (_matrix(call, 4), _matrix(call, 5), _matrix(call, 6), _matrix(call, 7)), call[2 + 3 * MATRICES :]  # type: ignore[assignment]  # noqa: RUF005
    if kind == Kind.MULTIPLY:
        product.multiply(m[0], m[1], m[2], sizes, number, items)
    elif kind == Kind.PACK:
        product.pack(m[0], m[1], sizes, items)
    elif kind == Kind.ATTEND:
        attention.attend(m, sizes, number, items)
    elif kind == Kind.NORM:
        rowwise.norm(m, sizes[0], number, items)
    elif kind == Kind.NORM_BACK:
        rowwise.norm_back(m, sizes[0], items)
    elif kind == Kind.ROTATE:
        rowwise.rotate(m, sizes, number, items)
    elif kind == Kind.GATE:
        rowwise.gate(m, sizes[0], sizes[1], items)
    else:
        rowwise.gate_back(m, sizes[0], sizes[1], items)


@entry(parallel=True, nogil=True)
def _run_threads(call: np.ndarray, number: float, threads: int) -> None:
    for thread in numba.prange(threads):
        _work(call, number, np.int64(thread), threads)


def launch(call: np.ndarray, number: float) -> None:
    on_threads(_run_threads, torch.get_num_threads(), call, float(number))
