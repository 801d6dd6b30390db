"""Mamba-2 (Dao and Gu, 2024): a state space model, with a state matrix S for each head in place of a KV cache.

S_t = exp(dt_t A) S_{t-1} + B_t (dt_t x_t)^T, and y_t = S_t^T C_t + D x_t.

That is linear attention with a decay, in which C is the query, B the key and dt x the value.
"""

import torch
from torch import Tensor, nn

from tutelage.backends import kernels
from tutelage.backends.attention import Attend
from tutelage.config import Mamba2Config, ModelConfig, RopeConfig
from tutelage.models.linear import DenseLinear, Linear
from tutelage.models.norm import Norm
from tutelage.models.short_conv import CausalConv1d


class Mamba2(nn.Module):
    def __init__(self, layer: int, config: Mamba2Config, model: ModelConfig) -> None:
        super().__init__()
        self.layer, self.config = layer, config
        self.widths = [config.inner_size, config.conv_channels, config.heads]  # the gate; x, B and C; and dt
        self.in_proj: Linear = DenseLinear.empty(sum(self.widths), model.hidden_size)
        self.conv = CausalConv1d(layer, config, bias=True)
        self.dt_bias = nn.Parameter(torch.zeros(config.heads))
        self.a_log = nn.Parameter(torch.zeros(config.heads))  # log(-A)
        self.skip = nn.Parameter(torch.ones(config.heads))  # D
        self.norm = Norm(config.inner_size, "rms", model.norm_eps)
        self.out: Linear = DenseLinear.empty(model.hidden_size, config.inner_size)

    def forward(self, x: Tensor, _: dict[RopeConfig, Tensor], attend: Attend) -> Tensor:
        config = self.config
        gate, xbc, dt = self.in_proj(x).split(self.widths, -1)
        xbc = kernels.activate(self.conv(xbc, attend), "silu", None)
        x, b, c = xbc.split([config.inner_size, config.state_dim, config.state_dim], -1)
        x, dt = x.unflatten(-1, (-1, config.head_dim)), kernels.softplus(dt, self.dt_bias)
        b, c = b.unflatten(-1, (1, config.state_dim)), c.unflatten(-1, (1, config.state_dim))
        y = attend.recurrence.scan(self.layer, c, b, x * dt.unflatten(-1, (-1, 1)), dt * -self.a_log.exp(), None)
        y = (y + x * self.skip[:, None]).flatten(-2)
        return self.out(self.norm(kernels.activate(gate.to(torch.float32), "silu", y)))
