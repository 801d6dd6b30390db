"""SmolLM3: Llama with no positions (NoPE) in every fourth layer."""

from tutelage.config import ModelConfig
from tutelage.errors import UserError
from tutelage.models.config_reader import Keys, change_layers, with_windows
from tutelage.models.families import llama
from tutelage.models.family import Family, GgufSpec, Json


def parse(keys: Keys) -> ModelConfig:
    config, period = llama.parse(keys, theta=2e6, tied=True), keys.take("no_rope_layer_interval", 4)
    keys.skip("max_window_layers")
    depth, rope = len(config.layers), config.layers[0].mixer.rope
    has_rope = keys.take("no_rope_layers", [(index + 1) % period for index in range(depth)])  # 0 means NoPE
    if len(has_rope) < depth:
        raise UserError(f"config.json has {len(has_rope)} no_rope_layers for {depth} layers")
    config = change_layers(config, "mixer", rope=[rope if own else None for own in has_rope])
    return with_windows(keys, config, [not own for own in has_rope[:depth]], None)


def limits(config: ModelConfig) -> Json:
    return {
        "these layers without positions": any(bool(x.mixer.rope) == (i % 4 == 3) for i, x in enumerate(config.layers))
    }


SMOLLM3 = Family(
    "smollm3",
    "SmolLM3",
    parse,
    GgufSpec("smollm3", interleaved_rope=True, limits=limits),
    layer_keys=lambda layers: {"no_rope_layers": [int(bool(layer.mixer.rope)) for layer in layers]},
)
