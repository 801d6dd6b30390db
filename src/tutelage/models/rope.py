"""RoPE's frequencies, and the ways to scale them for longer sequences."""

import math

import torch
from torch import Tensor, nn

from tutelage.backends import kernels
from tutelage.config import FactorScaling, Llama3Scaling, LongRopeScaling, RopeConfig, YarnScaling


class RotaryEmbedding(nn.Module):
    """positions [T] -> their sines and cosines [T, dim]."""

    frequencies: Tensor

    def __init__(self, config: RopeConfig) -> None:
        super().__init__()
        self.amplitude = config.scaling.amplitude if isinstance(config.scaling, YarnScaling | LongRopeScaling) else 1.0
        self.growth = config.growth
        self.register_buffer("frequencies", frequencies(config), persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        return kernels.sincos(positions, self.frequencies, self.amplitude, self.growth)


def frequencies(config: RopeConfig) -> Tensor:
    """theta^(-2i/d) in radians per token, after any scaling: [1, d / 2], or LongRoPE's short and long [2, d / 2]."""
    index = torch.arange(config.dim // 2)[None]
    inv_freq = 1.0 / config.theta ** (2 * index / config.dim)
    match config.scaling:
        case None:
            return inv_freq
        case FactorScaling(factors):
            return inv_freq / torch.tensor(factors)
        case LongRopeScaling(short, long):
            return inv_freq / torch.tensor([short, long])
        case Llama3Scaling() as scaling:
            cycles = inv_freq * scaling.original_max_seq_len / math.tau
            ramp = (scaling.high_freq_factor - cycles) / (scaling.high_freq_factor - scaling.low_freq_factor)
        case YarnScaling() as yarn:
            first, last = (
                config.dim / 2 * math.log(yarn.original_max_seq_len / (cycles * math.tau), config.theta)
                for cycles in (yarn.beta_fast, yarn.beta_slow)
            )
            if yarn.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, config.dim - 1)
            ramp = (index - first) / (last - first or 1e-3)
    return torch.lerp(inv_freq, inv_freq / config.scaling.factor, ramp.clamp(0, 1))
