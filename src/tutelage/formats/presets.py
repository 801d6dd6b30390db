"""New models. A preset is a config.json, so its model loads wherever that family does. The depth sets every size."""

import math
from typing import Any

import torch

from tutelage import ops
from tutelage.config import Growth, Waves
from tutelage.formats.hf_config import parse_config
from tutelage.model.positions import frequencies
from tutelage.model.transformer import Transformer
from tutelage.packing import GROUP, round_up

SPREAD = 0.02  # of the starting weights


def preset_config(preset: str, depth: int, vocab_size: int, context: int) -> dict[str, Any]:
    """Every matrix has rows of whole groups, so that all of it can be quantized."""
    width = GROUP * depth
    heads = depth // 2 if depth >= 8 and depth % 2 == 0 else depth
    common: dict[str, Any] = {
        "vocab_size": vocab_size,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": 0,
    }
    if preset in ("classic", "gpt2"):
        sizes = {"n_embd": width, "n_head": heads, "n_layer": depth, "n_positions": context}
        return (
            {"model_type": "gpt2", "activation_function": "relu" if preset == "classic" else "gelu_new"}
            | common
            | sizes
        )
    common |= {
        "hidden_size": width,
        "intermediate_size": 8 * depth // 3 * GROUP,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "max_position_embeddings": context,
        "rope_theta": 10_000.0,
    }
    if preset == "llama":
        return {"model_type": "llama"} | common
    return {"model_type": "deepseek_v3"} | common | {
        "q_lora_rank": round_up(3 * width // 4, GROUP),
        "kv_lora_rank": round_up(width // 2, GROUP),
        "qk_nope_head_dim": width // heads,
        "qk_rope_head_dim": width // heads // 2,
        "v_head_dim": width // heads,
        "first_k_dense_replace": min(1, depth - 1),
        "moe_intermediate_size": round_up(width // 4, GROUP),
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_shared_experts": 2,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.0,
        "num_nextn_predict_layers": 0,
    }  # fmt: skip


@torch.no_grad()
def new_model(preset: str, raw: dict[str, Any], seed: int) -> Transformer:
    """As in GPT-2, the matrices that add to the residual stream start smaller, by the root of their number."""
    model, generator = Transformer(parse_config(raw)), torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            adds = name.endswith((".out.weight", ".down.weight"))
            weight.normal_(0, SPREAD / math.sqrt(2 * len(model.layers) if adds else 1), generator=generator)
        elif name.endswith("bias"):
            weight.zero_()
    if model.learned and preset == "classic":  # the paper scales the embedding up instead, which the layout cannot say
        places, waves = torch.arange(model.config.context), frequencies(Waves(model.config.width))
        model.learned.weight.copy_(ops.sincos(places, waves, 4 * SPREAD, Growth()))
    return model
