"""New models. A preset is a config.json, so its model loads wherever that family does. The depth sets every size."""

import math
from typing import NamedTuple

import torch

from tutelage import ops
from tutelage.config import QueryScaling, RopeConfig
from tutelage.formats.hf_config import parse_config
from tutelage.models.family import Json, families
from tutelage.models.rope import frequencies
from tutelage.models.transformer import Transformer
from tutelage.packing import GROUP

INIT_STD = 0.02


class Recipe(NamedTuple):
    """How a preset is trained, which its config.json does not say."""

    dropout: float = 0.0
    sinusoids: bool = False  # whether the position embedding is a fixed table of them


def recipe_of(preset: str | None) -> Recipe:
    return _RECIPES.get(preset, Recipe())


_RECIPES: dict[str | None, Recipe] = {"classic": Recipe(dropout=0.1, sinusoids=True)}  # Vaswani et al., 2017


def preset_config(preset: str, depth: int, vocab_size: int, context: int) -> Json:
    """Every size is a multiple of the quantization group, so that every matrix can be quantized."""
    width = GROUP * depth
    heads = depth // 2 if depth >= 8 and depth % 2 == 0 else depth
    [family] = (each for each in families().values() if preset in each.presets)
    common = {"vocab_size": vocab_size, "tie_word_embeddings": True, "bos_token_id": None, "eos_token_id": 0}
    return {"model_type": family.model_type} | common | family.presets[preset](width, heads, depth, context)


@torch.no_grad()
def new_model(preset: str, raw: Json, seed: int) -> Transformer:
    """As in GPT-2, the N matrices that write to the residual stream start scaled by 1 / sqrt(N)."""
    model, generator = Transformer(parse_config(raw)), torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            adds = name.endswith((".out.weight", ".down.weight"))
            weight.normal_(0, INIT_STD / math.sqrt(2 * len(model.layers) if adds else 1), generator=generator)
        elif name.endswith("bias"):
            weight.zero_()
    # Sinusoids (Vaswani et al., 2017, section 3.5), scaled down because GPT-2's format cannot scale the embedding up.
    if model.learned and recipe_of(preset).sinusoids:
        places, waves = torch.arange(model.config.max_seq_len), frequencies(RopeConfig(model.config.hidden_size))
        model.learned.weight.copy_(ops.sincos(places, waves, 4 * INIT_STD, QueryScaling()))
    return model
