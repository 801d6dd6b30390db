"""The frequencies behind sinusoidal and rotary positions."""

import math

import torch
from torch import Tensor, nn

from tutelage.backends import kernels
from tutelage.config import FactorScaling, Llama3Scaling, LongScaling, Waves, YarnScaling


class PositionWaves(nn.Module):
    """positions [T] -> their sines and cosines [T, width]."""

    frequencies: Tensor

    def __init__(self, config: Waves) -> None:
        super().__init__()
        self.amplitude = config.scaling.amplitude if isinstance(config.scaling, YarnScaling | LongScaling) else 1.0
        self.growth = config.growth
        self.register_buffer("frequencies", frequencies(config), persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        return kernels.sincos(positions, self.frequencies, self.amplitude, self.growth)


def frequencies(config: Waves) -> Tensor:
    """theta^(-2i/d) in radians a token. To reach a longer context, the slow ones are slowed further.

    The result is one row, or under `LongScaling` two.
    """
    index = torch.arange(config.width // 2)[None]
    natural = 1.0 / config.theta ** (2 * index / config.width)
    match config.scaling:
        case None:
            return natural
        case FactorScaling(factors):
            return natural / torch.tensor(factors)
        case LongScaling(short, long):
            return natural / torch.tensor([short, long])
        case Llama3Scaling() as scaling:
            turns = natural * scaling.original_context / math.tau
            slowed = (scaling.high_turns - turns) / (scaling.high_turns - scaling.low_turns)
        case YarnScaling() as yarn:
            first, last = (
                config.width / 2 * math.log(yarn.original_context / (turns * math.tau), config.theta)
                for turns in (yarn.high_turns, yarn.low_turns)
            )
            if yarn.whole_dimensions:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, config.width - 1)
            slowed = (index - first) / (last - first or 1e-3)
    return torch.lerp(natural, natural / config.scaling.factor, slowed.clamp(0, 1))
