"""llama.cpp has code for each architecture. What that code would compute differently is refused by name."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tutelage.config import FactorScaling, LongRopeScaling, ModelConfig, MoEConfig, Scaling, YarnScaling
from tutelage.errors import UserError
from tutelage.models.family import GgufSpec


def check_expressible(spec: GgufSpec, config: ModelConfig) -> None:
    if names := dict.fromkeys(name for name, present in _lacking(spec, config) if present):
        raise UserError(f"GGUF's {spec.architecture} architecture cannot express {' or '.join(names)}.")


def _lacking(spec: GgufSpec, config: ModelConfig) -> Iterator[tuple[str, object]]:
    """Features that llama.cpp lacks here, each with whether the model has it."""
    yield "a reward model's head", config.scalar
    yield "a model with no attention layer", len(config.recurrent) == len(config.layers)
    for layer in config.layers:
        mixer, mlp = layer.mixer, layer.mlp.expert if isinstance(layer.mlp, MoEConfig) else layer.mlp
        slides, scaling = "sliding_window" in spec.supports, mixer.rope.scaling if mixer.rope else None
        biased = getattr(mixer, "qkv_bias", False) or getattr(mixer, "bias", False)
        query_scaling = "query_scaling" in spec.supports and isinstance(scaling, YarnScaling)
        yield f"the activation {mlp.activation}", mlp.activation != spec.activation
        yield "a sliding attention window", not slides and (mixer.window or config.max_seq_len) < config.max_seq_len
        yield (
            "this scaling of rotary positions",
            scaling and (not _can_scale(spec, scaling) or (slides and mixer.window)),
        )
        yield "queries that grow with their position", mixer.query_rope and not query_scaling
        yield "biases in attention", biased and "attention_bias" not in spec.supports
        yield "biases in the MLP", mlp.bias and "mlp_bias" not in spec.supports
    yield from spec.limits(config).items()


def _can_scale(spec: GgufSpec, scaling: Scaling) -> bool:
    if isinstance(scaling, YarnScaling):  # llama.cpp has only the paper's betas and attention factor
        usual = math.isclose(scaling.amplitude, 1 + 0.1 * math.log(scaling.factor))
        kind = "yarn" if usual else "yarn_unscaled" if scaling.amplitude == 1 else None
        return kind in spec.rope_scalings and scaling == replace(scaling, beta_slow=1, beta_fast=32, truncate=True)
    if isinstance(scaling, LongRopeScaling):
        return "longrope" in spec.rope_scalings
    linear = isinstance(scaling, FactorScaling) and len(set(scaling.factors)) == 1
    return "factors" in spec.rope_scalings or (linear and "linear" in spec.rope_scalings)
