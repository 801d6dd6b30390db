"""Gated DeltaNet (Yang et al., 2024): linear attention, with a state matrix S for each head in place of a KV cache.

S_t = alpha_t S_{t-1} (I - beta_t k_t k_t^T) + beta_t v_t k_t^T.

Checkpoints store these names: `write` is transformers' in_proj_b, which gives beta; `fade` is in_proj_a, `fade_offset`
dt_bias and `fade_log_rate` A_log, which give alpha; and `taps` is conv1d's weight.
"""

import torch
from torch import Tensor, nn

from tutelage.backends import kernels
from tutelage.backends.attention import Attend
from tutelage.config import GatedDeltaNetConfig, ModelConfig, RopeConfig
from tutelage.models.linear import DenseLinear, Linear
from tutelage.models.norm import FixedNorm, Norm

L2_NORM_EPS = 1e-6
GATES = "mixer.write", "mixer.fade"  # never INT4: they are tiny, and their errors accumulate in the state


class GatedDeltaNet(nn.Module):
    def __init__(self, layer: int, config: GatedDeltaNetConfig, model: ModelConfig) -> None:
        super().__init__()
        self.layer, self.config = layer, config
        channels, values, key_dim = config.conv_channels, config.widths[2], config.key_dim
        self.qkv: Linear = DenseLinear.empty(channels, model.hidden_size)
        self.gate: Linear = DenseLinear.empty(values, model.hidden_size)
        self.write: Linear = DenseLinear.empty(config.heads, model.hidden_size)
        self.fade: Linear = DenseLinear.empty(config.heads, model.hidden_size)
        self.out: Linear = DenseLinear.empty(model.hidden_size, values)
        self.taps = nn.Parameter(torch.empty(channels, 1, config.conv_kernel_size))
        self.fade_offset = nn.Parameter(torch.zeros(config.heads))
        self.fade_log_rate = nn.Parameter(torch.zeros(config.heads))
        self.k_norm = FixedNorm(key_dim, L2_NORM_EPS / key_dim, key_dim**-0.5)  # L2 normalization
        self.q_norm = FixedNorm(key_dim, L2_NORM_EPS / key_dim, 1 / key_dim)  # the same, times 1 / sqrt(key_dim)
        self.out_norm = Norm(config.value_dim, "rms", model.norm_eps)

    def forward(self, x: Tensor, _: dict[RopeConfig, Tensor], attend: Attend) -> Tensor:
        config, recurrence = self.config, attend.recurrence
        qkv, gate, beta, dt = self.qkv.forward_grouped(x, self.gate, self.write, self.fade)
        qkv = kernels.activate(recurrence.causal_conv1d(self.layer, qkv, self.taps, None), "silu", None)
        q, k, v = qkv.split(config.widths, -1)
        q = self.q_norm(q.unflatten(-1, (-1, config.key_dim)).to(torch.float32))
        k = self.k_norm(k.unflatten(-1, (-1, config.key_dim)).to(torch.float32))
        v = v.unflatten(-1, (-1, config.value_dim))
        log_decay = kernels.softplus(dt, self.fade_offset) * -self.fade_log_rate.exp()
        y = recurrence.scan(self.layer, q, k, v, log_decay, beta)
        return self.out(kernels.activate(gate, "silu", self.out_norm(y).flatten(-2)))
