"""Saves a LoRA model's trained weights as a PEFT adapter."""

import json
import re
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from tutelage.formats.files import write_json
from tutelage.formats.hf_layout import layout
from tutelage.formats.hf_model import load_family, tower_family
from tutelage.formats.hub import Source
from tutelage.formats.tensors import open_tensors, write_tensors
from tutelage.models.family import Family
from tutelage.models.linear import Linear
from tutelage.models.lora import SCALE, LoRA, TunedRows
from tutelage.models.transformer import Transformer


def save_adapter(folder: Path, model: Transformer, base: Source, facts: dict[str, Any]) -> None:
    """`facts` are what the tuned model adds to its base's config.json, such as a reward model's shift."""
    family = load_family(base)
    # transformers may load the base with its vision tower, whose matrices have the same short names.
    beside_tower = (usual := tower_family(base)) and usual.multimodal_peft
    tensors, ranks, tokens = {}, {}, {}
    places = layout(family, model)
    for place in places:
        modules = [model.get_submodule(name) for name in place.ours]
        name = re.sub(r"^model\.", "model.language_model.", place.name) if beside_tower else place.name
        prefix, short = f"base_model.model.{name}", name.rpartition(".")[2]
        if updates := [module for module in modules if isinstance(module, LoRA)]:
            # Where the checkpoint stacks Q, K and V, their three updates are one of three times the rank.
            tensors[f"{prefix}.lora_A.weight"] = a = torch.cat([update.a for update in updates])
            tensors[f"{prefix}.lora_B.weight"] = torch.block_diag(*(update.b for update in updates))
            ranks[short] = len(a)
        elif isinstance(modules[0], TunedRows):
            tensors[f"{prefix}.token_adapter.trainable_tokens_delta"] = modules[0].rows
            tokens[short] = modules[0].ids.tolist()
    if model.score:
        tensors["base_model.model.score.weight"] = model.score.weight

    rank = min(ranks.values())
    write_tensors(folder / "adapter_model.safetensors", tensors, config=json.dumps(facts))
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if model.score else "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "target_modules": rf".*language_model.*\.({'|'.join(sorted(ranks))})" if beside_tower else sorted(ranks),
        "r": rank,
        "lora_alpha": SCALE * rank,
        "rank_pattern": {name: r for name, r in ranks.items() if r != rank},
        "alpha_pattern": {name: SCALE * r for name, r in ranks.items() if r != rank},
        "fan_in_fan_out": any(place.transposed for place in places),
        "trainable_token_indices": tokens or None,
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", config)


def read_updates(folder: Path, model: Transformer, family: Family) -> dict[str, tuple[Tensor, Tensor]]:
    """A and B for each of a model's projections, from an adapter that `save_adapter` wrote, if there is one."""
    updates: dict[str, tuple[Tensor, Tensor]] = {}
    if (path := folder / "adapter_model.safetensors").is_file():
        with open_tensors(path) as file:
            names = {name.replace(".language_model.", "."): name for name in file.keys()}  # noqa: SIM118
            for place in layout(family, model):
                if name := names.get(f"base_model.model.{place.name}.lora_A.weight"):
                    a, b = file.get_tensor(name), file.get_tensor(name.replace("lora_A", "lora_B"))
                    outputs = [cast(Linear, model.get_submodule(ours)).outputs for ours in place.ours]
                    parts = len(outputs)
                    for i, ours in enumerate(place.ours if sum(outputs) == len(b) else ()):
                        updates[ours] = a.chunk(parts)[i], b.split(outputs)[i].chunk(parts, dim=1)[i].contiguous()
    return updates
