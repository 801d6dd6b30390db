"""LFM2 and LFM2.5: gated short convolutions, with attention in about one layer in three."""

from collections.abc import Sequence
from dataclasses import replace

from tutelage.config import LayerConfig, ModelConfig, ShortConvConfig
from tutelage.errors import UserError
from tutelage.models.config_reader import FULL, Keys, llama_like, with_mixer
from tutelage.models.family import Family, GgufSpec, Json
from tutelage.packing import round_up

CONV = "conv"  # its value in layer_types

_NAMES = {"norm": "model.embedding_norm", "mixer_norm": "operator_norm", "mlp_norm": "ffn_norm"}
_NAMES |= {"mlp.gate": "feed_forward.w1", "mlp.up": "feed_forward.w3", "mlp.down": "feed_forward.w2"}
_NAMES |= {"mixer.out": "self_attn.out_proj"} | {f"mixer.{x}_norm": f"self_attn.{x}_layernorm" for x in "qk"}
_CONV = {"mixer.in_proj": "conv.in_proj", "mixer.conv": "conv.conv", "mixer.out": "conv.out_proj"}
# Published checkpoints also hold settings of Liquid's own trainer, and second names for sizes. transformers reads none.
_UNREAD = (
    *("block_dim", "block_norm_eps", "block_mlp_init_scale", "block_out_init_scale", "block_use_xavier_init"),
    *("conv_dim", "conv_dim_out", "conv_use_xavier_init", "num_heads", "theta"),
    *("block_ffn_te_autocast", "ffn_te_autocast", "block_sequence_parallel_norm_across_tp"),
    "sequence_parallel_norm_across_tp",
)


def parse(keys: Keys) -> ModelConfig:
    keys.expect(conv_bias=False, block_use_swiglu=True, use_pos_enc=True, hidden_act="silu")
    keys.skip(*_UNREAD)
    config = llama_like(keys, theta=1e6, tied=True, intermediate_size=intermediate_size(keys), qk_norm="each_head")
    config = replace(config, norm_eps=keys.take("norm_eps", 1e-5), tied=keys.take("tie_embedding", config.tied))
    conv = ShortConvConfig(config.hidden_size, keys.take("conv_L_cache", 3))
    if conv.conv_kernel_size < 2:
        raise UserError("config.json has a conv_L_cache of less than 2")
    attending = keys.take("full_attn_idxs", indices := range(len(config.layers)))
    kinds = keys.layer_types([FULL if index in attending else CONV for index in indices], FULL, CONV)
    return with_mixer(config, conv, [kind == CONV for kind in kinds])


def intermediate_size(keys: Keys) -> int:
    """The given size is usually that of an ungated MLP. Two thirds of it gives a gated one as many weights."""
    size = keys.take("block_ff_dim", keys.take("intermediate_size", 12288))
    multiplier = keys.take("block_ffn_dim_multiplier", 1.0, nullable=True)
    multiple = keys.take("block_multiple_of", 256)
    if not keys.take("block_auto_adjust_ff_dim", True):
        return size
    return 2 * size // 3 if multiplier is None else round_up(int(multiplier * (2 * size // 3)), multiple)


def layer_keys(layers: Sequence[LayerConfig]) -> Json:
    kinds = [CONV if isinstance(layer.mixer, ShortConvConfig) else FULL for layer in layers]
    return {"layer_types": kinds, "full_attn_idxs": None}


def metadata(config: ModelConfig) -> Json:
    return {"shortconv_l_cache": max((mixer.conv_kernel_size for mixer in config.recurrent), default=3)}


LFM2 = Family(
    "lfm2",
    "Lfm2",
    parse,
    GgufSpec("lfm2", {"norm": "token_embd_norm"}, metadata=metadata),
    layer_keys=layer_keys,
    names=_NAMES,
    layer_names=lambda layer: _CONV if isinstance(layer.mixer, ShortConvConfig) else {},
)
