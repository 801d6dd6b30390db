"""Granite 3, which is Llama with muP's multipliers, and those models of Granite 4 that have no Mamba or experts."""

from dataclasses import replace

from tutelage.config import ModelConfig
from tutelage.errors import UserError
from tutelage.models.config_reader import FULL, LINEAR, Keys, change_layers
from tutelage.models.families import llama
from tutelage.models.family import Family, Json


def granite(keys: Keys) -> ModelConfig:
    return replace(
        llama.parse(keys, scale=keys.take("attention_multiplier", 1.0)),
        embedding_scale=keys.take("embedding_multiplier", 1.0),
        residual_scale=keys.take("residual_multiplier", 1.0),
        logit_scale=1 / keys.take("logits_scaling", 1.0),
    )


def granite4(keys: Keys) -> ModelConfig:
    keys.expect(normalization_function="rmsnorm", mlp_bias=False)
    config = change_layers(granite(keys), "mlp", intermediate_size=keys.take("shared_intermediate_size", 1024))
    if {"mamba", LINEAR} & set(kinds := keys.take("layer_types", [LINEAR])):
        raise UserError("it has Mamba layers, which Tutelage does not support")
    Keys({"layer_types": kinds}).layer_types([FULL] * len(config.layers), "attention", FULL)
    if keys.take("num_local_experts", 8):
        raise UserError("it has experts (num_local_experts), which Tutelage does not support in Granite")
    mamba = "n_heads", "n_groups", "d_state", "d_head", "d_conv", "expand", "chunk_size", "conv_bias", "proj_bias"
    keys.skip("init_method", "num_experts_per_tok", "time_step_limit", *(f"mamba_{key}" for key in mamba))
    rope = keys.choose("position_embedding_type", "nope", ["rope", "nope"]) == "rope"
    return config if rope else change_layers(config, "mixer", rope=None)


def metadata(config: ModelConfig) -> Json:
    scales = {"embedding_scale": config.embedding_scale, "residual_scale": config.residual_scale}
    scales |= {"logit_scale": 1 / config.logit_scale, "attention_scale": config.attentions[0].scale or 0}
    return scales | {"rope_scaling_finetuned": bool(config.ropes)}  # llama.cpp's switch for Granite's RoPE


_GGUF = replace(llama.GGUF, architecture="granite", metadata=metadata)
_NAMES = dict.fromkeys(("mlp.gate", "mlp.up"), "shared_mlp.input_linear") | {"mlp.down": "shared_mlp.output_linear"}
GRANITE = Family("granite", "Granite", granite, _GGUF)
GRANITE4 = Family("granitemoehybrid", "GraniteMoeHybrid", granite4, _GGUF, names=_NAMES)
