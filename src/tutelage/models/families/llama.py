"""Llama (Touvron et al., 2023), and models of its shape such as SmolLM2."""

from typing import Any

from tutelage.config import ModelConfig
from tutelage.models.config_reader import Keys, attention_bias, change_layers, llama_like
from tutelage.models.family import Family, GgufSpec, Json
from tutelage.packing import GROUP


def parse(keys: Keys, **defaults: Any) -> ModelConfig:
    return change_layers(llama_like(keys, **attention_bias(keys), **defaults), "mlp", bias=keys.take("mlp_bias", False))


def preset(hidden_size: int, heads: int, depth: int, max_seq_len: int) -> Json:
    sizes = {"hidden_size": hidden_size, "intermediate_size": 8 * depth // 3 * GROUP, "num_hidden_layers": depth}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads, "max_position_embeddings": max_seq_len}
    return sizes | {"rope_theta": 10_000.0}


GGUF = GgufSpec(
    "llama", interleaved_rope=True, rope_scalings=("factors", "yarn"), supports=("attention_bias", "mlp_bias")
)
_TOKENIZERS = "GPT2Tokenizer", "LlamaTokenizer"
LLAMA = Family("llama", "Llama", parse, GGUF, rebuilt_tokenizers=_TOKENIZERS, presets={"llama": preset})
