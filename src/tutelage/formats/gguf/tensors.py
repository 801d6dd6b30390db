"""A model's tensors under llama.cpp's names. Our groups are its Q8_0 and Q4_0 blocks, so no value is rounded again."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor, nn

from tutelage.config import FactorScaling, Llama3Scaling, LongRopeScaling, MLAConfig, ModelConfig
from tutelage.models.family import GATE_UP_DOWN, GgufSpec, Names
from tutelage.models.gated_deltanet import GatedDeltaNet
from tutelage.models.linear import Linear
from tutelage.models.mamba2 import Mamba2
from tutelage.models.quant.rounding import Quantized
from tutelage.models.rope import frequencies
from tutelage.models.short_conv import ShortConv
from tutelage.models.transformer import Transformer
from tutelage.packing import GROUP, integers_and_scales

Stored = tuple[str, np.ndarray, Type]

_OUTER = {"embedding": "token_embd", "learned": "position_embd", "norm": "output_norm", "unembedding": "output"}
_OUTER |= {"per_layer.table": "per_layer_token_embd", "per_layer.projection": "per_layer_model_proj"}
_OUTER |= {"per_layer.norm": "per_layer_proj_norm"}
_LAYER = {"mixer_norm": "attn_norm", "mixer.out": "attn_output", "mixer_out_norm": "post_attention_norm"}
_LAYER |= {f"mixer.{x}": f"attn_{x}" for x in ("q", "k", "v", "q_norm", "k_norm")} | {"mixer.q_down": "attn_q_a"}
_LAYER |= {"mixer.kv_down": "attn_kv_a_mqa", "mixer.kv_norm": "attn_kv_a_norm", "mixer.kv_up": "attn_kv_b"}
_LAYER |= {f"mlp.{x}": f"ffn_{x}" for x in GATE_UP_DOWN} | {f"mlp.shared.{x}": f"ffn_{x}_shexp" for x in GATE_UP_DOWN}
_LAYER |= {"mlp_norm": "ffn_norm", "mlp_out_norm": "post_ffw_norm"}
_LAYER |= {"inlet.gate": "inp_gate", "inlet.out": "proj", "inlet.norm": "post_norm"}
_LOW_RANK_QUERY = {"mixer.q": "attn_q_b", "mixer.q_norm": "attn_q_a_norm"}
_MIXERS: dict[type, Names] = {
    Mamba2: {"mixer.in_proj": "ssm_in", "mixer.conv": "ssm_conv1d", "mixer.norm": "ssm_norm", "mixer.out": "ssm_out"},
    ShortConv: {
        "mixer.in_proj": "shortconv.in_proj",
        "mixer.conv": "shortconv.conv",
        "mixer.out": "shortconv.out_proj",
    },
}


def tensors(spec: GgufSpec, model: Transformer) -> Iterator[Stored]:
    modules = dict(model.named_modules())
    for ours, theirs in _OUTER.items():
        if ours in modules:
            yield from _stacked(spec.names.get(ours, theirs), [modules[ours]])
    for rotary in model.ropes:
        factors = (frequencies(replace(rotary, scaling=None)) / frequencies(rotary)).clamp(max=1e30)
        if isinstance(rotary.scaling, LongRopeScaling):
            yield from map(_floats, ("rope_factors_short.weight", "rope_factors_long.weight"), factors)
        elif isinstance(rotary.scaling, Llama3Scaling | FactorScaling) and "factors" in spec.rope_scalings:
            yield _floats("rope_freqs.weight", factors[0])
    for index, layer in model.layers.items():
        yield from _layer(spec, f"blk.{index}.", dict(layer.named_modules()), model.config)


def _layer(spec: GgufSpec, prefix: str, modules: dict[str, Any], model: ModelConfig) -> Iterator[Stored]:
    mixer = modules["mixer"]
    if not model.input_norms:
        del modules["mixer_norm"], modules["mlp_norm"]
    if spec.attention_scale:
        correction = mixer.config.scale / spec.attention_scale(model)
        yield _floats(prefix + "attn_q_norm.weight", modules.pop("mixer.q_norm").weight * correction)
    if model.layer_scales:
        yield _floats(prefix + "layer_output_scale.weight", modules[""].scale)
    if isinstance(mixer, GatedDeltaNet):
        yield from _gated_deltanet(prefix, mixer)
        del modules["mixer.out"], modules["mixer.q_norm"], modules["mixer.k_norm"]
    if isinstance(mixer, Mamba2):
        yield _floats(prefix + "ssm_dt.bias", mixer.dt_bias)
        yield _floats(prefix + "ssm_a", -mixer.a_log.exp()[:, None])
        yield _floats(prefix + "ssm_d", mixer.skip[:, None])
    own = _LOW_RANK_QUERY if "mixer.q_down" in modules else _MIXERS.get(type(mixer), {})
    names = {**_LAYER, **own, **spec.names}
    for name in dict.fromkeys(names.values()):
        if fused := [ours for ours in modules if names.get(ours) == name]:
            yield from _stacked(prefix + name, [modules[ours] for ours in fused], _order(spec, fused[0], modules))
    if router := modules.get("mlp.router"):
        yield _floats(prefix + "ffn_gate_inp.weight", router.get_parameter("weight"))
        if not router.config.softmax:
            yield _floats(prefix + "exp_probs_b.bias", router.get_parameter("bias"))
        experts = list(modules["mlp.experts"].children())
        for part in GATE_UP_DOWN:
            [(name, rows, kind)] = _stacked(f"{prefix}ffn_{part}_exps", [getattr(expert, part) for expert in experts])
            yield name, rows.reshape(len(experts), -1, rows.shape[1]), kind


def _gated_deltanet(prefix: str, mixer: GatedDeltaNet) -> Iterator[Stored]:
    """Value heads go with key heads in the order 0 0 1 1 here, and 0 1 0 1 in llama.cpp."""
    config = mixer.config
    heads = torch.arange(config.heads).view(config.key_heads, -1).T.flatten()
    values, keys = torch.arange(config.widths[2]).view(config.heads, -1)[heads].flatten(), sum(config.widths[:2])
    channels = torch.cat([torch.arange(keys), keys + values])
    yield from _stacked(prefix + "attn_qkv", [mixer.qkv], channels)
    yield from _stacked(prefix + "attn_gate", [mixer.gate], values)
    yield from _stacked(prefix + "ssm_beta", [mixer.write], heads)
    yield from _stacked(prefix + "ssm_alpha", [mixer.fade], heads)
    yield from _stacked(prefix + "ssm_norm", [mixer.out_norm])
    yield _floats(prefix + "ssm_conv1d.weight", mixer.taps[channels, 0])
    yield _floats(prefix + "ssm_dt.bias", mixer.fade_offset[heads])
    yield _floats(prefix + "ssm_a", -mixer.fade_log_rate[heads].exp())
    rows, kind = _rows(mixer.out)
    if config.heads > config.key_heads:  # a head's columns are whole blocks
        rows = rows.unflatten(1, (config.heads, -1))[:, heads].flatten(1)
    yield prefix + "ssm_out.weight", rows.numpy(), kind


def _order(spec: GgufSpec, name: str, modules: dict[str, Any]) -> Tensor | slice:
    """The order of a Q or K matrix's rows. Our RoPE pairs a head's two halves, and llama.cpp's may pair neighbours."""
    config = modules["mixer"].config
    if isinstance(config, MLAConfig) and not config.interleaved and name in ("mixer.q", "mixer.kv_down"):
        head = config.rope.dim + (config.key_dim if name == "mixer.q" else config.rank)
    elif spec.interleaved_rope and config.rope and name in ("mixer.q", "mixer.k"):
        head = config.head_dim
    else:
        return slice(None)
    rows, rope_dim = torch.arange(modules[name].outputs).view(-1, head), config.rope.dim
    rows[:, -rope_dim:] = rows[:, -rope_dim:].unflatten(1, (2, -1)).mT.flatten(1).clone()
    return rows.flatten()


def _stacked(name: str, modules: list[Any], order: Tensor | slice = slice(None)) -> Iterator[Stored]:
    """The weights, and any biases, of these modules, concatenated along their outputs."""
    rows, kinds = zip(*map(_rows, modules), strict=True)
    yield f"{name}.weight", torch.cat(rows)[order].numpy(), kinds[0]
    if modules[0].bias is not None:
        yield _floats(f"{name}.bias", torch.cat([module.bias for module in modules])[order])


def _rows(module: nn.Module) -> tuple[Tensor, Type]:
    """A matrix as GGUF stores it. One whose rows are not whole blocks of 32 is dequantized."""
    if not isinstance(module, Quantized) or module.inputs % GROUP:
        weight = module.dense() if isinstance(module, Linear) else module.get_parameter("weight")
        return (weight[:, 0] if weight.ndim == 3 else weight).detach().float(), Type.F32  # a convolution's is [D, 1, K]
    integers, scales = integers_and_scales(module.packed)
    if module.packed.bits == 4:  # a byte holds values i and i + 16, each plus 8
        low, high = (integers + 8).view(torch.uint8).chunk(2, dim=2)
        integers = low | high << 4
    blocks = torch.cat([scales.contiguous()[..., None].view(torch.uint8), integers.view(torch.uint8)], dim=2)
    return blocks.flatten(1), Type.Q4_0 if module.packed.bits == 4 else Type.Q8_0


def _floats(name: str, tensor: Tensor) -> Stored:
    return name, tensor.detach().float().numpy(), Type.F32
