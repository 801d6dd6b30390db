"""Models with random weights at the sizes of real ones, and text for them."""

import random
from pathlib import Path

import torch
import transformers

from tutelage.formats.hf_text import save_encoder
from tutelage.formats.hub import Source
from tutelage.text.bpe import train_tokenizer
from tutelage.text.chat import ChatEncoder

_KEYS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
_QWEN = {"head_dim": 128, "vocab_size": 151_936, "tie_word_embeddings": True, "eos_token_id": 0}
_RECURRENT = {"head_dim": 256, "vocab_size": 248_320, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
SHAPES = {
    "Qwen3-0.6B": ("qwen3", (1024, 3072, 28, 16, 8), {}),
    "Qwen3.5-0.8B": ("qwen3_5_text", (1024, 3584, 24, 8, 2), _RECURRENT),
    "Qwen2.5-1.5B": ("qwen2", (1536, 8960, 28, 12, 2), {}),
    "Qwen3-4B": ("qwen3", (2560, 9728, 36, 32, 8), {}),
    "Qwen3-8B": ("qwen3", (4096, 12288, 36, 32, 8), {"tie_word_embeddings": False}),
}
WORDS = ["the", "cat", "sat", "on", "a", "red", "mat", "and", "ran", "home"]  # a token each


def words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


def make(folder: Path) -> Path:
    """The model that the folder is named after. It is written only once."""
    if not (folder / "tokenizer.json").exists():
        family, sizes, settings = SHAPES[folder.name]
        config = transformers.AutoConfig.for_model(family, **dict(zip(_KEYS, sizes, strict=True)), **_QWEN | settings)
        with torch.device("cuda"):
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        save_encoder(folder, ChatEncoder(train_tokenizer([words(9999)], 400), None, []), Source("", folder))
    return folder
