"""A bump allocator for weights. Every decode step reads them in order, so they lie back to back in huge pages."""

import ctypes
import math
import mmap
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from tutelage.hardware import anonymous_memory

CHUNK, HUGE_PAGE, CACHE_LINE = 2**25, 2**21, 64
POPULATE_WRITE = 23  # Linux's MADV_POPULATE_WRITE


class _Arena(threading.local):
    """A chunk is unmapped when the last tensor in it is freed."""

    chunk: mmap.mmap | None = None
    used = 0


_arena = _Arena()


def _new_chunk(size: int) -> mmap.mmap:
    _arena.chunk, _arena.used = anonymous_memory(size), 0
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):  # a kernel may be built without huge pages
            _arena.chunk.madvise(mmap.MADV_HUGEPAGE)
    return _arena.chunk


@contextmanager
def reserve(size: int) -> Iterator[None]:
    """Reserve about `size` bytes for a model. Page faults cost more than the writes, so a thread takes them ahead."""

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


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor, placed right after the previous one."""
    count, chunk = math.prod(shape), _arena.chunk
    size = count * dtype.itemsize
    if chunk is None or _arena.used + size > len(chunk):
        chunk = _new_chunk(max(CHUNK, size))
    start, _arena.used = _arena.used, _arena.used + size + -size % CACHE_LINE
    return torch.frombuffer(chunk, dtype=dtype, count=count, offset=start).view(shape)
