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
def move_pages(model: Transformer, runner: Runner, moves: list[tuple[int, int]], distance: int, context: int) -> None:
    """Copy pages, shifting their keys `distance` positions back. RoPE's rotations compose, so that is one more."""
    source_of = {target: source for source, target in moves}  # a preempted sequence's page may have a new owner
    sources, targets = list(source_of.values()), list(source_of)
    step = torch.tensor(
        [distance + ops.LONG_ROPE * (context > (model.config.long_rope_after or context))], device=model.device
    )
    back = {
        each: kernels.sincos(step, -frequencies(each).to(model.device), 1.0, QueryScaling()) for each in model.ropes
    }
    for layer, (keys, values) in runner.pages.items():
        moved, mixer = keys[sources], model.config.layers[layer].mixer
        if rotary := mixer.rope:
            rotated = moved[..., -rotary.dim :] if isinstance(mixer, MLAConfig) else moved
            rotated.copy_(kernels.rope(rotated.float().flatten(0, 1), back[rotary]).view(rotated.shape))
        keys[targets], values[targets] = moved, values[sources]
