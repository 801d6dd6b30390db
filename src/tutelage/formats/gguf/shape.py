"""A model's shape as GGUF metadata."""

from gguf import ExpertGatingFuncType, GGUFWriter, RopeScalingType

from tutelage.config import (
    FactorScaling,
    GatedDeltaNetConfig,
    LongRopeScaling,
    MLAConfig,
    ModelConfig,
    MoEConfig,
    RopeConfig,
    YarnScaling,
)
from tutelage.models.family import GgufSpec


def describe(writer: GGUFWriter, spec: GgufSpec, config: ModelConfig) -> None:
    dense = [layer.mlp.intermediate_size for layer in config.layers if not isinstance(layer.mlp, MoEConfig)]
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_seq_len)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(len(config.layers))
    writer.add_feed_forward_length(_each(dense or [0]))
    (writer.add_layer_norm_eps if config.norm == "layer" else writer.add_layer_norm_rms_eps)(config.norm_eps)
    if isinstance(mla := config.layers[0].mixer, MLAConfig):
        _rope(writer, spec, mla.rope)
        _mla(writer, mla)
        writer.add_leading_dense_block_count(len(dense))
    else:
        _attention(writer, spec, config)
    if spec.gated_deltanet:
        _gated_deltanet(writer, config)
    if config.moes:
        _moe(writer, config.moes[-1])
    for name, value in spec.metadata(config).items():
        getattr(writer, f"add_{name}")(value)


def _each(values: list[int]) -> int | list[int]:
    return values if len(set(values)) > 1 else values[0]


def _attention(writer: GGUFWriter, spec: GgufSpec, config: ModelConfig) -> None:
    """The usual keys describe the full layers, and the _swa keys the sliding-window layers."""
    mixers = config.attentions
    full, swa = (pick(mixers, key=lambda mixer: bool(mixer.window)) for pick in (min, max))
    writer.add_head_count(full.heads)
    listed = mixers if spec.gated_deltanet else [layer.mixer for layer in config.layers]
    writer.add_head_count_kv(_each([getattr(mixer, "kv_heads", 0) for mixer in listed]))
    writer.add_key_length(full.head_dim)
    writer.add_value_length(full.head_dim)
    if full.rope:
        _rope(writer, spec, full.rope)
    if full.query_rope:
        writer.add_attn_temperature_scale(full.query_rope.growth.rate)
    if "sliding_window" in spec.supports and swa.rope:
        writer.add_sliding_window(swa.window or config.max_seq_len)
        writer.add_sliding_window_pattern([bool(mixer.window) for mixer in mixers])
        writer.add_key_length_swa(swa.head_dim)
        writer.add_value_length_swa(swa.head_dim)
        writer.add_rope_dimension_count_swa(swa.rope.dim)
        writer.add_rope_freq_base_swa(swa.rope.theta)


def _mla(writer: GGUFWriter, mixer: MLAConfig) -> None:
    """The unabsorbed form, which keeps kv_b_proj in one piece, and so keeps its quantized values."""
    writer.add_head_count(mixer.heads)
    writer.add_head_count_kv(mixer.heads)
    writer.add_key_length(mixer.key_dim + mixer.rope.dim)
    writer.add_value_length(mixer.value_dim)
    writer.add_q_lora_rank(mixer.q_lora_rank or 0)
    writer.add_kv_lora_rank(mixer.rank)


def _gated_deltanet(writer: GGUFWriter, config: ModelConfig) -> None:
    mixers = [layer.mixer for layer in config.layers]
    delta = next(
        (mixer for mixer in mixers if isinstance(mixer, GatedDeltaNetConfig)), GatedDeltaNetConfig(1, 1, 1, 1, 2)
    )
    writer.add_array(
        f"{writer.arch}.attention.recurrent_layers", [isinstance(mixer, GatedDeltaNetConfig) for mixer in mixers]
    )
    # Ollama ignores that list, and takes every nth layer for attention.
    writer.add_full_attention_interval(mixers.index(config.attentions[0]) + 1)
    writer.add_ssm_conv_kernel(delta.conv_kernel_size)
    writer.add_ssm_state_size(delta.key_dim)
    writer.add_ssm_group_count(delta.key_heads)
    writer.add_ssm_time_step_rank(delta.heads)
    writer.add_ssm_inner_size(delta.heads * delta.value_dim)


def _rope(writer: GGUFWriter, spec: GgufSpec, rotary: RopeConfig) -> None:
    writer.add_rope_dimension_count(rotary.dim)
    writer.add_rope_freq_base(rotary.theta)
    match rotary.scaling:
        case YarnScaling() as yarn:
            writer.add_rope_scaling_type(RopeScalingType.YARN)
            writer.add_rope_scaling_factor(yarn.factor)
            writer.add_rope_scaling_orig_ctx_len(yarn.original_max_seq_len)
            if yarn.amplitude == 1:
                writer.add_rope_scaling_yarn_log_mul(1)
        case LongRopeScaling() as long:
            writer.add_rope_scaling_orig_ctx_len(long.original_max_seq_len)
            writer.add_rope_scaling_attn_factors(long.amplitude)
        case FactorScaling(factors) if "factors" not in spec.rope_scalings:
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(factors[0])


def _moe(writer: GGUFWriter, config: MoEConfig) -> None:
    writer.add_expert_count(config.experts)
    writer.add_expert_used_count(config.active)
    writer.add_expert_feed_forward_length(config.expert.intermediate_size)
    if config.shared:
        writer.add_expert_shared_count(config.shared.intermediate_size // config.expert.intermediate_size)
        writer.add_expert_group_count(config.groups)
        writer.add_expert_group_used_count(config.active_groups)
        writer.add_expert_weights_norm(config.normalised)
        writer.add_expert_weights_scale(config.scale)
        writer.add_expert_gating_func(ExpertGatingFuncType.SIGMOID)
