"""Gemma 4, dense: Gemma 3 with per-layer embeddings, and with last layers that reuse earlier keys and values."""

from dataclasses import replace
from functools import partial

from tutelage.config import LayerConfig, ModelConfig
from tutelage.errors import UserError
from tutelage.models.config_reader import FULL, SLIDING, Keys, full_every, read_rope
from tutelage.models.families.gemma3 import NAMES, gemma, sliding_layer
from tutelage.models.family import Family, GgufSpec, Json

_NAMES = NAMES | {"": "", "scale": "layer_scalar", "per_layer.table": "model.embed_tokens_per_layer"}
_NAMES |= {"per_layer.projection": "model.per_layer_model_projection", "inlet.gate": "per_layer_input_gate"}
_NAMES |= {"per_layer.norm": "model.per_layer_projection_norm", "inlet.out": "per_layer_projection"}
_NAMES |= {"inlet.norm": "post_per_layer_input_norm"}


def parse(keys: Keys, window: int = 512, per_layer_size: int = 256) -> ModelConfig:
    (usual, mlp), max_seq_len = sliding_layer(keys, window), keys.take("max_position_embeddings")
    keys.choose("use_bidirectional_attention", "vision", ["vision"])  # only among an image's tokens
    depth = keys.take("num_hidden_layers")
    kinds = [*keys.layer_types(full_every(6, depth, SLIDING), FULL, SLIDING)[:-1], FULL]
    ropes, k_eq_v = keys.take("rope_parameters"), keys.take("attention_k_eq_v", False)
    of_full = {"head_dim": keys.take("global_head_dim", 512)}
    if (kv_heads := keys.take("num_global_key_value_heads", None)) and k_eq_v:
        of_full["num_key_value_heads"] = kv_heads
    listed = keys.take("per_layer_config", {index: of_full for index in range(depth) if kinds[index] == FULL})
    listed = {int(index): own for index, own in listed.items()}
    # The first `owners` layers compute keys and values. Each later one reads those of the last owner of its type.
    owners, wider = depth - keys.take("num_kv_shared_layers", 0), 1 + keys.take("use_double_wide_mlp", False)
    last = {kind: index for index, kind in enumerate(kinds[: max(0, owners)])}
    if set(last) != set(kinds):
        raise UserError("config.json has num_kv_shared_layers that leaves a type of layer with no keys")
    layers = []
    for index, kind in enumerate(kinds):
        own = Keys(listed.get(index, {}))
        head_dim, kv_heads = own.take("head_dim", usual.head_dim), own.take("num_key_value_heads", usual.kv_heads)
        own.refuse_rest()
        rope = read_rope(ropes.get(kind) or {}, head_dim, max_seq_len)[0]
        source = None if index < owners else last[kind]
        mixer = replace(usual, kv_heads=kv_heads, head_dim=head_dim, rope=rope, scale=1.0, v_norm=True, source=source)
        mixer = replace(mixer, window=None, k_eq_v=k_eq_v) if kind == FULL else mixer
        size = mlp.intermediate_size * (1 if index < owners else wider)
        layers.append(LayerConfig(mixer, replace(mlp, intermediate_size=size)))
    config = gemma(keys, max_seq_len, layers, 262_144)
    per_layer_size = keys.take("hidden_size_per_layer_input", per_layer_size)
    if keys.take("vocab_size_per_layer_input", config.vocab_size) != config.vocab_size and per_layer_size:
        raise UserError("config.json has a vocab_size_per_layer_input that is not its vocab_size")
    return replace(config, layer_scales=True, per_layer_size=per_layer_size)


def spare_keys(config: ModelConfig) -> list[str]:
    """A checkpoint may keep K and V matrices for the layers that read another's."""
    sharing = (index for index, mixer in enumerate(config.attentions) if mixer.source is not None)
    return [f"layers.{index}.self_attn.{x}_" for index in sharing for x in "kv"]


def metadata(config: ModelConfig) -> Json:
    return {
        "final_logit_softcapping": config.logit_cap or 0,
        "shared_kv_layers": sum(mixer.source is not None for mixer in config.attentions),
        "embedding_length_per_layer_input": config.per_layer_size,
    }


def limits(config: ModelConfig) -> Json:
    owners = sum(mixer.source is None for mixer in config.attentions)
    unusual = any(mixer.source not in (None, owners - (2 if mixer.window else 1)) for mixer in config.attentions)
    sizes = {(mixer.window, mixer.head_dim) for mixer in config.attentions}
    return {"keys shared from these layers": unusual, "heads of these sizes": len(sizes) > len(dict(sizes))}


_GGUF = GgufSpec(
    "gemma4", {}, "gelu_tanh", rope_scalings=("factors",), supports=("sliding_window",), tokenizer="gemma4"
)
_gemma4 = partial(Family, gguf=replace(_GGUF, metadata=metadata, limits=limits), names=_NAMES, unused=spare_keys)
_unified = partial(parse, window=1024, per_layer_size=0)
GEMMA4 = _gemma4("gemma4_text", "Gemma4", parse, multimodal_type="gemma4")
UNIFIED = _gemma4("gemma4_unified_text", "Gemma4Unified", _unified, multimodal_type="gemma4_unified")
