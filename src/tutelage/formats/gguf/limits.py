"""llama.cpp has code for each architecture. What that code would compute differently is refused by name."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tutelage.config import (
    AttentionConfig,
    DeltaConfig,
    FactorScaling,
    LatentConfig,
    Llama3Scaling,
    LongScaling,
    MixtureConfig,
    ModelConfig,
    Scaling,
    YarnScaling,
)
from tutelage.errors import UserError
from tutelage.packing import GROUP

GEMMA = "gemma3", "gemma4"
WITH_FACTORS = "llama", "granite", "mistral3", "gemma4"  # which read a tensor of factors for their rotary frequencies


def check_expressible(architecture: str, config: ModelConfig) -> None:
    if names := dict.fromkeys(name for name, present in _lacking(architecture, config) if present):
        raise UserError(f"GGUF's {architecture} architecture cannot express {' or '.join(names)}.")


def _lacking(architecture: str, config: ModelConfig) -> Iterator[tuple[str, object]]:
    yield "a reward model's head", config.scalar
    owners = sum(layer.mixer.source is None for layer in config.layers)
    for index, layer in enumerate(config.layers):
        mixer, mixture = layer.mixer, layer.mlp if isinstance(layer.mlp, MixtureConfig) else None
        activation = (layer.mlp.expert if isinstance(layer.mlp, MixtureConfig) else layer.mlp).activation
        yield (
            f"the activation {activation}",
            activation != ("gelu_tanh" if architecture in ("gpt2", *GEMMA) else "silu"),
        )
        yield (
            "a sliding attention window",
            (mixer.window or config.context) < config.context and architecture not in GEMMA,
        )
        yield "a mixture with no shared expert", architecture == "deepseek2" and mixture and not mixture.shared
        if architecture == "qwen3moe":
            yield "layers without experts", not mixture
            yield "experts' weights that do not add up to 1", mixture and not mixture.normalised
        if mixer.rotary and mixer.rotary.scaling:
            fits = _scales_alike(architecture, mixer.rotary.scaling) and not (architecture in GEMMA and mixer.window)
            yield "this scaling of rotary positions", not fits
        yield (
            "queries that grow with their position",
            mixer.query_rotary
            and not (architecture == "mistral3" and isinstance(mixer.query_rotary.scaling, YarnScaling)),
        )
        yield "these layers without positions", architecture == "smollm3" and bool(mixer.rotary) == (index % 4 == 3)
        yield "keys shared from these layers", mixer.source not in (None, owners - (2 if mixer.window else 1))
        if isinstance(mixer, LatentConfig):
            yield "biases in attention", mixer.bias
        if isinstance(mixer, AttentionConfig):
            yield "biases in attention", mixer.qkv_bias and architecture not in ("gpt2", "llama", "qwen2", "granite")
            yield "biases in the MLP", getattr(layer.mlp, "bias", False) and architecture == "smollm3"
            yield "this size of head", architecture == "phi3" and mixer.heads * mixer.head_dim != config.width
        if isinstance(mixer, DeltaConfig):
            uneven = mixer.key_dim != mixer.value_dim or (mixer.heads > mixer.key_heads and mixer.value_dim % GROUP)
            yield "these sizes of recurrent heads", uneven
    kinds = {(bool(m.window), m.head_dim) for m in (x.mixer for x in config.layers) if isinstance(m, AttentionConfig)}
    yield "heads of these sizes", len(kinds) > len(dict(kinds))
    yield "a model with no attention layer", all(isinstance(layer.mixer, DeltaConfig) for layer in config.layers)


def _scales_alike(architecture: str, scaling: Scaling) -> bool:
    match scaling:
        case FactorScaling(factors):
            return architecture in WITH_FACTORS or (architecture == "gemma3" and len(set(factors)) == 1)
        case Llama3Scaling():
            return architecture in WITH_FACTORS
        case LongScaling():
            return architecture == "phi3"
        case YarnScaling(factor, original):
            usual = YarnScaling(factor, original, 1, 32, 1 + 0.1 * math.log(factor))
            level = architecture == "mistral3" and scaling == replace(usual, amplitude=1)
            return level or (scaling == usual and architecture not in ("deepseek2", *GEMMA))
