"""Qwen3.5: three Gated DeltaNet layers to each layer of gated attention."""

from tutelage.config import GatedDeltaNetConfig, ModelConfig
from tutelage.errors import UserError
from tutelage.models.config_reader import FULL, LINEAR, Keys, attention_bias, full_every, llama_like, with_mixer
from tutelage.models.family import Family, GgufSpec, Json
from tutelage.packing import GROUP

_DELTA = {"mixer": "linear_attn", "mixer.qkv": "linear_attn.in_proj_qkv", "mixer.gate": "linear_attn.in_proj_z"}
_DELTA |= {"mixer.write": "linear_attn.in_proj_b", "mixer.fade": "linear_attn.in_proj_a"}
_DELTA |= {"mixer.out_norm": "linear_attn.norm", "mixer.out": "linear_attn.out_proj"}


def parse(keys: Keys) -> ModelConfig:
    keys.expect(attn_output_gate=True, output_gate_type="swish")
    config = llama_like(
        keys, head_dim=256, partial_rotary=0.25, qk_norm="each_head", gated=True, **attention_bias(keys)
    )
    sizes = "num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    delta = GatedDeltaNetConfig(*(keys.take(f"linear_{size}") for size in sizes))
    activation = getattr(config.layers[0].mlp, "activation", "")
    if delta.heads % delta.key_heads or delta.conv_kernel_size < 2 or activation != "silu":
        raise UserError("config.json has linear_ sizes or a hidden_act that Gated DeltaNet cannot take")
    usual = full_every(keys.take("full_attention_interval", 4), len(config.layers), LINEAR)
    return with_mixer(config, delta, [kind == LINEAR for kind in keys.layer_types(usual, FULL, LINEAR)])


def limits(config: ModelConfig) -> Json:
    deltas = [mixer for mixer in config.recurrent if isinstance(mixer, GatedDeltaNetConfig)]
    uneven = any(x.key_dim != x.value_dim or (x.heads > x.key_heads and x.value_dim % GROUP) for x in deltas)
    return {"these sizes of recurrent heads": uneven}


QWEN3_5 = Family(
    "qwen3_5_text",
    "Qwen3_5",
    parse,
    GgufSpec(
        "qwen35",
        {"mlp_norm": "post_attention_norm"},
        gated_deltanet=True,
        metadata=lambda _: {"rope_dimension_sections": [11, 11, 10, 0]},  # an image's axes; text is the same on each
        limits=limits,
    ),
    names={"mixer.taps": "conv1d.weight", "mixer.fade_offset": "dt_bias", "mixer.fade_log_rate": "A_log"},
    layer_names=lambda layer: _DELTA if isinstance(layer.mixer, GatedDeltaNetConfig) else {},
    zero_centered=lambda norm: norm != "mixer.out_norm",
    multimodal_type="qwen3_5",
    multimodal_tied=False,
    multimodal_peft=False,
)
