"""A model's tensors under llama.cpp's names. Our groups are its Q8_0 and Q4_0 blocks, so no value is rounded again."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor, nn

from tutelage.config import FactorScaling, LatentConfig, Llama3Scaling, LongScaling, ModelConfig
from tutelage.formats.gguf.limits import WITH_FACTORS
from tutelage.model.delta import GatedDelta
from tutelage.model.positions import frequencies
from tutelage.model.projection import Projection
from tutelage.model.transformer import Transformer
from tutelage.packing import GROUP, integers_and_scales
from tutelage.quant.rounding import Quantized

Stored = tuple[str, np.ndarray, Type]

_OUTER = {"embedding": "token_embd", "learned": "position_embd", "norm": "output_norm", "unembedding": "output"}
_OUTER |= {"per_layer.table": "per_layer_token_embd", "per_layer.projection": "per_layer_model_proj"}
_OUTER |= {"per_layer.norm": "per_layer_proj_norm"}
_NEIGHBOURS = "llama", "smollm3", "granite", "mistral3"  # where llama.cpp rotates neighbours, and we halves
_PARTS = "gate", "up", "down"
_LAYER = {
    "mixer_norm": "attn_norm",
    "mlp_norm": "ffn_norm",
    "mixer.out": "attn_output",
    **{f"mixer.{part}": f"attn_{part}" for part in ("q", "k", "v", "q_norm", "k_norm")},
    **{f"mlp.{part}": f"ffn_{part}" for part in _PARTS},
    **{f"mlp.shared.{part}": f"ffn_{part}_shexp" for part in _PARTS},
    "mixer.q_down": "attn_q_a",
    "mixer.kv_down": "attn_kv_a_mqa",
    "mixer.kv_norm": "attn_kv_a_norm",
    "mixer.kv_up": "attn_kv_b",
    "mixer_out_norm": "post_attention_norm",
    "mlp_out_norm": "post_ffw_norm",
    "inlet.gate": "inp_gate",
    "inlet.out": "proj",
    "inlet.norm": "post_norm",
}
_LOW_RANK_QUERY = {"mixer.q": "attn_q_b", "mixer.q_norm": "attn_q_a_norm"}


def tensors(architecture: str, model: Transformer) -> Iterator[Stored]:
    modules = dict(model.named_modules())
    for ours, theirs in _OUTER.items():
        if ours in modules:
            yield from _stacked(theirs, [modules[ours]])
    for rotary in model.rotaries:
        factors = (frequencies(replace(rotary, scaling=None)) / frequencies(rotary)).clamp(max=1e30)
        if isinstance(rotary.scaling, LongScaling):
            yield from map(_floats, ("rope_factors_short.weight", "rope_factors_long.weight"), factors)
        elif isinstance(rotary.scaling, Llama3Scaling | FactorScaling) and architecture in WITH_FACTORS:
            yield _floats("rope_freqs.weight", factors[0])
    for index, layer in model.layers.items():
        yield from _layer(architecture, f"blk.{index}.", dict(layer.named_modules()), model.config)


def _layer(architecture: str, prefix: str, modules: dict[str, Any], model: ModelConfig) -> Iterator[Stored]:
    mixer = modules["mixer"]
    if architecture in ("gpt2", "phi3"):
        yield from _stacked(prefix + "attn_qkv", [modules.pop(f"mixer.{part}") for part in "qkv"])
    if architecture == "phi3":
        yield from _stacked(prefix + "ffn_up", [modules.pop("mlp.gate"), modules.pop("mlp.up")])
    if architecture == "qwen35":
        yield from _stacked(prefix + "post_attention_norm", [modules.pop("mlp_norm")])
    if architecture == "gemma3":  # llama.cpp has its own scale for the scores, and knows the 27B model by its depth
        theirs = (model.width // mixer.config.heads if len(model.layers) == 62 else mixer.config.head_dim) ** -0.5
        yield _floats(prefix + "attn_q_norm.weight", modules.pop("mixer.q_norm").weight * (mixer.config.scale / theirs))
    if model.layer_scales:
        yield _floats(prefix + "layer_output_scale.weight", modules[""].scale)
    if isinstance(mixer, GatedDelta):
        yield from _recurrent(prefix, mixer)
        del modules["mixer.out"], modules["mixer.q_norm"], modules["mixer.k_norm"]
    for ours, name in (_LAYER | (_LOW_RANK_QUERY if "mixer.q_down" in modules else {})).items():
        if ours in modules:
            yield from _stacked(prefix + name, [modules[ours]], _order(architecture, ours, modules))
    if router := modules.get("mlp.router"):
        yield _floats(prefix + "ffn_gate_inp.weight", router.get_parameter("weight"))
        if not router.config.softmax:
            yield _floats(prefix + "exp_probs_b.bias", router.get_parameter("bias"))
        experts = list(modules["mlp.experts"].children())
        for part in _PARTS:
            [(name, rows, kind)] = _stacked(f"{prefix}ffn_{part}_exps", [getattr(expert, part) for expert in experts])
            yield name, rows.reshape(len(experts), -1, rows.shape[1]), kind


def _recurrent(prefix: str, mixer: GatedDelta) -> Iterator[Stored]:
    """Heads that share keys are neighbours for us. For llama.cpp, the key heads take turns."""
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


def _order(architecture: str, name: str, modules: dict[str, Any]) -> Tensor | slice:
    """The order of a matrix's rows: llama.cpp may rotate other pairs than we do."""
    config = modules["mixer"].config
    if isinstance(config, LatentConfig) and not config.interleaved and name in ("mixer.q", "mixer.kv_down"):
        head = config.rotary.width + (config.key_dim if name == "mixer.q" else config.rank)
    elif architecture in _NEIGHBOURS and config.rotary and name in ("mixer.q", "mixer.k"):
        head = config.head_dim
    else:
        return slice(None)
    rows, turned = torch.arange(modules[name].outputs).view(-1, head), config.rotary.width
    rows[:, -turned:] = rows[:, -turned:].unflatten(1, (2, -1)).mT.flatten(1).clone()
    return rows.flatten()


def _stacked(name: str, modules: list[Any], order: Tensor | slice = slice(None)) -> Iterator[Stored]:
    """The weight and the bias of some modules, one below another."""
    rows, kinds = zip(*map(_rows, modules), strict=True)
    yield f"{name}.weight", torch.cat(rows)[order].numpy(), kinds[0]
    if modules[0].bias is not None:
        yield _floats(f"{name}.bias", torch.cat([module.bias for module in modules])[order])


def _rows(module: nn.Module) -> tuple[Tensor, Type]:
    """Rows that do not fill whole blocks are given as the floats that they stand for."""
    if not isinstance(module, Quantized) or module.inputs % GROUP:
        weight = module.dense() if isinstance(module, Projection) else module.get_parameter("weight")
        return weight.detach().float(), Type.F32
    integers, scales = integers_and_scales(module.packed)
    if module.packed.bits == 4:  # a byte holds values i and i + 16, each plus 8
        low, high = (integers + 8).view(torch.uint8).chunk(2, dim=2)
        integers = low | high << 4
    blocks = torch.cat([scales.contiguous()[..., None].view(torch.uint8), integers.view(torch.uint8)], dim=2)
    return blocks.flatten(1), Type.Q4_0 if module.packed.bits == 4 else Type.Q8_0


def _floats(name: str, tensor: Tensor) -> Stored:
    return name, tensor.detach().float().numpy(), Type.F32
