"""Qwen2 (Yang et al., 2024), with biases in Q, K and V, and Qwen3 (2025), dense or with experts, with QK norm."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from tutelage.config import LayerConfig, MLPConfig, ModelConfig, MoEConfig
from tutelage.errors import UserError
from tutelage.models.config_reader import Keys, attention_bias, llama_like, with_windows
from tutelage.models.family import Family, GgufSpec, Json


def dense(keys: Keys, **shape: Any) -> ModelConfig:
    config, first = llama_like(keys, **shape), keys.take("max_window_layers", 28)
    return with_windows(keys, config, [index >= first for index in range(len(config.layers))], 4096)


def qwen3(keys: Keys) -> ModelConfig:
    return dense(keys, head_dim=128, qk_norm="each_head", **attention_bias(keys))


def qwen3_moe(keys: Keys) -> ModelConfig:
    config = llama_like(keys, qk_norm="each_head", **attention_bias(keys))
    keys.skip("max_window_layers")
    config = with_windows(keys, config, [True] * len(config.layers), 4096)
    experts, active = keys.take("num_experts", keys.take("num_local_experts", 128)), keys.take("num_experts_per_tok")
    if active > experts:
        raise UserError("config.json has num_experts_per_tok above num_experts")
    expert = replace(cast(MLPConfig, config.layers[0].mlp), intermediate_size=keys.take("moe_intermediate_size"))
    moe = MoEConfig(experts, active, expert, None, normalised=keys.take("norm_topk_prob", False), softmax=True)
    period, plain = keys.take("decoder_sparse_step", 1), keys.take("mlp_only_layers", [])
    layers = (x if i in plain or (i + 1) % period else replace(x, mlp=moe) for i, x in enumerate(config.layers))
    return replace(config, layers=tuple(layers))


def moe_keys(layers: Sequence[LayerConfig]) -> Json:
    plain = [index for index, layer in enumerate(layers) if not isinstance(layer.mlp, MoEConfig)]
    return {"mlp_only_layers": plain, "decoder_sparse_step": 1}


def moe_limits(config: ModelConfig) -> Json:
    return {
        "layers without experts": len(config.moes) < len(config.layers),
        "experts' weights that do not add up to 1": not all(moe.normalised for moe in config.moes),
    }


QWEN2 = Family("qwen2", "Qwen2", partial(dense, qkv_bias=True), GgufSpec("qwen2", supports=("attention_bias",)))
QWEN3 = Family("qwen3", "Qwen3", qwen3, GgufSpec("qwen3"))
QWEN3_MOE = Family("qwen3_moe", "Qwen3Moe", qwen3_moe, GgufSpec("qwen3moe", limits=moe_limits), layer_keys=moe_keys)
