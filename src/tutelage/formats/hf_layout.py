"""Which of our modules each module of a Hugging Face checkpoint holds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from tutelage.models.family import GATE_UP_DOWN, Family, Names
from tutelage.models.transformer import Transformer

NOT_TEXT = re.compile(r"(model\.)?(visual|vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector|mtp)\..*")

# The usual names in transformers, which a family's own override. Those of a layer's modules are relative to the layer.
_NAMES = {"embedding": "model.embed_tokens", "norm": "model.norm", "unembedding": "lm_head", "score": "score"}
_NAMES |= {"mixer_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm", "mlp.router": "mlp.gate"}
_NAMES |= {"mixer.out": "self_attn.o_proj", "mlp_out_norm": "post_feedforward_layernorm"}
_NAMES |= {f"mixer.{x}": f"self_attn.{x}_proj" for x in "qkv"} | {
    f"mixer.{x}_norm": f"self_attn.{x}_norm" for x in "qk"
}
_NAMES |= {f"mlp.{x}": f"mlp.{x}_proj" for x in GATE_UP_DOWN} | {
    f"mlp.shared.{x}": f"mlp.shared_experts.{x}_proj" for x in GATE_UP_DOWN
}


@dataclass
class Place:
    """A checkpoint's module, and those of ours that it stacks along their outputs."""

    name: str
    ours: list[str]
    tensors: dict[str, str]  # the attribute of ours, such as "weight" -> the tensor's name in the checkpoint
    transposed: bool  # GPT-2 stores its layers' matrices as [inputs, outputs]
    offset: float  # Gemma 3 and Qwen3.5 store RMSNorm weights as w - 1


def layout(family: Family, model: Transformer, stored_as: Sequence[int] | None = None) -> list[Place]:
    """`stored_as` gives each layer's index in the checkpoint, if the model has only some of them."""
    places: dict[str, Place] = {}
    usual = {**_NAMES, **family.names}
    scopes: list[tuple[str, str, nn.Module, Names]] = [("", "", model, usual)]  # our prefix, theirs, module, names
    for index, (layer, config) in enumerate(zip(model.layers.values(), model.config.layers, strict=True)):
        prefix = f"{family.layers_prefix}.{stored_as[index] if stored_as else index}."
        scopes.append((f"layers.{index}.", prefix, layer, {**usual, **family.layer_names(config)}))
    for our_prefix, prefix, scope, names in scopes:
        for ours, module in scope.named_modules():
            theirs = f"{ours}_proj" if re.fullmatch(r"mlp\.experts\.\d+\.\w+", ours) else names.get(ours)
            if theirs is not None and module.state_dict() and (name := (prefix + theirs).rstrip(".")):
                own = [key for key in module.state_dict(keep_vars=True) if "." not in key]
                tensors = {key: f"{name}.{names.get(f'{ours}.{key}'.lstrip('.'), key)}" for key in own}
                offset = float(ours.endswith("norm") and family.zero_centered(ours))
                place = places.setdefault(name, Place(name, [], tensors, family.conv1d and scope is not model, offset))
                place.ours.append((our_prefix + ours).rstrip("."))
    return list(places.values())


def embedding_name(family: Family) -> str:
    return bare(f"{family.names.get('embedding', _NAMES['embedding'])}.weight")


def bare(name: str) -> str:
    """A tensor's name without the prefixes that differ between checkpoints of one model."""
    return re.sub(r"^((transformer|model|language_model)\.)*", "", name)
