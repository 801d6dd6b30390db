"""A causal convolution over the last few tokens, and LFM2's mixer, which is only that between two gates."""

import torch
from torch import Tensor, nn

from tutelage.backends.attention import Attend
from tutelage.config import ModelConfig, RecurrentConfig, RopeConfig, ShortConvConfig
from tutelage.models.linear import DenseLinear, Linear


class CausalConv1d(nn.Module):
    """Depthwise: each channel has its own K weights."""

    def __init__(self, layer: int, config: RecurrentConfig, bias: bool) -> None:
        super().__init__()
        self.layer = layer
        self.weight = nn.Parameter(torch.empty(config.conv_channels, 1, config.conv_kernel_size))
        self.bias = nn.Parameter(torch.zeros(config.conv_channels)) if bias else None

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        return attend.recurrence.causal_conv1d(self.layer, x, self.weight, self.bias)


class ShortConv(nn.Module):
    """out(C * conv(B * x)), where B, C and x are projections of the input."""

    def __init__(self, layer: int, config: ShortConvConfig, model: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.in_proj: Linear = DenseLinear.empty(3 * config.channels, model.hidden_size)
        self.conv = CausalConv1d(layer, config, bias=False)
        self.out: Linear = DenseLinear.empty(model.hidden_size, config.channels)

    def forward(self, x: Tensor, _: dict[RopeConfig, Tensor], attend: Attend) -> Tensor:
        b, c, x = self.in_proj(x).split([self.config.channels] * 3, -1)
        return self.out(c * self.conv(b * x, attend))
