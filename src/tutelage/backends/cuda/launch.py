"""How kernels are launched. A decoding step is hundreds of short kernels, so the gaps between them count.

From Hopper on, programmatic dependent launch lets a kernel start while the one before it still runs. Every kernel
here therefore calls `await_inputs` before it writes anything, or reads what another kernel may have written.
"""

import os
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
OVERLAPS = tl.constexpr(not INTERPRETED and torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0))


@triton.jit
def release_next() -> None:
    """Let the next kernel start."""
    if OVERLAPS:
        gdc_launch_dependents()


@triton.jit
def await_inputs() -> None:
    """Wait until the kernel before this one has ended."""
    if OVERLAPS:
        gdc_wait()


@triton.jit
def begin() -> None:
    release_next()
    await_inputs()


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **settings: Any) -> None:
    kernel[grid](*arguments, **settings, launch_pdl=bool(OVERLAPS))


@cache
def processors() -> int:
    """How many streaming multiprocessors the card has. A kernel needs a few programs for each."""
    return 2 if INTERPRETED else torch.cuda.get_device_properties().multi_processor_count
