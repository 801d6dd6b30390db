"""Runs a training kernel, giving each thread an equal range of the call's items."""

import numpy as np
import torch

from tutelage.backends.cpu.jit import dispatch, worker
from tutelage.backends.cpu.simd import inlined, kernel
from tutelage.backends.cpu.train import attention, gemm, rowwise
from tutelage.backends.cpu.train.call import MATRICES, Kind
from tutelage.backends.cpu.train.matrix import Matrix, quantize_rows


@inlined
def _matrix(call: np.ndarray, index: int) -> Matrix:
    return Matrix(call[2 + 3 * index], call[3 + 3 * index], call[4 + 3 * index])


@worker(np.dtype(np.int64))
@kernel
def _work(call: np.ndarray, number: float, thread: int, threads: int) -> None:
    kind, items = call[0], range(call[1] * thread // threads, call[1] * (thread + 1) // threads)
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


def launch(call: np.ndarray, number: float) -> None:
    dispatch(call, float(number), torch.get_num_threads())
