"""Gemma 3 (2025): five sliding-window layers to each full one, and a norm on both sides of each sublayer."""

import math
from collections.abc import Iterable
from dataclasses import replace

from tutelage.config import AttentionConfig, LayerConfig, MLPConfig, ModelConfig
from tutelage.models.config_reader import SLIDING, Keys, attention_bias, full_every, read_rope, rope_by_layer_type
from tutelage.models.family import Family, GgufSpec

NAMES = {"mixer_out_norm": "post_attention_layernorm", "mlp_norm": "pre_feedforward_layernorm"}


def sliding_layer(keys: Keys, window: int) -> tuple[AttentionConfig, MLPConfig]:
    """A sliding-window layer, still without its RoPE."""
    sizes = keys.take("num_attention_heads", 8), keys.take("num_key_value_heads", 4), keys.take("head_dim", 256)
    mixer = AttentionConfig(*sizes, None, keys.take("sliding_window", window), "each_head", **attention_bias(keys))
    activation = keys.activation("hidden_activation", "gelu_pytorch_tanh")
    return mixer, MLPConfig(keys.take("intermediate_size"), activation, gated=True)


def gemma(keys: Keys, max_seq_len: int, layers: Iterable[LayerConfig], vocab_size: int) -> ModelConfig:
    hidden_size, cap = keys.take("hidden_size"), keys.take("final_logit_softcapping", None)
    eps, tied = keys.take("rms_norm_eps", 1e-6), keys.take("tie_word_embeddings", True)
    vocab_size = keys.take("vocab_size", vocab_size)
    config = ModelConfig(vocab_size, hidden_size, max_seq_len, tuple(layers), norm_eps=eps, tied=tied)
    return replace(config, embedding_scale=math.sqrt(hidden_size), logit_cap=cap, output_norms=True)


def parse(keys: Keys) -> ModelConfig:
    (usual, mlp), max_seq_len = sliding_layer(keys, 4096), keys.take("max_position_embeddings", 131_072)
    scale, layers = keys.take("query_pre_attn_scalar", 256) ** -0.5, []
    ropes = rope_by_layer_type(keys, keys.take("rope_local_base_freq", 1e4), keys.take("rope_theta", 1e6))
    kinds = full_every(keys.take("sliding_window_pattern", 6), keys.take("num_hidden_layers"), SLIDING)
    for kind in keys.layer_types(kinds, *ropes):
        rope, window = read_rope(ropes[kind], usual.head_dim, max_seq_len)[0], usual.window if kind == SLIDING else None
        layers.append(LayerConfig(replace(usual, rope=rope, window=window, scale=scale), mlp))
    return gemma(keys, max_seq_len, layers, 262_208)


def llama_cpp_scale(config: ModelConfig) -> float:
    """llama.cpp knows the 27B model, whose scale differs, by its 62 layers."""
    mixer = config.attentions[0]
    return (config.hidden_size // mixer.heads if len(config.layers) == 62 else mixer.head_dim) ** -0.5


_GGUF = GgufSpec(
    "gemma3",
    activation="gelu_tanh",
    rope_scalings=("linear",),
    supports=("sliding_window",),
    attention_scale=llama_cpp_scale,
    metadata=lambda config: {"final_logit_softcapping": config.logit_cap or 0},
)
GEMMA3 = Family(
    "gemma3_text", "Gemma3", parse, _GGUF, names=NAMES, zero_centered=lambda _: True, multimodal_type="gemma3"
)
