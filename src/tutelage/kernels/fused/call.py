"""What a call of a kernel is made of, and which tensors the kernels take. Numba is imported by the first call."""

import sys
from collections.abc import Sequence
from enum import IntEnum, auto

import numpy as np
import torch
from torch import Tensor, nn

from tutelage.kernels.packing import LANES

MATRICES = 8
ROWS, PANEL = 8, 2 * LANES  # the rows and columns of a product that are summed at once
# There, Numba runs on torch's own OpenMP threads. Two pools that take turns this often cost all that is gained.
ONE_POOL = sys.platform == "linux"


class Kind(IntEnum):
    PACK = auto()
    MULTIPLY = auto()
    ATTEND = auto()
    NORM = auto()
    NORM_BACK = auto()
    ROTATE = auto()
    GATE = auto()
    GATE_BACK = auto()


def fits(*tensors: Tensor) -> bool:
    """Plain tensors of fp32 or bf16 on the CPU, whose rows are whole vectors."""
    for x in tensors:
        plain = type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype in (torch.float32, torch.bfloat16)
        if not plain or x.shape[-1] % LANES or not x.numel():
            return False
    return ONE_POOL and not torch.compiler.is_compiling()


def call(kind: Kind, items: int, matrices: Sequence[Tensor | None], sizes: Sequence[int], number: float = 0.0) -> None:
    """Run a kernel on all of torch's threads. A matrix's rows are its first axis, and each must be contiguous."""
    from tutelage.kernels.fused.launch import launch

    integers = [kind.value, items]
    for x in matrices:
        integers += (0, 0, 0) if x is None else (x.data_ptr(), x.stride(0) * x.itemsize, x.itemsize)
    integers += [0] * (3 * (MATRICES - len(matrices)))
    launch(np.array([*integers, *sizes], np.int64), number)
