"""Which of our modules each module of a Hugging Face checkpoint holds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tutelage.config import DeltaConfig, LatentConfig, LayerConfig, MixtureConfig, ModelConfig
from tutelage.model.transformer import Transformer


@dataclass(frozen=True)
class Place:
    """A checkpoint's module, and those of ours that it stacks along their outputs."""

    name: str
    ours: tuple[str, ...]
    transposed: bool = False  # GPT-2 keeps its layers' matrices as [inputs, outputs]
    shift: float = 0.0  # what our weight has more: some families keep a norm's less 1


NOT_TEXT = re.compile(r"(model\.)?(visual|vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector|mtp)\..*")


def bare(name: str) -> str:
    """A tensor's name without the prefixes that differ between checkpoints of one model."""
    return re.sub(r"^((transformer|model|language_model)\.)*", "", name)


# Tensors whose names in a module are not ours.
RENAMED = {
    "router.bias": "e_score_correction_bias",
    "mixer.taps": "conv1d.weight",
    "mixer.fade_offset": "dt_bias",
    "mixer.fade_log_rate": "A_log",
    "scale": "layer_scalar",
}

_LLAMA = {
    "model.embed_tokens": "embedding",
    "model.norm": "norm",
    "model.embed_tokens_per_layer": "per_layer.table",
    "model.per_layer_model_projection": "per_layer.projection",
    "model.per_layer_projection_norm": "per_layer.norm",
}
_LLAMA_LAYER = {
    "input_layernorm": "mixer_norm",
    "self_attn.q_proj": "mixer.q",
    "self_attn.k_proj": "mixer.k",
    "self_attn.v_proj": "mixer.v",
    "self_attn.o_proj": "mixer.out",
    "self_attn.q_norm": "mixer.q_norm",
    "self_attn.k_norm": "mixer.k_norm",
    "post_attention_layernorm": "mlp_norm",
    "mlp.gate_proj": "mlp.gate",
    "mlp.up_proj": "mlp.up",
    "mlp.down_proj": "mlp.down",
}
_LATENT = {
    "self_attn.q_a_proj": "mixer.q_down",
    "self_attn.q_a_layernorm": "mixer.q_norm",
    "self_attn.q_b_proj": "mixer.q",
    "self_attn.kv_a_proj_with_mqa": "mixer.kv_down",
    "self_attn.kv_a_layernorm": "mixer.kv_norm",
    "self_attn.kv_b_proj": "mixer.kv_up",
}
_DELTA = {
    "linear_attn": "mixer",
    "linear_attn.in_proj_qkv": "mixer.qkv",
    "linear_attn.in_proj_z": "mixer.gate",
    "linear_attn.in_proj_b": "mixer.write",
    "linear_attn.in_proj_a": "mixer.fade",
    "linear_attn.norm": "mixer.out_norm",
    "linear_attn.out_proj": "mixer.out",
}
_FUSED = {"self_attn.qkv_proj": "mixer.q mixer.k mixer.v", "mlp.gate_up_proj": "mlp.gate mlp.up"}
_GEMMA = {
    "post_attention_layernorm": "mixer_out_norm",
    "pre_feedforward_layernorm": "mlp_norm",
    "post_feedforward_layernorm": "mlp_out_norm",
    "per_layer_input_gate": "inlet.gate",
    "per_layer_projection": "inlet.out",
    "post_per_layer_input_norm": "inlet.norm",
    "": "",
}
_GPT2 = {
    "transformer.wte": "embedding",
    "transformer.wpe": "learned",
    "transformer.ln_f": "norm",
}
_HEADS = {"lm_head": "unembedding", "score": "score"}
_GPT2_LAYER = {
    "ln_1": "mixer_norm",
    "attn.c_attn": "mixer.q mixer.k mixer.v",
    "attn.c_proj": "mixer.out",
    "ln_2": "mlp_norm",
    "mlp.c_fc": "mlp.up",
    "mlp.c_proj": "mlp.down",
}


def _llama_layer(family: str, config: LayerConfig, model: ModelConfig) -> dict[str, str]:
    names = _LLAMA_LAYER | (_GEMMA if model.output_norms else {})
    if family == "phi3":
        names = {name: ours for name, ours in names.items() if ours not in " ".join(_FUSED.values()).split()} | _FUSED
    if family == "granitemoehybrid":
        names = {name: ours for name, ours in names.items() if not name.startswith("mlp.")}
        names |= {"shared_mlp.input_linear": "mlp.gate mlp.up", "shared_mlp.output_linear": "mlp.down"}
    if isinstance(config.mixer, DeltaConfig):
        names = {name: ours for name, ours in names.items() if not name.startswith("self_attn")} | _DELTA
    if isinstance(config.mixer, LatentConfig):
        del names["self_attn.q_norm"]
        names |= _LATENT
        del names["self_attn.q_proj" if config.mixer.query_rank else "self_attn.q_b_proj"]
    if isinstance(config.mlp, MixtureConfig):
        mlps = {"shared_experts": "shared"} | {f"experts.{i}": f"experts.{i}" for i in range(config.mlp.experts)}
        names["mlp.gate"] = "mlp.router"
        for theirs, ours in mlps.items():
            names |= {f"mlp.{theirs}.{part}_proj": f"mlp.{ours}.{part}" for part in ("gate", "up", "down")}
    return names


def layout(family: str, model: Transformer, stored_as: Sequence[int] | None = None) -> list[Place]:
    """`stored_as` gives each layer's number in the checkpoint, if the model has only some of them."""
    gpt2 = family == "gpt2"
    outer, prefix = (_GPT2, "transformer.h") if gpt2 else (_LLAMA, "model.layers")
    names = outer | _HEADS
    for index, config in enumerate(model.config.layers):
        for name, ours in (_GPT2_LAYER if gpt2 else _llama_layer(family, config, model.config)).items():
            theirs = f"{prefix}.{stored_as[index] if stored_as else index}.{name}".rstrip(".")
            names[theirs] = " ".join(f"layers.{index}.{part}".rstrip(".") for part in ours.split(" "))
    modules, shifts = dict(model.named_modules()), family in ("gemma3_text", "qwen3_5_text")
    return [
        Place(
            name,
            tuple(ours.split()),
            transposed=gpt2 and ours.startswith("layers."),
            shift=float(shifts and ours.endswith("norm") and not ours.endswith("mixer.out_norm")),
        )
        for name, ours in names.items()
        if ours.split()[0] in modules
    ]
