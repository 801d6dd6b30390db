"""Mistral (Jiang et al., 2023), with a sliding window, and Ministral 3, whose queries grow with their position."""

from dataclasses import replace

from tutelage.config import ModelConfig
from tutelage.models.config_reader import Keys, llama_like
from tutelage.models.families.llama import GGUF
from tutelage.models.family import Family


def mistral(keys: Keys) -> ModelConfig:
    return llama_like(keys, window=keys.take("sliding_window", 4096, nullable=True))


def ministral3(keys: Keys) -> ModelConfig:
    return llama_like(keys, head_dim=128, eps=1e-5, window=keys.take("sliding_window", None))


_GGUF3 = replace(
    GGUF, architecture="mistral3", rope_scalings=("factors", "yarn", "yarn_unscaled"), supports=("query_scaling",)
)
MISTRAL = Family("mistral", "Mistral", mistral, GGUF, multimodal_type="mistral3")
MINISTRAL3 = Family("ministral3", "Ministral3", ministral3, _GGUF3)
