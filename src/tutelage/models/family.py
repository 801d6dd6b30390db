"""A model family as data: what its config.json means, and what Hugging Face and llama.cpp call its weights."""

import importlib
import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from tutelage.config import Activation, LayerConfig, ModelConfig
from tutelage.models.config_reader import Keys

Json = dict[str, Any]
# Our module -> theirs. Modules that get the same name are one fused matrix there, stacked along their outputs.
Names = Mapping[str, str]
QKV, GATE_UP_DOWN = ("mixer.q", "mixer.k", "mixer.v"), ("gate", "up", "down")


@dataclass(frozen=True)
class GgufSpec:
    """What llama.cpp's code for an architecture computes. Export refuses a model that it would compute differently."""

    architecture: str
    names: Names = field(default_factory=dict)  # of modules, where they are not Llama's
    activation: Activation = "silu"
    interleaved_rope: bool = False  # RoPE pairs neighbouring dimensions, where we pair a head's two halves
    rope_scalings: tuple[Literal["factors", "linear", "longrope", "yarn", "yarn_unscaled"], ...] = ("yarn",)
    supports: tuple[Literal["attention_bias", "mlp_bias", "sliding_window", "query_scaling"], ...] = ()
    gated_deltanet: bool = False  # it requires those layers' list and sizes; others give a recurrent layer 0 KV heads
    attention_scale: Callable[[ModelConfig], float] | None = None  # if llama.cpp fixes it; the query norm makes up ours
    tokenizer: str | None = None  # llama.cpp's name for a SentencePiece-style BPE that goes by merges, not by scores
    metadata: Callable[[ModelConfig], Json] = lambda _: {}  # {"x": value} calls GGUFWriter.add_x(value)
    limits: Callable[[ModelConfig], Json] = lambda _: {}  # a feature that llama.cpp lacks -> whether the model has it


@dataclass(frozen=True)
class Family:
    """One `model_type` of transformers. The defaults are Llama's."""

    model_type: str
    class_prefix: str  # of its classes in transformers
    parse: Callable[[Keys], ModelConfig]
    gguf: GgufSpec
    recurrent_gguf: GgufSpec | None = None  # if llama.cpp has another architecture for models with recurrent layers
    causal_lm: str = "ForCausalLM"  # how the language model's class ends
    num_layers_key: str = "num_hidden_layers"
    # For a model made of only these layers, the keys of config.json that describe layers by their index.
    layer_keys: Callable[[Sequence[LayerConfig]], Json] = lambda _: {}
    layers_prefix: str = "model.layers"
    names: Names = field(default_factory=dict)  # of modules, and of tensors that are no weight or bias
    layer_names: Callable[[LayerConfig], Names] = lambda _: {}  # further names, if they depend on the layer
    conv1d: bool = False  # the layers' matrices are stored as [inputs, outputs]
    zero_centered: Callable[[str], bool] = lambda _: False  # whether this norm of ours is stored as its weight - 1
    unused: Callable[[ModelConfig], list[str]] = lambda _: []  # prefixes of weights that a checkpoint may also hold
    multimodal_type: str | None = None  # the `model_type` that wraps this text model with a vision or audio tower
    multimodal_tied: bool = True  # that wrapper's default for tie_word_embeddings
    multimodal_peft: bool = True  # whether AutoModelForCausalLM, and so PEFT, keeps the wrapper
    rebuilt_tokenizers: Collection[str] = ()  # the classes for which transformers ignores tokenizer.json's splitting
    # For `pretrain --preset`: (hidden size, heads, layers, context length) -> config.json
    presets: Mapping[str, Callable[[int, int, int, int], Json]] = field(default_factory=dict)

    def gguf_for(self, config: ModelConfig) -> GgufSpec:
        return self.recurrent_gguf if self.recurrent_gguf and config.recurrent else self.gguf

    def architecture(self, scalar: bool) -> str:
        """The class in transformers of the language model or, if `scalar`, of the reward model."""
        classifier = "Text" * self.model_type.endswith("_text") + "ForSequenceClassification"
        return self.class_prefix + (classifier if scalar else self.causal_lm)


@cache
def families() -> dict[str, Family]:
    """By `model_type`: every `Family` that a module in families/ defines."""
    package = importlib.import_module(".families", __package__)
    names = [module.name for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    return {value.model_type: value for value in values if isinstance(value, Family)}
