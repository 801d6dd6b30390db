"""CUDA graphs. A small model's kernels take less time to run than to launch, so a step is recorded and replayed."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from tutelage.packing import round_up

_CAPTURING = threading.Lock()  # a process can capture only one graph at a time


class GraphPool:
    """Graphs that share their scratch memory, so what one computes is valid only until another runs."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def capture[T](self, function: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        """Record the function's kernels, and run none. Each replay fills the tensors that it returned."""
        graph, inference = torch.cuda.CUDAGraph(), torch.inference_mode(torch.is_inference_mode_enabled())
        recording = torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local")
        # Torch's own state for graphs outlives this one, so it must not be made of inference tensors.
        with _CAPTURING, _no_garbage_collection(), torch.inference_mode(False), recording, inference:
            return graph, function()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Destroying an old graph would invalidate the one that is being captured."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def padded_size(size: int) -> int:
    """Round up to one of the few sizes that have a graph: a power of two, or one and a half times one."""
    return round_up(size, max(1, (1 << size.bit_length()) // 4))


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device without waiting for the kernels that are queued there."""
    staged = torch.from_numpy(array)
    return staged.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else staged


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Start a copy to the host. The function that is returned waits for it, and for no later kernel."""
    if not tensor.is_cuda:
        return lambda: tensor
    copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()
    return lambda: copied.synchronize() or copy
