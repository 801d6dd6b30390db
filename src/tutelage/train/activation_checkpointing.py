"""Ways to run a layer that save fewer activations for the backward pass: the values of `--saver`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tutelage.backends import BACKENDS
from tutelage.hardware import trim_heap
from tutelage.packing import GROUP


def checkpointed(layer: nn.Module, *inputs: Any) -> Tensor:
    """Activation checkpointing (Chen et al., 2016): save only the layer's input, and recompute the rest."""
    if not torch.is_grad_enabled():
        return layer(*inputs)
    from torch.utils.checkpoint import checkpoint

    return checkpoint(layer, *inputs, use_reentrant=False)


class _Compressed(NamedTuple):
    integers: Tensor
    scales: Tensor
    dtype: torch.dtype


def compressed(layer: nn.Module, *inputs: Any) -> Tensor:
    """Save activations in 8 bits, with a scale for each group. The forward pass is exact; only gradients are not."""
    known: dict[tuple[Any, ...], tuple[Tensor, _Compressed]] = {}  # a held tensor's address cannot be reused

    def pack(x: Tensor) -> Tensor | _Compressed:
        if not _is_activation(x):
            return x.detach()
        if (key := (x.data_ptr(), x.shape, x.stride())) not in known:
            known[key] = x, _compress(x.detach())
        return known[key][1]

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, _expand):
            return layer(*inputs)
    finally:
        known.clear()
        if BACKENDS[inputs[0].device.type].uses_host_memory:
            trim_heap()  # glibc does not reuse the holes that the uncompressed tensors leave


def _is_activation(x: Tensor) -> bool:
    """False for weights and their casts, and for masks, RoPE tables and softmax sums, which must stay exact."""
    whole = x if x._base is None else x._base
    made_by = whole.grad_fn
    converted = made_by and made_by.name() == "ToCopyBackward0" and hasattr(made_by.next_functions[0][0], "variable")
    if isinstance(whole, nn.Parameter) or converted or not x.is_floating_point():
        return False
    return x.ndim > 1 and x.shape[-1] >= GROUP and (x.requires_grad or x.ndim == 2)


def _compress(x: Tensor) -> _Compressed:
    groups = x.unflatten(-1, (-1, x.shape[-1] if x.shape[-1] % GROUP else GROUP))
    # The margin covers the scale's own rounding, so no integer passes 127.
    scales = (groups.abs().amax(-1, keepdim=True).float() / 126 + 1e-30).bfloat16()
    return _Compressed((groups / scales.float()).round_().to(torch.int8), scales, x.dtype)


def _expand(x: Tensor | _Compressed) -> Tensor:
    return x if isinstance(x, Tensor) else x.integers.to(x.dtype).mul_(x.scales).flatten(-2)


SAVERS = {"none": nn.Module.__call__, "compress": compressed, "checkpoint": checkpointed}
