"""GPT-2 (Radford et al., 2019): learned positions, LayerNorm, and biases everywhere."""

from functools import partial

from tutelage.config import AttentionConfig, LayerConfig, MLPConfig, ModelConfig
from tutelage.models.config_reader import Keys
from tutelage.models.family import QKV, Family, GgufSpec, Json


def parse(keys: Keys) -> ModelConfig:
    hidden_size, heads, max_seq_len, depth = map(keys.take, ("n_embd", "n_head", "n_positions", "n_layer"))
    keys.expect(scale_attn_weights=True)
    activation = keys.activation("activation_function", "gelu_new")
    mlp = MLPConfig(keys.take("n_inner", 4 * hidden_size), activation, gated=False, bias=True)
    layer = LayerConfig(AttentionConfig(heads, heads, hidden_size // heads, qkv_bias=True, out_bias=True), mlp)
    eps, tied = keys.take("layer_norm_epsilon", 1e-5), keys.take("tie_word_embeddings", True)
    layers = (layer,) * depth
    return ModelConfig(keys.take("vocab_size"), hidden_size, max_seq_len, layers, "learned", "layer", eps, tied)


def preset(activation: str, hidden_size: int, heads: int, depth: int, max_seq_len: int) -> Json:
    sizes = {"n_embd": hidden_size, "n_head": heads, "n_layer": depth, "n_positions": max_seq_len}
    return {"activation_function": activation, **sizes}


GPT2 = Family(
    "gpt2",
    "GPT2",
    parse,
    GgufSpec("gpt2", dict.fromkeys(QKV, "attn_qkv"), "gelu_tanh", supports=("attention_bias", "mlp_bias")),
    causal_lm="LMHeadModel",
    num_layers_key="n_layer",
    layers_prefix="transformer.h",
    names={"embedding": "transformer.wte", "learned": "transformer.wpe", "norm": "transformer.ln_f"}
    | {"mixer_norm": "ln_1", **dict.fromkeys(QKV, "attn.c_attn"), "mixer.out": "attn.c_proj"}
    | {"mlp_norm": "ln_2", "mlp.up": "mlp.c_fc", "mlp.down": "mlp.c_proj"},
    conv1d=True,
    rebuilt_tokenizers=("GPT2Tokenizer",),
    presets={"classic": partial(preset, "relu"), "gpt2": partial(preset, "gelu_new")},
)
