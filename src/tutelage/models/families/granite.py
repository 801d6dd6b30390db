"""Granite 3, which is Llama with muP's multipliers, and Granite 4, whose "H" models are mostly Mamba-2 layers."""

import math
from dataclasses import replace

from tutelage.config import Mamba2Config, ModelConfig
from tutelage.errors import UserError
from tutelage.models.config_reader import FULL, LINEAR, Keys, change_layers, with_mixer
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
    if keys.take("num_local_experts", 8):
        raise UserError("it has experts (num_local_experts), which Tutelage does not support in Granite")
    if keys.choose("position_embedding_type", "nope", ["rope", "nope"]) == "nope":
        config = change_layers(config, "mixer", rope=None)
    kinds = keys.layer_types([LINEAR] * len(config.layers), FULL, LINEAR, "attention", "mamba")
    if any(recurrent := [kind in (LINEAR, "mamba") for kind in kinds]):
        config = with_mixer(config, mamba2(keys, config), recurrent)
    mamba = "n_heads", "n_groups", "d_state", "d_head", "d_conv", "expand", "chunk_size", "conv_bias", "proj_bias"
    keys.skip("init_method", "num_experts_per_tok", "time_step_limit", *(f"mamba_{key}" for key in mamba))
    return config


def mamba2(keys: Keys, config: ModelConfig) -> Mamba2Config:
    keys.expect(mamba_n_groups=1, mamba_conv_bias=True, mamba_proj_bias=False)
    unlimited = [[0, math.inf], [0, {"__float__": "Infinity"}]]  # as transformers 4 and 5 write it
    keys.choose("time_step_limit", unlimited[0], unlimited)
    heads, inner_size = keys.take("mamba_n_heads", 128), int(keys.take("mamba_expand", 2) * config.hidden_size)
    mixer = Mamba2Config(heads, keys.take("mamba_d_state", 256), inner_size // heads, keys.take("mamba_d_conv", 4))
    keys.choose("mamba_d_head", "auto", ["auto", mixer.head_dim])
    activation = getattr(config.layers[0].mlp, "activation", "")
    if inner_size % heads or mixer.conv_kernel_size < 2 or activation != "silu":
        raise UserError("config.json has mamba_ sizes or a hidden_act that Mamba-2 cannot take")
    return mixer


def metadata(config: ModelConfig) -> Json:
    scales = {"embedding_scale": config.embedding_scale, "residual_scale": config.residual_scale}
    scales |= {"logit_scale": 1 / config.logit_scale, "attention_scale": config.attentions[0].scale or 0}
    return scales | {"rope_scaling_finetuned": bool(config.ropes)}  # llama.cpp's switch for Granite's RoPE


def hybrid_metadata(config: ModelConfig) -> Json:
    heads, state_dim, head_dim = (mixer := config.recurrent[0]).state_shape
    sizes = {"ssm_conv_kernel": mixer.conv_kernel_size, "ssm_state_size": state_dim, "ssm_group_count": 1}
    return metadata(config) | sizes | {"ssm_time_step_rank": heads, "ssm_inner_size": heads * head_dim}


def hybrid_limits(config: ModelConfig) -> Json:
    heads, _, head_dim = config.recurrent[0].state_shape
    return {"a mamba_expand other than 2": heads * head_dim != 2 * config.hidden_size}


_GGUF = replace(llama.GGUF, architecture="granite", metadata=metadata)
_NAMES = dict.fromkeys(("mlp.gate", "mlp.up"), "shared_mlp.input_linear") | {"mlp.down": "shared_mlp.output_linear"}
_MAMBA = {"mixer": "mamba", "mixer.a_log": "A_log", "mixer.skip": "D", "mixer.in_proj": "mamba.in_proj"}
_MAMBA |= {"mixer.conv": "mamba.conv1d", "mixer.norm": "mamba.norm", "mixer.out": "mamba.out_proj"}
GRANITE = Family("granite", "Granite", granite, _GGUF)
GRANITE4 = Family(
    "granitemoehybrid",
    "GraniteMoeHybrid",
    granite4,
    _GGUF,
    recurrent_gguf=replace(_GGUF, architecture="granitehybrid", metadata=hybrid_metadata, limits=hybrid_limits),
    names=_NAMES,
    layer_names=lambda layer: _MAMBA if isinstance(layer.mixer, Mamba2Config) else {},
)
