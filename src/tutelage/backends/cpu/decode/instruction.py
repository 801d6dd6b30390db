"""What the recorder writes and the kernels read. Tensors are given by address, and 0 means absent."""

from enum import IntEnum, auto
from typing import Any

import numpy as np

CHANNELS = 256  # that one work item of a convolution covers


class Kind(IntEnum):
    EMBEDDING = auto()
    EMBEDDING_INT8 = auto()
    SINCOS = auto()
    NORM = auto()
    ROPE = auto()
    ADD = auto()
    RELU = auto()
    GELU = auto()
    GELU_TANH = auto()
    SILU = auto()
    QUANTIZE = auto()
    LINEAR_INT8 = auto()
    LINEAR_INT4 = auto()
    LINEAR_EXACT = auto()
    WRITE_CACHE = auto()
    ATTEND = auto()
    SELECT = auto()
    CONCAT = auto()
    PER_HEAD_LINEAR = auto()
    ROUTE = auto()
    GROUPED_LINEAR_INT8 = auto()
    GROUPED_LINEAR_INT4 = auto()
    GROUPED_LINEAR_EXACT = auto()
    UNPERMUTE = auto()
    SIGMOID = auto()
    SOFTCAP = auto()
    SCALE = auto()
    SPLIT = auto()
    SOFTPLUS = auto()
    MULTIPLY = auto()
    CAUSAL_CONV1D = auto()
    SCAN = auto()
    MULTI_LORA = auto()


INSTRUCTION = np.dtype(
    [
        ("kind", "i8"),
        ("waits", "i8"),  # whether all earlier instructions must have finished
        ("x", "i8"),
        ("y", "i8"),
        ("out", "i8"),
        ("stride", "i8"),  # floats in a row of x: its width, padded with zeros to whole groups
        ("out_stride", "i8"),
        ("heads", "i8"),  # a row of x is `heads` runs of `width` floats
        ("width", "i8"),
        ("y_stride", "i8"),
        ("y_width", "i8"),  # the size of a head of y or, if y has no heads, of the result
        ("weight", "i8"),
        ("scales", "i8"),  # or the B of LoRA, whose A is `weight`
        ("bias", "i8"),
        ("blocks", "i8"),  # the number of blocks of LANES outputs
        ("itemsize", "i8"),  # the bytes of a number in exact weights, an adapter or the cache: 2 or 4
        ("keys", "i8"),  # [pages, kv_heads, width, PAGE]
        ("values", "i8"),  # [pages, kv_heads, PAGE, width in whole groups]; absent if they are the keys
        ("table", "i8"),  # int32 [slots, table_width]: each sequence's pages; [slots]: its state; or [rows]: adapters
        ("kv_heads", "i8"),
        ("window", "i8"),  # also a `QueryScaling`'s period, a convolution's size, a slice's start and LoRA's rank
        ("state", "i8"),  # float32 [states, ...]
        ("v", "i8"),  # a scan's v, beta and log_decay; x is its q, and y its k
        ("beta", "i8"),
        ("log_decay", "i8"),
        ("softmax", "i8"),  # from here to `normalised`: the fields of a `MoEConfig`
        ("active", "i8"),
        ("groups", "i8"),
        ("active_groups", "i8"),
        ("normalised", "i8"),
        ("number", "f8"),  # an epsilon, a scale, an amplitude or an offset
        ("rate", "f8"),
    ]
)

STEP = np.dtype(
    [
        ("rows", "i8"),
        ("positions", "i8"),  # int32 [rows]
        ("slots", "i8"),  # int32 [rows]: the row of the page table that each token's sequence has
        ("table_width", "i8"),
        ("scratch", "i8"),  # float32 [threads, 4, table_width * PAGE]
        ("counters", "i8"),  # int32: the tasks finished in all, then the tasks claimed of each instruction
    ]
)

Instruction = Any  # one record of INSTRUCTION
Step = Any  # one of STEP
