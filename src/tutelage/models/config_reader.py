"""Reads a config.json key by key. Every key is understood, known to change nothing, or refused by name.

A key that is absent has the value that transformers gives it.
"""

import math
import re
from dataclasses import replace
from typing import Any

from tutelage.config import (
    Activation,
    AttentionConfig,
    FactorScaling,
    LayerConfig,
    Llama3Scaling,
    LongRopeScaling,
    MixerConfig,
    MLPConfig,
    ModelConfig,
    QueryScaling,
    RopeConfig,
    Scaling,
    YarnScaling,
)
from tutelage.errors import UserError

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"  # the values in layer_types
REQUIRED: Any = object()

_ACTIVATIONS: dict[str, Activation] = {"relu": "relu", "silu": "silu", "swish": "silu", "gelu": "gelu"}
_ACTIVATIONS |= {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_ROPE_TYPES = "default", "linear", "llama3", "yarn", "longrope", "proportional"
# Keys with no bearing on the logits: bookkeeping, other heads, and settings for generating or training, where
# requests and --dropout decide.
_INERT = re.compile(
    r"_.*|.*_version|.*_token_id|.*_pdrop|.*dropout|summary_.*|unsloth_.*|output_.*|transformers\.js_config|(torch_)?dtype"
    r"|use_cache|return_dict|initializer_range|id2label|label2id|num_labels|problem_type|task_specific_params"
    r"|tokenizer_class|is_llama_config|pretraining_tp|n_ctx|n_special|reorder_and_upcast_attn|chunk_size_feed_forward"
    r"|gradient_checkpointing|m(ax|in)_length|do_sample|temperature|top_[kp]|typical_p|num_beam.*|num_return_sequences"
    r"|(length|repetition)_penalty|use_bfloat16|is_decoder|reward_shift|aux_loss_alpha|seq_aux|ep_size"
    r"|cache_implementation|router_aux_loss_coef|m(amba_ssm_dtype|tp_.*|rope_.*)"
)


class Keys:
    """A JSON object whose keys are taken one by one, so that those left over can be refused."""

    def __init__(self, raw: dict[str, Any]) -> None:
        self._left = dict(raw)

    def take(self, key: str, default: Any = REQUIRED, *, nullable: bool = False) -> Any:
        value = self._left.pop(key, default)
        value = default if value is None and not nullable else value
        if value is REQUIRED:
            raise UserError(f"config.json lacks {key}")
        return value

    def choose(self, key: str, default: Any, choices: Any) -> Any:
        value = self.take(key, default)
        if value not in list(choices):
            raise UserError(f"config.json asks for {key} = {value!r}; supported: {', '.join(map(str, choices))}")
        return value

    def expect(self, **values: Any) -> None:
        """Refuse these keys if they have any other value."""
        for key, value in values.items():
            self.choose(key, value, [value])

    def skip(self, *keys: str) -> None:
        for key in keys:
            self._left.pop(key, None)

    def activation(self, key: str = "hidden_act", default: str = "silu") -> Activation:
        return _ACTIVATIONS[self.choose(key, default, _ACTIVATIONS)]

    def layer_types(self, default: list[str], *known: str) -> list[str]:
        kinds = self.take("layer_types", default)
        if unknown := set(kinds) - set(known):
            raise UserError(f"config.json asks for layer_types {', '.join(unknown)}, which Tutelage does not support")
        if len(kinds) != len(default):
            raise UserError(f"config.json has {len(kinds)} layer_types for {len(default)} layers")
        return kinds

    def refuse_rest(self) -> None:
        if unknown := [key for key, value in self._left.items() if value and not _INERT.fullmatch(key)]:
            raise UserError(f"config.json asks for {', '.join(unknown)}, which Tutelage does not support")


def llama_like(
    keys: Keys,
    head_dim: int | None = None,
    theta: float = 10_000.0,
    partial_rotary: float | None = None,
    eps: float = 1e-6,
    tied: bool = False,
    intermediate_size: int = REQUIRED,
    **attention: Any,
) -> ModelConfig:
    """Llama's shape, with `attention` as fields of each `AttentionConfig`. The other arguments are keys' defaults."""
    hidden_size, heads, max_seq_len = map(keys.take, ("hidden_size", "num_attention_heads", "max_position_embeddings"))
    size, kv_heads = keys.take("head_dim", head_dim or hidden_size // heads), keys.take("num_key_value_heads", heads)
    rope, _, query_scaling = model_rope(keys, size, max_seq_len, theta, partial_rotary)
    query_rope = replace(rope, growth=query_scaling) if query_scaling.rate else None
    mixer = AttentionConfig(heads, kv_heads, size, rope, query_rope=query_rope, **attention)
    layer = LayerConfig(
        mixer, MLPConfig(keys.take("intermediate_size", intermediate_size), keys.activation(), gated=True)
    )
    eps, tied = keys.take("rms_norm_eps", eps), keys.take("tie_word_embeddings", tied)
    layers = (layer,) * keys.take("num_hidden_layers")
    return ModelConfig(keys.take("vocab_size"), hidden_size, max_seq_len, layers, norm_eps=eps, tied=tied)


def attention_bias(keys: Keys) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "out_bias"), keys.take("attention_bias", False))


def change_layers(config: ModelConfig, part: str, **changes: Any) -> ModelConfig:
    """Replace fields of each layer's "mixer" or "mlp". A list has one value for each layer."""
    layers = []
    for index, layer in enumerate(config.layers):
        own = {name: value[index] if isinstance(value, list) else value for name, value in changes.items()}
        layers.append(replace(layer, **{part: replace(getattr(layer, part), **own)}))
    return replace(config, layers=tuple(layers))


def with_mixer(config: ModelConfig, mixer: MixerConfig, where: list[bool]) -> ModelConfig:
    """Put another mixer in place of some layers' attention."""
    layers = zip(config.layers, where, strict=True)
    return replace(config, layers=tuple(replace(layer, mixer=mixer) if chosen else layer for layer, chosen in layers))


def with_windows(keys: Keys, config: ModelConfig, sliding: list[bool], size: int | None) -> ModelConfig:
    """Apply use_sliding_window. `sliding` and `size` are the defaults of layer_types and sliding_window."""
    window, used = keys.take("sliding_window", size, nullable=True), keys.take("use_sliding_window", False)
    kinds = keys.layer_types([SLIDING if own else FULL for own in sliding], FULL, SLIDING)
    return change_layers(config, "mixer", window=[window if used and kind == SLIDING else None for kind in kinds])


def full_every(period: int, layers: int, other: str) -> list[str]:
    """layer_types in which every `period`th layer has full attention."""
    return [other if (index + 1) % period else FULL for index in range(layers)]


def model_rope(
    keys: Keys, head_dim: int, max_seq_len: int, theta: float = 10_000.0, partial_rotary: float | None = None
) -> tuple[RopeConfig, float, QueryScaling]:
    """`read_rope` for all layers. transformers 4 wrote rope_theta and rope_scaling; 5 writes rope_parameters."""
    settings = {"rope_theta": keys.take("rope_theta", theta)}
    settings["partial_rotary_factor"] = keys.take("partial_rotary_factor", partial_rotary or 1.0)
    settings |= keys.take("rope_parameters", {}) | keys.take("rope_scaling", {})
    if partial_rotary and (original := keys.take("original_max_position_embeddings", None)):  # where Phi keeps it
        settings["original_max_position_embeddings"] = original
    return read_rope(settings, head_dim, max_seq_len, partial=bool(partial_rotary))


def rope_by_layer_type(keys: Keys, sliding_theta: float, full_theta: float) -> dict[str, dict[str, Any]]:
    """The settings for `read_rope` of each layer type. The rope_scaling of transformers 4 is for the full layers."""
    given = Keys(keys.take("rope_parameters", {}))
    sliding = {"rope_theta": sliding_theta} | given.take(SLIDING, {})
    full = {"rope_theta": full_theta} | keys.take("rope_scaling", {}) | given.take(FULL, {})
    given.refuse_rest()
    return {SLIDING: sliding, FULL: full}


def read_rope(
    settings: dict[str, Any], head_dim: int, max_seq_len: int, partial: bool = False
) -> tuple[RopeConfig, float, QueryScaling]:
    """The RoPE, the factor that DeepSeek's YaRN applies to whole queries and keys, and Llama 4's query scaling."""
    rope = Keys(settings)
    kind = rope.choose("rope_type", rope.take("type", "default"), _ROPE_TYPES)
    if not partial and kind != "proportional":
        rope.expect(partial_rotary_factor=1.0)
    dim = int(head_dim * rope.take("partial_rotary_factor", 1.0))
    original = rope.take("original_max_position_embeddings", max_seq_len)
    factor = rope.take("factor", 1.0 if kind == "proportional" else max_seq_len / original)
    scaling: Scaling | None = None
    mscale = 1.0
    if kind == "linear":
        scaling = FactorScaling((factor,) * (dim // 2))
    if kind == "proportional":  # the frequencies are those of a whole head, with the lowest set to zero
        scaling, dim = FactorScaling((factor,) * (dim // 2) + (math.inf,) * (head_dim // 2 - dim // 2)), head_dim
    if kind == "llama3":
        scaling = Llama3Scaling(factor, original, rope.take("low_freq_factor"), rope.take("high_freq_factor"))
    if kind == "longrope":
        amplitude = rope.take("attention_factor", math.sqrt(1 + math.log(max(factor, 1), original)))
        short, long = (tuple(map(float, rope.take(f"{length}_factor"))) for length in ("short", "long"))
        if not len(short) == len(long) == dim // 2:
            raise UserError(f"config.json needs {dim // 2} numbers in each of short_factor and long_factor")
        scaling = LongRopeScaling(short, long, original, amplitude)
    if kind == "yarn":  # YaRN's attention factor is 1 + 0.1 ln(factor). DeepSeek weighs the logarithm by the mscales
        above, below, log = rope.take("mscale", 0), rope.take("mscale_all_dim", 0), 0.1 * math.log(max(factor, 1))
        mscale += below * log
        amplitude = rope.take("attention_factor", (1 + above * log) / (1 + below * log) if above and below else 1 + log)
        betas = rope.take("beta_slow", 1), rope.take("beta_fast", 32)
        scaling = YarnScaling(factor, original, *betas, amplitude, rope.take("truncate", True))
    config = RopeConfig(dim, rope.take("rope_theta"), scaling)
    query_scaling = QueryScaling(rope.take("llama_4_scaling_beta", 0), original)
    rope.skip("max_position_embeddings")
    rope.refuse_rest()
    return config, mscale, query_scaling
