"""Multi-head attention, and grouped-query attention (Ainslie et al., 2023)."""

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
        if own and not config.k_eq_v:
            self.v = Dense.empty(keys, model.width, config.qkv_bias)
        self.out: Projection = Dense.empty(model.width, queries, config.out_bias)
        q_span, k_span = (queries, keys) if config.qk_norm == "all_heads" else (config.head_dim, config.head_dim)
        self.q_norm = Norm(q_span, model.norm, model.norm_eps) if config.qk_norm else None
        self.k_norm = Norm(k_span, model.norm, model.norm_eps) if config.qk_norm and own else None
        self.v_norm = FixedNorm(config.head_dim, model.norm_eps) if config.v_norm and own else None

    def forward(self, x: Tensor, sincos: dict[Waves, Tensor], attend: Attend) -> Tensor:
        config, head_dim = self.config, self.config.head_dim

        def norm_and_rope(y: Tensor, norm: nn.Module | None, rotary: Waves | None = None) -> Tensor:
            if norm and config.qk_norm == "all_heads":
                y = norm(y.flatten(-2)).unflatten(-1, (-1, head_dim))
            elif norm:
                y = norm(y)
            return kernels.rope(y, sincos[rotary]) if rotary else y

        q, *own = self.q.beside(x, *filter(None, (self.k, self.v)))
        q, *gates = q.unflatten(-1, (-1, 2 * head_dim)).split([head_dim] * 2, -1) if config.gated else [q]
        q = norm_and_rope(
            q if gates else q.unflatten(-1, (-1, head_dim)), self.q_norm, config.query_rope or config.rotary
        )
        k = norm_and_rope(own[0].unflatten(-1, (-1, head_dim)), self.k_norm, config.rotary) if own else None
        v = norm_and_rope(own[-1].unflatten(-1, (-1, head_dim)), self.v_norm) if own else None
        y = attend(self.layer, q, k, v, config.scale or head_dim**-0.5)
        return self.out((kernels.activate(gates[0], "sigmoid", y) if gates else y).flatten(-2))
