"""The host machine: its memory, its allocator, and a safe folder for compiled code."""

import ctypes
import gc
import mmap
import os
import platform
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def host_memory() -> int:
    """Total bytes, or the container's limit."""
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.is_file() else ""
    return min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else 2**63)


@cache
def compiler_cache() -> Path | None:
    """A folder for compiled kernels, if there is one that this user can write to and no other can."""
    with suppress(FileNotFoundError):  # there is no temporary folder either
        for folder in filter(Path.is_absolute, _cache_folders()):
            with suppress(OSError):
                folder.parent.mkdir(0o700, parents=True, exist_ok=True)
                folder.mkdir(0o700, exist_ok=True)
                if os.access(folder := folder.resolve(), os.W_OK) and _is_private(folder):
                    return folder
    return None


def redirect_compiler_caches() -> None:
    """By default, Triton needs a writable home, and torch.compile loads code from a guessable name under /tmp."""
    if folder := compiler_cache():
        os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))


def _cache_folders() -> Iterator[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen, "tutelage").absolute()
    yield Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tutelage")  # noqa: PTH111
    if sys.platform == "win32":
        yield Path(tempfile.gettempdir(), "tutelage")
    else:
        yield Path(tempfile.gettempdir(), f"tutelage-{os.geteuid()}")


def _is_private(folder: Path) -> bool:
    """Whether no other user can enter the folder, or swap it for another by renaming it or a parent."""
    if sys.platform == "win32":  # a user's home and temporary folder are private, and `stat` knows no owners
        return True
    own, *parents = (path.stat() for path in (folder, *folder.parents))
    return (own.st_uid, own.st_mode & 0o077) == (os.geteuid(), 0) and all(
        parent.st_uid in (0, own.st_uid) and (parent.st_mode & stat.S_ISVTX or not parent.st_mode & 0o022)
        for parent in parents
    )


def anonymous_memory(size: int) -> mmap.mmap:
    """Zeroed pages that only this process has. On Windows they are so anyway, and copy-on-write would be paid twice."""
    return mmap.mmap(-1, size, access=mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY)


def lazy_zeros(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Zeros that take no memory until written, and return it all when freed. malloc promises neither."""
    return torch.frombuffer(anonymous_memory(dtype.itemsize * (count + 1)), dtype=dtype)[:count]


def return_free_memory() -> None:
    """Hand freed memory back to the system. glibc keeps it otherwise, in holes that later tensors seldom fit."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def reuse_freed_memory() -> None:
    """Stop glibc from handing each step's activations back to the system, only to fault them in again."""
    if _GLIBC:
        trim_threshold, mmap_threshold = -1, -3
        _GLIBC.mallopt(mmap_threshold, 2**25)  # the most that it allows
        _GLIBC.mallopt(trim_threshold, 2**30)
