"""Compiles the kernels that Python calls, caches their machine code, and runs them on Numba's threads."""

import hashlib
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.core.caching import InTreeCacheLocator
from numba.extending import overload
from numba.np.ufunc import parallel

from tutelage import ops, packing
from tutelage.hardware import compiler_cache

# On Linux, Numba and torch load one OpenMP runtime, and so share its threads. Elsewhere torch brings a runtime of its
# own, beside which a second may abort the process, so Numba's own pool comes first.
_POOLS = ["omp", "tbb", "workqueue"]
numba.config.THREADING_LAYER_PRIORITY = _POOLS if sys.platform == "linux" else _POOLS[::-1]
# Numba guards its start against forks with a multiprocessing lock. Under "forkserver", the default since Python 3.14,
# that is a named semaphore, which is reported as leaked when a signal ends the process. We never fork.
parallel._backend_init_process_lock = nullcontext()


def _version() -> str:
    """A hash of all that goes into the machine code. Numba itself would notice changes only in an entry's own file."""
    not_compiled = {"__init__", "arena", "autograd", "backend", "record", "runner"}
    files = sorted(path for path in Path(__file__).parent.rglob("*.py") if path.stem not in not_compiled)
    constants = numba.__version__, ops.LONG_ROPE, ops.MIN_LOG_DECAY, packing.GROUP, packing.LANES, packing.PAGE
    return hashlib.sha256(b"".join([repr(constants).encode(), *map(Path.read_bytes, files)])).hexdigest()[:16]


class Locator(InTreeCacheLocator):
    version = _version()

    def get_cache_path(self) -> str:
        return f"{compiler_cache()}/numba-{self.version}"


def entry(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`, cached where that is safe. Elsewhere, each process compiles for itself."""

    def decorate(function: Callable[..., Any]) -> Any:
        usual, numba.config.CACHE_LOCATOR_CLASSES = numba.config.CACHE_LOCATOR_CLASSES, f"{__name__}.Locator"
        try:
            return numba.njit(cache=compiler_cache() is not None, **options)(function)
        finally:
            numba.config.CACHE_LOCATOR_CLASSES = usual  # the program that imports us may use Numba too

    return decorate


def _work(job: np.ndarray, argument: Any, thread: np.int64, threads: int) -> None:
    """One thread's share of a job. Numba compiles in its place the `worker` for the job's dtype."""


def worker(dtype: np.dtype) -> Callable[[Callable[..., None]], None]:
    """Declare the kernel that does `_work` for jobs of this dtype.

    The choice is made at compile time, so serving never compiles the training kernels, nor the reverse.
    """

    def declare(kernel: Callable[..., None]) -> None:
        @overload(_work)
        def _(job, argument, thread, threads):  # type: ignore[no-untyped-def]
            if job.dtype == numba.from_dtype(dtype):
                return lambda job, argument, thread, threads: kernel(job, argument, thread, threads)
            return None

    return declare


@entry(parallel=True, nogil=True)
def _fan_out(job: np.ndarray, argument: Any, threads: int) -> None:
    for thread in numba.prange(threads):
        _work(job, argument, np.int64(thread), threads)


_lock = threading.Lock()  # Numba's own thread pool aborts the process if two threads enter it
_caller = threading.local()  # Numba keeps a thread count for each calling thread, and setting it is slow


def thread_pool() -> str:
    """Numba's name for the pool that it runs on: "omp" is OpenMP, and "workqueue" its own."""
    with _lock:
        _use_threads(torch.get_num_threads())
    return numba.threading_layer()


def _use_threads(threads: int) -> None:
    if getattr(_caller, "threads", 0) != threads:
        torch_threads, _caller.threads = torch.get_num_threads(), threads
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        if torch.get_num_threads() != torch_threads:  # starting Numba sets their shared OpenMP to every core
            torch.set_num_threads(torch_threads)


def dispatch(job: np.ndarray, argument: Any, threads: int) -> None:
    """Run a job's `worker` on this many threads."""
    with _lock:
        _use_threads(threads)
        _fan_out(job, argument, threads)
