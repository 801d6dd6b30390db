"""Gathers sharded tensors to rank 0 and broadcasts them back, one at a time, so that no rank holds them all."""

from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from tutelage.distributed import world

Outline = dict[str, tuple[torch.Size, torch.dtype]]


def gather_state(state: dict[str, Tensor]) -> tuple[Outline, Iterator[Tensor]]:
    """All ranks' names and shapes, and the gathered tensors in that order. Every rank must exhaust the iterator."""
    own: Outline = {name: (tensor.shape, tensor.dtype) for name, tensor in state.items()}
    outlines = world.all_gather(own)
    holders = {name: rank for rank, outline in reversed(list(enumerate(outlines))) for name in outline}
    outline = {name: outlines[holders[name]][name] for name in sorted(holders)}

    def tensors() -> Iterator[Tensor]:
        for name, (shape, dtype) in outline.items():
            part = state.get(name, torch.empty(0)).detach()
            tensor = (part.full_tensor() if hasattr(part, "full_tensor") else part).cpu()
            if holders[name] and world.rank() == holders[name]:
                dist.send(tensor.contiguous(), 0)
            elif holders[name] and world.is_main_process():
                dist.recv(tensor := torch.empty(shape, dtype=dtype), holders[name])
            yield tensor

    return outline, tensors()


def broadcast(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """The leader's tensors, on every rank."""
    if world.size() == 1:
        yield from tensors
        return
    source = iter(tensors if world.is_main_process() else [])
    while True:
        name, tensor = next(source, ("", torch.empty(0)))
        dist.broadcast_object_list(about := [name, tensor.shape, tensor.dtype], 0)
        if not about[0]:
            return
        dist.broadcast(tensor := tensor if world.is_main_process() else torch.empty(about[1], dtype=about[2]), 0)  # type: ignore[call-overload]
        yield str(about[0]), tensor
