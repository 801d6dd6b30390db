"""Multi-head attention, and grouped-query attention (Ainslie et al., 2023)."""

from torch import Tensor, nn

from tutelage.backends import kernels
from tutelage.backends.attention import Attend
from tutelage.config import AttentionConfig, ModelConfig, RopeConfig
from tutelage.models.linear import DenseLinear, Linear
from tutelage.models.norm import FixedNorm, Norm


class Attention(nn.Module):
    def __init__(self, layer: int, config: AttentionConfig, model: ModelConfig) -> None:
        super().__init__()
        self.layer, self.config = layer, config
        queries, keys, own = config.heads * config.head_dim, config.kv_heads * config.head_dim, config.source is None
        self.q: Linear = DenseLinear.empty(queries * (1 + config.gated), model.hidden_size, config.qkv_bias)
        self.k: Linear | None = DenseLinear.empty(keys, model.hidden_size, config.qkv_bias) if own else None
        has_v = own and not config.k_eq_v
        self.v: Linear | None = DenseLinear.empty(keys, model.hidden_size, config.qkv_bias) if has_v else None
        self.out: Linear = DenseLinear.empty(model.hidden_size, queries, config.out_bias)
        q_span, k_span = (queries, keys) if config.qk_norm == "all_heads" else (config.head_dim, config.head_dim)
        self.q_norm = Norm(q_span, model.norm, model.norm_eps) if config.qk_norm else None
        self.k_norm = Norm(k_span, model.norm, model.norm_eps) if config.qk_norm and own else None
        self.v_norm = FixedNorm(config.head_dim, model.norm_eps) if config.v_norm and own else None

    def forward(self, x: Tensor, sincos: dict[RopeConfig, Tensor], attend: Attend) -> Tensor:
        config, head_dim = self.config, self.config.head_dim

        def norm_and_rope(y: Tensor, norm: nn.Module | None, rope: RopeConfig | None = None) -> Tensor:
            if norm and config.qk_norm == "all_heads":
                y = norm(y.flatten(-2)).unflatten(-1, (-1, head_dim))
            elif norm:
                y = norm(y)
            return kernels.rope(y, sincos[rope]) if rope else y

        q, *own = self.q.forward_grouped(x, *filter(None, (self.k, self.v)))
        q, *gates = q.unflatten(-1, (-1, 2 * head_dim)).split([head_dim] * 2, -1) if config.gated else [q]
        q = q if gates else q.unflatten(-1, (-1, head_dim))
        q = norm_and_rope(q, self.q_norm, config.query_rope or config.rope)
        k = norm_and_rope(own[0].unflatten(-1, (-1, head_dim)), self.k_norm, config.rope) if own else None
        v = norm_and_rope(own[-1].unflatten(-1, (-1, head_dim)), self.v_norm) if own else None
        y = attend(self.layer, q, k, v, config.scale or head_dim**-0.5)
        return self.out((kernels.activate(gates[0], "sigmoid", y) if gates else y).flatten(-2))
