"""DeepSeek-V3 (2024): multi-head latent attention (MLA), and experts that are balanced by a bias."""

import math
from dataclasses import replace

from tutelage.config import LayerConfig, MLAConfig, MLPConfig, ModelConfig, MoEConfig
from tutelage.errors import UserError
from tutelage.models.config_reader import Keys, model_rope
from tutelage.models.families import llama
from tutelage.models.family import Family, GgufSpec, Json
from tutelage.packing import GROUP, round_up

_NAMES = {"mixer.q_down": "self_attn.q_a_proj", "mixer.q_norm": "self_attn.q_a_layernorm"}
_NAMES |= {"mixer.kv_down": "self_attn.kv_a_proj_with_mqa", "mixer.kv_norm": "self_attn.kv_a_layernorm"}
_NAMES |= {"mixer.kv_up": "self_attn.kv_b_proj", "mlp.router.bias": "e_score_correction_bias"}


def parse(keys: Keys) -> ModelConfig:
    dim, heads, max_seq_len = map(keys.take, ("hidden_size", "num_attention_heads", "max_position_embeddings"))
    nope_dim, rope_dim, value_dim = map(keys.take, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    keys.expect(num_key_value_heads=heads, head_dim=rope_dim, qk_head_dim=nope_dim + rope_dim, moe_layer_freq=1)
    keys.expect(scoring_func="sigmoid", topk_method="noaux_tc")
    keys.skip("auto_map", "num_nextn_predict_layers", "num_mtp_layers")  # remote code and multi-token prediction
    rope, mscale, _ = model_rope(keys, rope_dim, max_seq_len)
    ranks = keys.take("kv_lora_rank"), keys.take("q_lora_rank", 1536, nullable=True)
    mla = MLAConfig(heads, *ranks, nope_dim, value_dim, rope, scale=mscale**2 / math.sqrt(nope_dim + rope_dim))
    mla = replace(mla, interleaved=keys.take("rope_interleave", True), bias=keys.take("attention_bias", False))
    activation = keys.activation()
    dense, expert = (MLPConfig(keys.take(f"{of}intermediate_size"), activation, True) for of in ("", "moe_"))
    shared_size = keys.take("n_shared_experts", 1) * expert.intermediate_size
    shared = replace(expert, intermediate_size=shared_size) if shared_size else None
    routing = keys.take("n_group", 8), keys.take("topk_group", 4), keys.take("norm_topk_prob", True)
    moe = MoEConfig(keys.take("n_routed_experts"), keys.take("num_experts_per_tok"), expert, shared, *routing)
    moe, size = replace(moe, scale=keys.take("routed_scaling_factor", 2.5)), moe.experts / moe.groups
    if size % 1 or moe.active > size * min(moe.active_groups, moe.groups) or size == 1 < moe.groups:
        raise UserError("config.json has n_group, topk_group and num_experts_per_tok that do not fit n_routed_experts")
    first = keys.take("first_k_dense_replace", 3)
    layers = tuple(LayerConfig(mla, dense if i < first else moe) for i in range(keys.take("num_hidden_layers")))
    eps, tied = keys.take("rms_norm_eps", 1e-6), keys.take("tie_word_embeddings", False)
    return ModelConfig(keys.take("vocab_size"), dim, max_seq_len, layers, norm_eps=eps, tied=tied)


def preset(dim: int, heads: int, depth: int, max_seq_len: int) -> Json:
    mla = {"q_lora_rank": round_up(3 * dim // 4, GROUP), "kv_lora_rank": round_up(dim // 2, GROUP)}
    mla |= {"qk_nope_head_dim": dim // heads, "qk_rope_head_dim": dim // heads // 2, "v_head_dim": dim // heads}
    moe: Json = {"first_k_dense_replace": min(1, depth - 1), "moe_intermediate_size": round_up(dim // 4, GROUP)}
    moe |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 2, "n_group": 1, "topk_group": 1}
    moe |= {"routed_scaling_factor": 2.0, "num_nextn_predict_layers": 0}
    return llama.preset(dim, heads, depth, max_seq_len) | mla | moe


def limits(config: ModelConfig) -> Json:
    return {"a mixture with no shared expert": not all(moe.shared for moe in config.moes)}


DEEPSEEK_V3 = Family(
    "deepseek_v3",
    "DeepseekV3",
    parse,
    GgufSpec("deepseek2", rope_scalings=(), limits=limits),
    names=_NAMES,
    layer_names=lambda layer: {"mixer.q": "self_attn.q_b_proj"} if getattr(layer.mixer, "q_lora_rank", 0) else {},
    unused=lambda config: [f"layers.{len(config.layers)}."],  # the layer for multi-token prediction
    presets={"deepseek": preset},
)
