"""Numba's pool of threads."""

import threading
from collections.abc import Callable
from contextlib import nullcontext

import numba
import torch
from numba.np.ufunc import parallel

numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]  # the first is also torch's
# Numba guards its start against forks with a multiprocessing lock. Under "forkserver", the default since Python 3.14,
# that is a named semaphore, which is reported as leaked when a signal ends the process. We never fork.
parallel._backend_init_process_lock = nullcontext()
_one_at_a_time = threading.Lock()  # Numba's fallback thread pool aborts the process if two threads enter it
_caller = threading.local()  # Numba keeps a count for each calling thread, and is slow to be told it


def on_threads(function: Callable[..., None], threads: int, *arguments: object) -> None:
    """Call a parallel kernel, whose last argument is the number of threads."""
    with _one_at_a_time:
        if getattr(_caller, "threads", 0) != threads:
            torch_threads, _caller.threads = torch.get_num_threads(), threads
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            if torch.get_num_threads() != torch_threads:  # Numba's first start gives their common OpenMP every core
                torch.set_num_threads(torch_threads)
        function(*arguments, threads)
