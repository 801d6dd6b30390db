"""config.json to `ModelConfig`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tutelage.config import DeltaConfig, MixtureConfig, ModelConfig
from tutelage.errors import UserError
from tutelage.formats import hf_families as families
from tutelage.formats.hf_keys import REQUIRED, Keys


class Family(NamedTuple):
    name: str  # how its classes in transformers start
    parse: Callable[[Keys], ModelConfig]


FAMILIES = {
    "gpt2": Family("GPT2", families.gpt2),
    "llama": Family("Llama", families.llama),
    "mistral": Family("Mistral", families.mistral),
    "ministral3": Family("Ministral3", families.ministral3),
    "smollm3": Family("SmolLM3", families.smollm3),
    "phi3": Family("Phi3", families.phi3),
    "granite": Family("Granite", families.granite),
    "granitemoehybrid": Family("GraniteMoeHybrid", families.granite4),
    "qwen2": Family("Qwen2", families.qwen2),
    "qwen3": Family("Qwen3", families.qwen3),
    "qwen3_moe": Family("Qwen3Moe", families.qwen3_moe),
    "qwen3_5_text": Family("Qwen3_5", families.qwen3_5),
    "deepseek_v3": Family("DeepseekV3", families.deepseek),
    "gemma3_text": Family("Gemma3", families.gemma3),
    "gemma4_text": Family("Gemma4", families.gemma4),
    "gemma4_unified_text": Family("Gemma4Unified", partial(families.gemma4, window=1024, per_layer_width=0)),
}

# Models with a vision or audio tower, and the family of their text model.
WITH_TOWERS = {"mistral3": "mistral"} | {name.removesuffix("_text"): name for name in FAMILIES if "_text" in name}


def architecture(family: str, scalar: bool) -> str:
    """The name of the class in transformers."""
    scorer = "Text" * family.endswith("_text") + "ForSequenceClassification"
    return FAMILIES[family].name + (scorer if scalar else "LMHeadModel" if family == "gpt2" else "ForCausalLM")


def text_model(raw: dict[str, Any]) -> dict[str, Any]:
    """The config of the text model alone."""
    if not (family := WITH_TOWERS.get(raw.get("model_type", ""))):
        return raw
    text = {"model_type": family} | (raw.get("text_config") or {})
    kept = "eos_token_id", "bos_token_id", "pad_token_id", "quantization_config", "id2label", "label2id"
    text |= {key: raw[key] for key in kept if raw.get(key) is not None}
    text["tie_word_embeddings"] = text.get("tie_word_embeddings") or raw.get(
        "tie_word_embeddings", "qwen" not in family
    )
    if text["model_type"] in FAMILIES:
        scalar = any(name.endswith("Classification") for name in raw.get("architectures") or [])
        text["architectures"] = [architecture(text["model_type"], scalar)]
    return text


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    keys = Keys(raw)
    family = keys.choose("model_type", REQUIRED, FAMILIES)
    writer, scorer = [architecture(family, scalar=False)], [architecture(family, scalar=True)]
    scalar = keys.choose("architectures", writer, [writer, scorer]) == scorer
    config = FAMILIES[family].parse(keys)
    keys.refuse_rest()
    return replace(config, scalar=scalar)


def with_layers(raw: dict[str, Any], kept: Sequence[int]) -> dict[str, Any]:
    """The config of a model made of some of this one's layers."""
    family, whole = raw["model_type"], parse_config(raw)
    if whole.layer_scales:
        raise UserError("its layers depend on their places, so none can be left out")
    layers = [whole.layers[index] for index in kept]
    changed = raw | {"n_layer" if family == "gpt2" else "num_hidden_layers": len(kept)}
    if raw.get("layer_types") or family.endswith("_text"):
        changed["layer_types"] = [
            families.RECURRENT if isinstance(mixer, DeltaConfig) else families.WINDOW if mixer.window else families.FULL
            for mixer in (layer.mixer for layer in layers)
        ]
    if family == "smollm3":
        changed["no_rope_layers"] = [int(bool(layer.mixer.rotary)) for layer in layers]
    if family == "qwen3_moe":
        plain = [index for index, layer in enumerate(layers) if not isinstance(layer.mlp, MixtureConfig)]
        changed |= {"mlp_only_layers": plain, "decoder_sparse_step": 1}
    for key in {"first_k_dense_replace", "max_window_layers"} & raw.keys():  # layers differ from this one on
        changed[key] = sum(index < raw[key] for index in kept)
    return changed
