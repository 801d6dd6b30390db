"""Memory for weights, which every step reads from end to end: one matrix follows another, in huge pages."""

import ctypes
import math
import mmap
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

CHUNK, HUGE_PAGE, CACHE_LINE = 2**25, 2**21, 64
POPULATE_WRITE = 23  # Linux's advice


class _Arena(threading.local):
    """A chunk goes back to the system with the last tensor that lies in it."""

    chunk: mmap.mmap | None = None
    used = 0


_arena = _Arena()


def _new_chunk(size: int) -> mmap.mmap:
    _arena.chunk, _arena.used = mmap.mmap(-1, size, access=mmap.ACCESS_COPY), 0
    with suppress(AttributeError, OSError):  # only Linux has them, and not always
        _arena.chunk.madvise(mmap.MADV_HUGEPAGE)
    return _arena.chunk


@contextmanager
def expecting(size: int) -> Iterator[None]:
    """For one model of about so many bytes. Getting pages takes longer than filling them, so a second thread helps."""

    def populate(chunk: mmap.mmap) -> None:
        start, advise = ctypes.addressof(ctypes.c_char.from_buffer(chunk)), ctypes.CDLL(None).madvise
        for at in reversed(range(0, size - HUGE_PAGE, HUGE_PAGE)):
            advise(ctypes.c_void_p(start + at), ctypes.c_size_t(HUGE_PAGE), POPULATE_WRITE)

    if sys.platform == "linux" and size > CHUNK:
        threading.Thread(target=populate, args=[_new_chunk(size + CHUNK)], daemon=True).start()
    try:
        yield
    finally:
        _arena.chunk = None  # so that nothing else keeps it


def for_streaming(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor, just after the last one."""
    count, chunk = math.prod(shape), _arena.chunk
    size = count * dtype.itemsize
    if chunk is None or _arena.used + size > len(chunk):
        chunk = _new_chunk(max(CHUNK, size))
    start, _arena.used = _arena.used, _arena.used + size + -size % CACHE_LINE
    return torch.frombuffer(chunk, dtype=dtype, count=count, offset=start).view(shape)
