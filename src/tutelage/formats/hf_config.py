"""config.json to `ModelConfig`."""

from collections.abc import Sequence
from dataclasses import replace

from tutelage.config import ModelConfig, RecurrentConfig, YarnScaling
from tutelage.errors import UserError
from tutelage.models.config_reader import FULL, LINEAR, REQUIRED, SLIDING, Keys
from tutelage.models.family import Family, Json, families


def text_family(raw: Json) -> Family | None:
    """If the config is of a model with a vision or audio tower, the usual family of its text model."""
    return next((each for each in families().values() if each.multimodal_type == raw.get("model_type", "")), None)


def text_model(raw: Json) -> Json:
    """The config of the text model alone."""
    if not (usual := text_family(raw)):
        return raw
    text = {"model_type": usual.model_type} | (raw.get("text_config") or {})
    kept = "eos_token_id", "bos_token_id", "pad_token_id", "quantization_config", "id2label", "label2id"
    text |= {key: raw[key] for key in kept if raw.get(key) is not None}
    text["tie_word_embeddings"] = text.get("tie_word_embeddings") or raw.get(
        "tie_word_embeddings", usual.multimodal_tied
    )
    scalar = any(name.endswith("Classification") for name in raw.get("architectures") or [])
    return text | {"architectures": [family_of(text).architecture(scalar)]}


def family_of(raw: Json) -> Family:
    return families()[Keys(raw).choose("model_type", REQUIRED, families())]


def parse_config(raw: Json) -> ModelConfig:
    keys, family = Keys(raw), family_of(raw)
    keys.skip("model_type")
    causal_lm, classifier = [family.architecture(scalar=False)], [family.architecture(scalar=True)]
    scalar = keys.choose("architectures", causal_lm, [causal_lm, classifier]) == classifier
    config = family.parse(keys)
    keys.refuse_rest()
    # Users turn YaRN on and leave max_position_embeddings as it was.
    yarns = [rope.scaling for rope in config.ropes if isinstance(rope.scaling, YarnScaling)]
    return replace(
        config,
        scalar=scalar,
        max_seq_len=max([config.max_seq_len, *(int(x.factor * x.original_max_seq_len) for x in yarns)]),
    )


def with_layers(raw: Json, kept: Sequence[int]) -> Json:
    """The config of a model made of some of this one's layers."""
    family, whole = family_of(raw), parse_config(raw)
    if whole.layer_scales:
        raise UserError("its layers depend on their places, so none can be left out")
    layers = [whole.layers[index] for index in kept]
    changed = raw | {family.num_layers_key: len(kept)}
    kinds = [
        LINEAR if isinstance(x.mixer, RecurrentConfig) else SLIDING if x.mixer.window else FULL for x in whole.layers
    ]
    if raw.get("layer_types") or len(set(kinds)) > 1:
        changed["layer_types"] = [kinds[index] for index in kept]
    for key in {"first_k_dense_replace", "max_window_layers"} & raw.keys():  # the index from which layers differ
        changed[key] = sum(index < raw[key] for index in kept)
    return changed | family.layer_keys(layers)
