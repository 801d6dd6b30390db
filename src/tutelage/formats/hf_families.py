"""What each family's config.json means. Where a key is absent, it has the value that transformers gives it."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tutelage.config import (
    AttentionConfig,
    DeltaConfig,
    FeedForwardConfig,
    LatentConfig,
    LayerConfig,
    MixtureConfig,
    ModelConfig,
    YarnScaling,
)
from tutelage.errors import UserError
from tutelage.formats.hf_keys import REQUIRED, Keys
from tutelage.formats.hf_rotary import read_rotary, rotary_of

FULL, WINDOW, RECURRENT = "full_attention", "sliding_attention", "linear_attention"


def every(period: int, layers: int, other: str) -> list[str]:
    """Layer types of which each `period`th is full."""
    return [other if (index + 1) % period else FULL for index in range(layers)]


def _model(
    keys: Keys,
    width: int,
    context: int,
    layers: Iterable[LayerConfig],
    *,
    eps: float = 1e-6,
    tied: bool = False,
    vocabulary: int = REQUIRED,
) -> ModelConfig:
    layers = tuple(layers)
    for rotary in filter(None, (layer.mixer.rotary for layer in layers)):
        if isinstance(rotary.scaling, YarnScaling):
            context = max(context, int(rotary.scaling.factor * rotary.scaling.original_context))
    return ModelConfig(
        vocab_size=keys.take("vocab_size", vocabulary),
        width=width,
        context=context,
        layers=layers,
        norm_eps=keys.take("rms_norm_eps", eps),
        tied=keys.take("tie_word_embeddings", tied),
    )


def _uniform(
    keys: Keys,
    head_dim: int | None = None,
    theta: float = 10_000.0,
    share: float | None = None,
    **defaults: Any,
) -> ModelConfig:
    """Llama's shape, with no biases. Most families are a few changes to it."""
    width, heads, context = map(keys.take, ("hidden_size", "num_attention_heads", "max_position_embeddings"))
    head_dim = keys.take("head_dim", head_dim or width // heads)
    assert head_dim
    waves, _, growth = rotary_of(keys, head_dim, context, theta, share)
    mixer = AttentionConfig(heads, keys.take("num_key_value_heads", heads), head_dim, waves)
    if growth.rate:
        mixer = replace(mixer, query_rotary=replace(waves, growth=growth))
    mlp = FeedForwardConfig(keys.take("intermediate_size"), keys.activation(), gated=True)
    return _model(keys, width, context, [LayerConfig(mixer, mlp)] * keys.take("num_hidden_layers"), **defaults)


def _changed(config: ModelConfig, part: str, **changes: Any) -> ModelConfig:
    """Change each layer's "mixer" or "mlp". A list has a value for each layer."""
    layers = []
    for index, layer in enumerate(config.layers):
        own = {name: value[index] if isinstance(value, list) else value for name, value in changes.items()}
        layers.append(replace(layer, **{part: replace(getattr(layer, part), **own)}))
    return replace(config, layers=tuple(layers))


def _biased(keys: Keys, config: ModelConfig, *, mlp: bool) -> ModelConfig:
    bias = keys.take("attention_bias", False)
    config = _changed(config, "mixer", qkv_bias=bias, out_bias=bias)
    return _changed(config, "mlp", bias=keys.take("mlp_bias", False)) if mlp else config


def _windowed(keys: Keys, config: ModelConfig, usual: list[bool], size: int | None) -> ModelConfig:
    """`usual` says which layers have the window, if `use_sliding_window` is on and no list says so."""
    window, used = keys.take("sliding_window", size, nullable=True), keys.take("use_sliding_window", False)
    kinds = keys.layer_types([WINDOW if own else FULL for own in usual], FULL, WINDOW)
    return _changed(config, "mixer", window=[window if used and kind == WINDOW else None for kind in kinds])


def gpt2(keys: Keys) -> ModelConfig:
    width, heads = keys.take("n_embd"), keys.take("n_head")
    keys.expect(scale_attn_weights=True)
    activation = keys.activation("activation_function", "gelu_new")
    layer = LayerConfig(
        AttentionConfig(heads, heads, width // heads, qkv_bias=True, out_bias=True),
        FeedForwardConfig(keys.take("n_inner", 4 * width), activation, gated=False, bias=True),
    )
    return ModelConfig(
        vocab_size=keys.take("vocab_size"),
        width=width,
        context=keys.take("n_positions"),
        layers=(layer,) * keys.take("n_layer"),
        positions="learned",
        norm="layer",
        norm_eps=keys.take("layer_norm_epsilon", 1e-5),
        tied=keys.take("tie_word_embeddings", True),
    )


def llama(keys: Keys) -> ModelConfig:
    return _biased(keys, _uniform(keys), mlp=True)


def mistral(keys: Keys) -> ModelConfig:
    return _changed(_uniform(keys), "mixer", window=keys.take("sliding_window", 4096, nullable=True))


def ministral3(keys: Keys) -> ModelConfig:
    return _changed(_uniform(keys, 128, eps=1e-5), "mixer", window=keys.take("sliding_window", None))


def smollm3(keys: Keys) -> ModelConfig:
    config = _biased(keys, _uniform(keys, theta=2e6, tied=True), mlp=True)
    keys.skip("max_window_layers")
    period, rotary = keys.take("no_rope_layer_interval", 4), config.layers[0].mixer.rotary
    turns = keys.take("no_rope_layers", [(index + 1) % period for index in range(len(config.layers))])
    if len(turns) < len(config.layers):
        raise UserError(f"config.json has {len(turns)} no_rope_layers for {len(config.layers)} layers")
    config = _changed(config, "mixer", rotary=[rotary if own else None for own in turns])
    return _windowed(keys, config, [not own for own in turns[: len(config.layers)]], None)


def phi3(keys: Keys) -> ModelConfig:
    keys.expect(full_attn_mod=1, interpolate_factor=1)
    keys.skip("auto_map")
    return _changed(_uniform(keys, share=1.0, eps=1e-5), "mixer", window=keys.take("sliding_window", None))


def granite(keys: Keys) -> ModelConfig:
    config = _changed(_biased(keys, _uniform(keys), mlp=True), "mixer", scale=keys.take("attention_multiplier", 1.0))
    return replace(
        config,
        embedding_scale=keys.take("embedding_multiplier", 1.0),
        residual_scale=keys.take("residual_multiplier", 1.0),
        logit_scale=1 / keys.take("logits_scaling", 1.0),
    )


def granite4(keys: Keys) -> ModelConfig:
    keys.expect(normalization_function="rmsnorm", mlp_bias=False)
    config = _changed(granite(keys), "mlp", width=keys.take("shared_intermediate_size", 1024))
    if {"mamba", RECURRENT} & set(kinds := keys.take("layer_types", [RECURRENT])):
        raise UserError("it has Mamba layers, which Tutelage does not support")
    Keys({"layer_types": kinds}).layer_types([FULL] * len(config.layers), "attention", FULL)
    if keys.take("num_local_experts", 8):
        raise UserError("it has experts (num_local_experts), which Tutelage does not support in Granite")
    mamba = "n_heads", "n_groups", "d_state", "d_head", "d_conv", "expand", "chunk_size", "conv_bias", "proj_bias"
    keys.skip("init_method", "num_experts_per_tok", "time_step_limit", *(f"mamba_{key}" for key in mamba))
    rope = keys.choose("position_embedding_type", "nope", ["rope", "nope"]) == "rope"
    return config if rope else _changed(config, "mixer", rotary=None)


def _qwen_windows(keys: Keys, config: ModelConfig) -> ModelConfig:
    first = keys.take("max_window_layers", 28)
    return _windowed(keys, config, [index >= first for index in range(len(config.layers))], 4096)


def qwen2(keys: Keys) -> ModelConfig:
    return _qwen_windows(keys, _changed(_uniform(keys), "mixer", qkv_bias=True))


def qwen3(keys: Keys) -> ModelConfig:
    return _qwen_windows(keys, _changed(_biased(keys, _uniform(keys, 128), mlp=False), "mixer", qk_norm="each_head"))


def qwen3_moe(keys: Keys) -> ModelConfig:
    config = _changed(_biased(keys, _uniform(keys), mlp=False), "mixer", qk_norm="each_head")
    keys.skip("max_window_layers")
    config = _windowed(keys, config, [True] * len(config.layers), 4096)
    dense = config.layers[0].mlp
    assert isinstance(dense, FeedForwardConfig)
    mixture = MixtureConfig(
        keys.take("num_experts", keys.take("num_local_experts", 128)),
        keys.take("num_experts_per_tok"),
        replace(dense, width=keys.take("moe_intermediate_size")),
        shared=None,
        normalised=keys.take("norm_topk_prob", False),
        softmax=True,
    )
    if mixture.active > mixture.experts:
        raise UserError("config.json has num_experts_per_tok above num_experts")
    period, plain = keys.take("decoder_sparse_step", 1), keys.take("mlp_only_layers", [])
    layers = (
        layer if index in plain or (index + 1) % period else replace(layer, mlp=mixture)
        for index, layer in enumerate(config.layers)
    )
    return replace(config, layers=tuple(layers))


def qwen3_5(keys: Keys) -> ModelConfig:
    keys.expect(attn_output_gate=True, output_gate_type="swish")
    config = _changed(
        _biased(keys, _uniform(keys, 256, share=0.25), mlp=False), "mixer", qk_norm="each_head", gated=True
    )
    sizes = "num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    delta = DeltaConfig(*(keys.take(f"linear_{size}") for size in sizes))
    if delta.heads % delta.key_heads or delta.taps < 2 or getattr(config.layers[0].mlp, "activation", "") != "silu":
        raise UserError("config.json has linear_ sizes or a hidden_act that Gated DeltaNet cannot take")
    usual = every(keys.take("full_attention_interval", 4), len(config.layers), RECURRENT)
    kinds = keys.layer_types(usual, FULL, RECURRENT)
    layers = (
        layer if kind == FULL else replace(layer, mixer=delta) for layer, kind in zip(config.layers, kinds, strict=True)
    )
    return replace(config, layers=tuple(layers))


def deepseek(keys: Keys) -> ModelConfig:
    heads, context = keys.take("num_attention_heads"), keys.take("max_position_embeddings")
    key_dim, turned = keys.take("qk_nope_head_dim"), keys.take("qk_rope_head_dim")
    keys.expect(num_key_value_heads=heads, head_dim=turned, qk_head_dim=key_dim + turned, moe_layer_freq=1)
    keys.expect(scoring_func="sigmoid", topk_method="noaux_tc")
    keys.skip("auto_map", "num_nextn_predict_layers", "num_mtp_layers")  # code and draft layers that we do without
    rotary, sharpening, _ = rotary_of(keys, turned, context)
    mixer = LatentConfig(
        heads,
        keys.take("kv_lora_rank"),
        keys.take("q_lora_rank", 1536, nullable=True),
        key_dim,
        keys.take("v_head_dim"),
        rotary,
        scale=sharpening**2 / math.sqrt(key_dim + turned),
        interleaved=keys.take("rope_interleave", True),
        bias=keys.take("attention_bias", False),
    )
    activation = keys.activation()
    dense, expert = (FeedForwardConfig(keys.take(f"{of}intermediate_size"), activation, True) for of in ("", "moe_"))
    mixture = MixtureConfig(
        keys.take("n_routed_experts"),
        keys.take("num_experts_per_tok"),
        expert,
        replace(expert, width=shared * expert.width) if (shared := keys.take("n_shared_experts", 1)) else None,
        keys.take("n_group", 8),
        keys.take("topk_group", 4),
        keys.take("norm_topk_prob", True),
        keys.take("routed_scaling_factor", 2.5),
    )
    size = mixture.experts / mixture.groups
    if size % 1 or mixture.active > size * min(mixture.active_groups, mixture.groups) or size == 1 < mixture.groups:
        raise UserError("config.json has n_group, topk_group and num_experts_per_tok that do not fit n_routed_experts")
    first = keys.take("first_k_dense_replace", 3)
    layers = [
        LayerConfig(mixer, dense if index < first else mixture) for index in range(keys.take("num_hidden_layers"))
    ]
    return _model(keys, keys.take("hidden_size"), context, layers)


def _gemma(keys: Keys, context: int, layers: Iterable[LayerConfig], vocabulary: int) -> ModelConfig:
    width = keys.take("hidden_size")
    config = _biased(keys, _model(keys, width, context, layers, tied=True, vocabulary=vocabulary), mlp=False)
    cap = keys.take("final_logit_softcapping", None)
    return replace(config, embedding_scale=math.sqrt(width), logit_cap=cap, output_norms=True)


def _gemma_layer(keys: Keys, window: int) -> tuple[AttentionConfig, FeedForwardConfig]:
    """A window layer, less its positions."""
    heads = keys.take("num_attention_heads", 8), keys.take("num_key_value_heads", 4), keys.take("head_dim", 256)
    activation = keys.activation("hidden_activation", "gelu_pytorch_tanh")
    return (
        AttentionConfig(*heads, window=keys.take("sliding_window", window), qk_norm="each_head"),
        FeedForwardConfig(keys.take("intermediate_size"), activation, gated=True),
    )


def gemma3(keys: Keys) -> ModelConfig:
    (mixer, mlp), context = _gemma_layer(keys, 4096), keys.take("max_position_embeddings", 131_072)
    mixer, given = (
        replace(mixer, scale=keys.take("query_pre_attn_scalar", 256) ** -0.5),
        keys.take("rope_parameters", {}),
    )
    ropes = {
        WINDOW: {"rope_theta": keys.take("rope_local_base_freq", 1e4)},
        FULL: {"rope_theta": keys.take("rope_theta", 1e6)} | keys.take("rope_scaling", {}),
    }
    waves = {
        kind: read_rotary(Keys(rope | (given.get(kind) or {})), mixer.head_dim, context).waves
        for kind, rope in ropes.items()
    }
    mixers = {WINDOW: replace(mixer, rotary=waves[WINDOW]), FULL: replace(mixer, rotary=waves[FULL], window=None)}
    usual = every(keys.take("sliding_window_pattern", 6), keys.take("num_hidden_layers"), WINDOW)
    return _gemma(keys, context, (LayerConfig(mixers[kind], mlp) for kind in keys.layer_types(usual, *mixers)), 262_208)


def gemma4(keys: Keys, window: int = 512, per_layer_width: int = 256) -> ModelConfig:
    (usual, mlp), context = _gemma_layer(keys, window), keys.take("max_position_embeddings")
    keys.choose("use_bidirectional_attention", "vision", ["vision"])  # among an image's tokens
    depth = keys.take("num_hidden_layers")
    kinds = [*keys.layer_types(every(6, depth, WINDOW), FULL, WINDOW)[:-1], FULL]
    ropes, one_matrix = keys.take("rope_parameters"), keys.take("attention_k_eq_v", False)
    of_full = {"head_dim": keys.take("global_head_dim", 512)}
    if (kv_heads := keys.take("num_global_key_value_heads", None)) and one_matrix:
        of_full["num_key_value_heads"] = kv_heads
    listed = keys.take("per_layer_config", {index: of_full for index in range(depth) if kinds[index] == FULL})
    listed = {int(index): own for index, own in listed.items()}
    owners, wider = depth - keys.take("num_kv_shared_layers", 0), 1 + keys.take("use_double_wide_mlp", False)
    last = {kind: index for index, kind in enumerate(kinds[: max(0, owners)])}
    if set(last) != set(kinds):
        raise UserError("config.json has num_kv_shared_layers that leaves a type of layer with no keys")
    layers = []
    for index, kind in enumerate(kinds):
        own = Keys(listed.get(index, {}))
        head_dim = own.take("head_dim", usual.head_dim)
        mixer = replace(
            usual,
            kv_heads=own.take("num_key_value_heads", usual.kv_heads),
            head_dim=head_dim,
            rotary=read_rotary(Keys(ropes.get(kind) or {}), head_dim, context).waves,
            window=usual.window if kind == WINDOW else None,
            scale=1.0,
            v_norm=True,
            values_from_keys=one_matrix and kind == FULL,
            source=None if index < owners else last[kind],
        )
        own.refuse_rest()
        layers.append(LayerConfig(mixer, mlp if index < owners else replace(mlp, width=wider * mlp.width)))
    config, width = _gemma(keys, context, layers, 262_144), keys.take("hidden_size_per_layer_input", per_layer_width)
    if keys.take("vocab_size_per_layer_input", config.vocab_size) != config.vocab_size and width:
        raise UserError("config.json has a vocab_size_per_layer_input that is not its vocab_size")
    return replace(config, layer_scales=True, per_layer_width=width)
