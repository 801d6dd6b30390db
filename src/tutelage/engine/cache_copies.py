"""Carries out, on a runner's tensors, the copies within the KV cache that the scheduler plans."""

import torch

from tutelage import ops
from tutelage.backends import kernels
from tutelage.backends.runner import Runner
from tutelage.config import MLAConfig, QueryScaling
from tutelage.models.rope import frequencies
from tutelage.models.transformer import Transformer


@torch.inference_mode()
def copy_states(runner: Runner, copies: list[tuple[int | None, int]]) -> None:
    """Make the scheduler's copies, and take them off its list."""
    for states in runner.states:
        for source, target in copies:
            states[target] = 0 if source is None else states[source]
    copies.clear()


@torch.inference_mode()
def move_pages(model: Transformer, runner: Runner, moves: list[tuple[int, int]], distance: int, length: int) -> None:
    """Copy pages, and rotate their keys `distance` positions back, for a sequence of this `length`."""
    source_of = {target: source for source, target in moves}  # a preempted sequence's page may have a new owner
    sources, targets = list(source_of.values()), list(source_of)
    is_long, device = length > (model.config.long_rope_after or length), model.device
    step = torch.tensor([distance + ops.LONG_ROPE * is_long], device=device)
    back = {rope: kernels.sincos(step, -frequencies(rope).to(device), 1.0, QueryScaling()) for rope in model.ropes}
    for layer, (keys, values) in runner.kv_cache.items():
        moved, mixer = keys[sources], model.config.layers[layer].mixer
        if rope := mixer.rope:
            rotated = moved[..., -rope.dim :] if isinstance(mixer, MLAConfig) else moved
            rotated.copy_(kernels.rope(rotated.float().flatten(0, 1), back[rope]).view(rotated.shape))
        keys[targets], values[targets] = moved, values[sources]
