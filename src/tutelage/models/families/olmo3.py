"""OLMo 3 (2025): a norm after each sublayer and none before, and three sliding-window layers to each full one."""

from dataclasses import replace

from tutelage.config import ModelConfig
from tutelage.models.config_reader import (
    SLIDING,
    Keys,
    attention_bias,
    change_layers,
    full_every,
    llama_like,
    read_rope,
    rope_by_layer_type,
)
from tutelage.models.family import Family, GgufSpec, Json


def parse(keys: Keys) -> ModelConfig:
    theta, window = keys.take("rope_theta", 500_000.0), keys.take("sliding_window", 4096, nullable=True)
    settings = rope_by_layer_type(keys, theta, theta)
    config = llama_like(keys, eps=1e-5, qk_norm="all_heads", **attention_bias(keys))
    kinds = keys.layer_types(full_every(4, len(config.layers), SLIDING), *settings)
    ropes = [read_rope(settings[kind], config.attentions[0].head_dim, config.max_seq_len)[0] for kind in kinds]
    config = change_layers(config, "mixer", rope=ropes, window=[window if x == SLIDING else None for x in kinds])
    return replace(config, input_norms=False, output_norms=True)


def limits(config: ModelConfig) -> Json:
    return {
        "a head that is tied to the embedding": config.tied,
        "this size of head": any(mixer.heads * mixer.head_dim != config.hidden_size for mixer in config.attentions),
        "a rope_theta for each type of layer": len({rope.theta for rope in config.ropes}) > 1,
    }


_GGUF = GgufSpec("olmo2", supports=("sliding_window",), limits=limits)
OLMO3 = Family("olmo3", "Olmo3", parse, _GGUF, names={"mixer_out_norm": "post_attention_layernorm"})
