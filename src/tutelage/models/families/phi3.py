"""Phi-3 (Abdin et al., 2024) and Phi-4-mini: fused matrices, partial RoPE and LongRoPE."""

from tutelage.config import ModelConfig
from tutelage.models.config_reader import Keys, llama_like
from tutelage.models.family import QKV, Family, GgufSpec, Json


def parse(keys: Keys) -> ModelConfig:
    keys.expect(full_attn_mod=1, interpolate_factor=1)
    keys.skip("auto_map")
    return llama_like(keys, partial_rotary=1.0, eps=1e-5, window=keys.take("sliding_window", None))


def limits(config: ModelConfig) -> Json:
    return {"this size of head": any(mixer.heads * mixer.head_dim != config.hidden_size for mixer in config.attentions)}


_NAMES = dict.fromkeys(QKV, "self_attn.qkv_proj") | dict.fromkeys(("mlp.gate", "mlp.up"), "mlp.gate_up_proj")
_GGUF_NAMES = dict.fromkeys(QKV, "attn_qkv") | {"mlp.gate": "ffn_up"}
_GGUF = GgufSpec("phi3", _GGUF_NAMES, rope_scalings=("longrope", "yarn"), limits=limits)
PHI3 = Family("phi3", "Phi3", parse, _GGUF, names=_NAMES)
