"""Multi-head latent attention (DeepSeek-V2, 2024, section 2.1): all keys and values come from one low-rank latent."""

import torch
from torch import Tensor, nn

from tutelage.backends import kernels
from tutelage.backends.attention import Attend, Cached
from tutelage.config import MLAConfig, ModelConfig, RopeConfig
from tutelage.models.linear import DenseLinear, Linear
from tutelage.models.norm import Norm

LATENT_EPS = 1e-6


class MLA(nn.Module):
    """A key has a part from the latent, with no position, and a decoupled RoPE part that all heads share."""

    def __init__(self, layer: int, config: MLAConfig, model: ModelConfig) -> None:
        super().__init__()
        self.layer, self.config = layer, config
        heads, rank, rope_dim = config.heads, config.q_lora_rank, config.rope.dim
        self.q_down: Linear | None = DenseLinear.empty(rank, model.hidden_size, config.bias) if rank else None
        self.q_norm = Norm(rank, "rms", LATENT_EPS) if rank else None
        self.q: Linear = DenseLinear.empty(heads * (config.key_dim + rope_dim), rank or model.hidden_size)
        self.kv_down: Linear = DenseLinear.empty(config.rank + rope_dim, model.hidden_size, config.bias)
        self.kv_norm = Norm(config.rank, "rms", LATENT_EPS)
        self.kv_up: Linear = DenseLinear.empty(heads * (config.key_dim + config.value_dim), config.rank)
        self.out: Linear = DenseLinear.empty(model.hidden_size, heads * config.value_dim, config.bias)

    def forward(self, x: Tensor, sincos: dict[RopeConfig, Tensor], attend: Attend) -> Tensor:
        config, rope_dim = self.config, self.config.rope.dim
        rank, key_dim, value_dim = config.rank, config.key_dim, config.value_dim

        def rope_part(y: Tensor, start: int) -> Tensor:
            dims = torch.arange(start, start + rope_dim)
            dims = dims.view(-1, 2).T.flatten() if config.interleaved else dims
            return kernels.rope(kernels.select(y, dims), sincos[config.rope])

        q = self.q(self.q_norm(self.q_down(x)) if self.q_down and self.q_norm else x)
        q, down = q.unflatten(-1, (-1, key_dim + rope_dim)), self.kv_down(x).unflatten(-1, (1, rank + rope_dim))
        q, q_rope = kernels.select(q, torch.arange(key_dim)), rope_part(q, key_dim)
        latent, k_rope = self.kv_norm(kernels.select(down, torch.arange(rank))), rope_part(down, rank)

        # The absorbed form caches only the latent c, since q (W c) = (W^T q) c and sum p (W c) = W sum p c.
        if isinstance(attend, Cached):
            per_head = self.kv_up.dense().unflatten(0, (-1, key_dim + value_dim))
            to_keys, to_values = per_head.split([key_dim, value_dim], 1)
            q = kernels.concat(kernels.per_head_linear(q, to_keys.mT), q_rope)
            mixed = attend(self.layer, q, kernels.concat(latent, k_rope), None, config.scale)
            return self.out(kernels.per_head_linear(kernels.select(mixed, torch.arange(rank)), to_values).flatten(-2))
        k, v = self.kv_up(latent.flatten(-2)).unflatten(-1, (-1, key_dim + value_dim)).split([key_dim, value_dim], -1)
        k = kernels.concat(k, k_rope.expand(-1, k.shape[1], -1))
        return self.out(attend(self.layer, kernels.concat(q, q_rope), k, v, config.scale).flatten(-2))
