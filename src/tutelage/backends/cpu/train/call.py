"""The format of a call to a training kernel, which Python writes and `launch` reads.

A call is an int64 array: the `Kind`, the number of items to share among threads, `MATRICES` triples of address, row
stride and item size, and then the kernel's own sizes.
"""

from enum import IntEnum, auto

from tutelage.packing import LANES

MATRICES = 8
ROWS, PANEL = 8, 2 * LANES  # the tile of a matmul that is accumulated in registers


class Word(IntEnum):
    """What a matmul keeps in each 32 bits of its operands."""

    FP32 = auto()
    BF16 = auto()  # two numbers
    INT16 = auto()  # two numbers, for processors that multiply these twice as fast as fp32, and bf16 not at all


class Kind(IntEnum):
    PACK = auto()
    QUANTIZE = auto()
    MATMUL = auto()
    ATTENTION = auto()
    RMS_NORM = auto()
    RMS_NORM_BACKWARD = auto()
    ROPE = auto()
    GLU = auto()
    GLU_BACKWARD = auto()
