"""A model's shape as GGUF metadata."""

from gguf import ExpertGatingFuncType, GGUFWriter, RopeScalingType

from tutelage.config import (
    AttentionConfig,
    DeltaConfig,
    FactorScaling,
    FeedForwardConfig,
    LatentConfig,
    LongScaling,
    MixtureConfig,
    ModelConfig,
    Waves,
    YarnScaling,
)
from tutelage.formats.gguf.limits import GEMMA, WITH_FACTORS

ARCHITECTURES = {  # where llama.cpp's name is not the family's
    "granitemoehybrid": "granite",
    "mistral": "llama",
    "ministral3": "mistral3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "deepseek_v3": "deepseek2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
}


def describe(writer: GGUFWriter, config: ModelConfig) -> None:
    mixers, mlps = [layer.mixer for layer in config.layers], [layer.mlp for layer in config.layers]
    dense = [mlp.width for mlp in mlps if isinstance(mlp, FeedForwardConfig)]
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_block_count(len(config.layers))
    writer.add_feed_forward_length(_each(dense or [0]))
    (writer.add_layer_norm_eps if config.norm == "layer" else writer.add_layer_norm_rms_eps)(config.norm_eps)
    if isinstance(latent := mixers[0], LatentConfig):
        _latent(writer, latent)
        writer.add_leading_dense_block_count(len(dense))
    else:
        _attention(writer, config, [mixer for mixer in mixers if isinstance(mixer, AttentionConfig)])
    if writer.arch == "qwen35":
        _recurrent(writer, config)
    if writer.arch == "granite":
        writer.add_embedding_scale(config.embedding_scale)
        writer.add_residual_scale(config.residual_scale)
        writer.add_logit_scale(1 / config.logit_scale)
        writer.add_rope_scaling_finetuned(bool(config.rotaries))  # llama.cpp's switch for Granite's RoPE
    if writer.arch in GEMMA:
        writer.add_final_logit_softcapping(config.logit_cap or 0)
    if writer.arch == "gemma4":
        writer.add_shared_kv_layers(sum(mixer.source is not None for mixer in mixers))
        writer.add_embedding_length_per_layer_input(config.per_layer_width)
    if isinstance(mixture := mlps[-1], MixtureConfig):
        _mixture(writer, mixture)


def _each(values: list[int]) -> int | list[int]:
    return values if len(set(values)) > 1 else values[0]


def _attention(writer: GGUFWriter, config: ModelConfig, mixers: list[AttentionConfig]) -> None:
    """The usual keys describe the full layers. Gemma has further ones for its window layers."""
    full, near = min(mixers, key=lambda mixer: bool(mixer.window)), max(mixers, key=lambda mixer: bool(mixer.window))
    writer.add_head_count(full.heads)
    writer.add_head_count_kv(_each([mixer.kv_heads for mixer in mixers]))
    writer.add_key_length(full.head_dim)
    writer.add_value_length(full.head_dim)
    if full.rotary:
        _rotary(writer, full.rotary)
    if full.query_rotary:
        writer.add_attn_temperature_scale(full.query_rotary.growth.rate)
    if writer.arch == "granite" and full.scale:
        writer.add_attention_scale(full.scale)
    if writer.arch in GEMMA and near.rotary:
        writer.add_sliding_window(near.window or config.context)
        writer.add_sliding_window_pattern([bool(mixer.window) for mixer in mixers])
        writer.add_key_length_swa(near.head_dim)
        writer.add_value_length_swa(near.head_dim)
        writer.add_rope_dimension_count_swa(near.rotary.width)
        writer.add_rope_freq_base_swa(near.rotary.theta)


def _latent(writer: GGUFWriter, mixer: LatentConfig) -> None:
    """The expanded form, which keeps the latent's matrix whole, and so its quantized values."""
    _rotary(writer, mixer.rotary)
    writer.add_head_count(mixer.heads)
    writer.add_head_count_kv(mixer.heads)
    writer.add_key_length(mixer.key_dim + mixer.rotary.width)
    writer.add_value_length(mixer.value_dim)
    writer.add_q_lora_rank(mixer.query_rank or 0)
    writer.add_kv_lora_rank(mixer.rank)


def _recurrent(writer: GGUFWriter, config: ModelConfig) -> None:
    mixers = [layer.mixer for layer in config.layers]
    delta = next((mixer for mixer in mixers if isinstance(mixer, DeltaConfig)), DeltaConfig(1, 1, 1, 1, 2))
    writer.add_array("qwen35.attention.recurrent_layers", [isinstance(mixer, DeltaConfig) for mixer in mixers])
    writer.add_rope_dimension_sections([11, 11, 10, 0])  # for an image's axes. Text has one position on all three
    writer.add_ssm_conv_kernel(delta.taps)
    writer.add_ssm_state_size(delta.key_dim)
    writer.add_ssm_group_count(delta.key_heads)
    writer.add_ssm_time_step_rank(delta.heads)
    writer.add_ssm_inner_size(delta.heads * delta.value_dim)


def _rotary(writer: GGUFWriter, rotary: Waves) -> None:
    writer.add_rope_dimension_count(rotary.width)
    writer.add_rope_freq_base(rotary.theta)
    match rotary.scaling:
        case YarnScaling() as yarn:
            writer.add_rope_scaling_type(RopeScalingType.YARN)
            writer.add_rope_scaling_factor(yarn.factor)
            writer.add_rope_scaling_orig_ctx_len(yarn.original_context)
            if yarn.amplitude == 1:
                writer.add_rope_scaling_yarn_log_mul(1)
        case LongScaling() as long:
            writer.add_rope_scaling_orig_ctx_len(long.original_context)
            writer.add_rope_scaling_attn_factors(long.amplitude)
        case FactorScaling(factors) if writer.arch not in WITH_FACTORS:
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(factors[0])


def _mixture(writer: GGUFWriter, config: MixtureConfig) -> None:
    writer.add_expert_count(config.experts)
    writer.add_expert_used_count(config.active)
    writer.add_expert_feed_forward_length(config.expert.width)
    if config.shared:
        writer.add_expert_shared_count(config.shared.width // config.expert.width)
        writer.add_expert_group_count(config.groups)
        writer.add_expert_group_used_count(config.active_groups)
        writer.add_expert_weights_norm(config.normalised)
        writer.add_expert_weights_scale(config.scale)
        writer.add_expert_gating_func(ExpertGatingFuncType.SIGMOID)
