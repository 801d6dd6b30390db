"""GPT-2 (Radford et al., 2019): learned positions, LayerNorm, and biases everywhere."""

from functools import partial

from tutelage.config import AttentionConfig, LayerConfig, MLPConfig, ModelConfig
from tutelage.models.config_reader import Keys
from tutelage.models.family import QKV, Family, GgufSpec, Json


def parse(keys: Keys) -> ModelConfig:
    width, heads, context, depth = map(keys.take, ("n_embd", "n_head", "n_positions", "n_layer"))
    keys.expect(scale_attn_weights=True)
    activation = keys.activation("activation_function", "gelu_new")
    mlp = MLPConfig(keys.take("n_inner", 4 * width), activation, gated=False, bias=True)
    layer = LayerConfig(AttentionConfig(heads, heads, width // heads, qkv_bias=True, out_bias=True), mlp)
    eps, tied = keys.take("layer_norm_epsilon", 1e-5), keys.take("tie_word_embeddings", True)
    return ModelConfig(keys.take("vocab_size"), width, context, (layer,) * depth, "learned", "layer", eps, tied)


def preset(activation: str, *sizes: int) -> Json:
    return {"activation_function": activation} | dict(
        zip(("n_embd", "n_head", "n_layer", "n_positions"), sizes, strict=True)
    )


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
