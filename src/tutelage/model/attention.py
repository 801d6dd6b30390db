"""Multi-head attention, in which several query heads may share a key head."""

from torch import Tensor, nn

from tutelage.backends import kernels
from tutelage.backends.attention import Attend
from tutelage.config import AttentionConfig, ModelConfig, Waves
from tutelage.model.norm import FixedNorm, Norm
from tutelage.model.projection import Dense, Projection


class Attention(nn.Module):
    def __init__(self, layer: int, config: AttentionConfig, model: ModelConfig) -> None:
        super().__init__()
        self.layer, self.config = layer, config
        queries, keys, own = config.heads * config.head_dim, config.kv_heads * config.head_dim, config.source is None
        self.q: Projection = Dense.empty(queries * (1 + config.gated), model.width, config.qkv_bias)
        self.k: Projection | None = Dense.empty(keys, model.width, config.qkv_bias) if own else None
        self.v: Projection | None = None
        if own and not config.values_from_keys:
            self.v = Dense.empty(keys, model.width, config.qkv_bias)
        self.out: Projection = Dense.empty(model.width, queries, config.out_bias)
        q_span, k_span = (queries, keys) if config.qk_norm == "all_heads" else (config.head_dim, config.head_dim)
        self.q_norm = Norm(q_span, model.norm, model.norm_eps) if config.qk_norm else None
        self.k_norm = Norm(k_span, model.norm, model.norm_eps) if config.qk_norm and own else None
        self.v_norm = FixedNorm(config.head_dim, model.norm_eps) if config.v_norm and own else None

    def forward(self, x: Tensor, waves: dict[Waves, Tensor], attend: Attend) -> Tensor:
        config, width = self.config, self.config.head_dim

        def prepared(y: Tensor, norm: nn.Module | None, rotary: Waves | None = None) -> Tensor:
            if norm and config.qk_norm == "all_heads":
                y = norm(y.flatten(-2)).unflatten(-1, (-1, width))
            elif norm:
                y = norm(y)
            return kernels.rope(y, waves[rotary]) if rotary else y

        q, *own = self.q.beside(x, *filter(None, (self.k, self.v)))
        q, *gates = q.unflatten(-1, (-1, 2 * width)).split([width] * 2, -1) if config.gated else [q]
        q = prepared(q if gates else q.unflatten(-1, (-1, width)), self.q_norm, config.query_rotary or config.rotary)
        k = prepared(own[0].unflatten(-1, (-1, width)), self.k_norm, config.rotary) if own else None
        v = prepared(own[-1].unflatten(-1, (-1, width)), self.v_norm) if own else None
        y = attend(self.layer, q, k, v, config.scale or width**-0.5)
        return self.out((kernels.activate(gates[0], "sigmoid", y) if gates else y).flatten(-2))
