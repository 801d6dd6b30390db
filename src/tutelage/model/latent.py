"""Multi-head latent attention (DeepSeek-V2, 2024): all heads' keys and values are made from one short latent."""

import torch
from torch import Tensor, nn

from tutelage.backends import kernels
from tutelage.backends.attention import Attend, Cached
from tutelage.config import LatentConfig, ModelConfig, Waves
from tutelage.model.norm import Norm
from tutelage.model.projection import Dense, Projection

LATENT_EPS = 1e-6


class LatentAttention(nn.Module):
    """A key is a part made from the latent, which has no position, and then a rotary part that all heads share."""

    def __init__(self, layer: int, config: LatentConfig, model: ModelConfig) -> None:
        super().__init__()
        self.layer, self.config = layer, config
        heads, rank, turned = config.heads, config.query_rank, config.rotary.width
        self.q_down: Projection | None = Dense.empty(rank, model.width, config.bias) if rank else None
        self.q_norm = Norm(rank, "rms", LATENT_EPS) if rank else None
        self.q: Projection = Dense.empty(heads * (config.key_dim + turned), rank or model.width)
        self.kv_down: Projection = Dense.empty(config.rank + turned, model.width, config.bias)
        self.kv_norm = Norm(config.rank, "rms", LATENT_EPS)
        self.kv_up: Projection = Dense.empty(heads * (config.key_dim + config.value_dim), config.rank)
        self.out: Projection = Dense.empty(model.width, heads * config.value_dim, config.bias)

    def forward(self, x: Tensor, waves: dict[Waves, Tensor], attend: Attend) -> Tensor:
        config, turned = self.config, self.config.rotary.width
        rank, key_dim, value_dim = config.rank, config.key_dim, config.value_dim

        def rotary_part(y: Tensor, start: int) -> Tensor:
            places = torch.arange(start, start + turned)
            places = places.view(-1, 2).T.flatten() if config.interleaved else places
            return kernels.rope(kernels.select(y, places), waves[config.rotary])

        q = self.q(self.q_norm(self.q_down(x)) if self.q_down and self.q_norm else x)
        q, down = q.unflatten(-1, (-1, key_dim + turned)), self.kv_down(x).unflatten(-1, (1, rank + turned))
        q, q_turned = kernels.select(q, torch.arange(key_dim)), rotary_part(q, key_dim)
        latent, k_turned = self.kv_norm(kernels.select(down, torch.arange(rank))), rotary_part(down, rank)

        if isinstance(attend, Cached):  # q (W c) = (W^T q) c and sum p (W c) = W sum p c, so only c is ever stored
            to_keys, to_values = (
                self.kv_up.dense().unflatten(0, (-1, key_dim + value_dim)).split([key_dim, value_dim], 1)
            )
            q = kernels.concat(kernels.per_head_linear(q, to_keys.mT), q_turned)
            mixed = attend(self.layer, q, kernels.concat(latent, k_turned), None, config.scale)
            return self.out(kernels.per_head_linear(kernels.select(mixed, torch.arange(rank)), to_values).flatten(-2))
        k, v = self.kv_up(latent.flatten(-2)).unflatten(-1, (-1, key_dim + value_dim)).split([key_dim, value_dim], -1)
        k = kernels.concat(k, k_turned.expand(-1, k.shape[1], -1))
        return self.out(attend(self.layer, kernels.concat(q, q_turned), k, v, config.scale).flatten(-2))
