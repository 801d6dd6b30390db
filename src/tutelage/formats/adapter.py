"""Reads a PEFT LoRA adapter, and merges it into its base's tensors as they are loaded."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tutelage.errors import UserError
from tutelage.formats.files import read_json
from tutelage.formats.hf_layout import NOT_TEXT, bare, embedding_name
from tutelage.formats.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source
from tutelage.formats.tensors import open_tensors
from tutelage.models.family import Family

# A checkpoint's tensors by their bare names. Each is read when it is called.
Weights = dict[str, Callable[[], Tensor]]

# Settings that are read here, that only say which tensors the file has, or that matter only in training.
_KNOWN = re.compile(
    r"r|lora_(alpha|dropout)|(rank|alpha|layers)_pattern|use_(rslora|dora)|trainable_token_indices|(peft|task)_type"
    r"|(target|exclude)_modules|(target_)?modules_to_(save|tie)|layers_to_transform|ensure_weight_tying|bias|revision"
    r"|base_model_name_or_path|fan_in_fan_out|init_lora_weights|inference_mode|auto_mapping|(eva|runtime)_config"
    r"|megatron_core|qalora_group_size|.*_version"
)
_CHOICES: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "task_type": [None, "CAUSAL_LM", "SEQ_CLS"],
    # The others, such as PiSSA, OLoRA and LoftQ, also rewrite the base's weights, and the file does not say how.
    "init_lora_weights": [None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora"],
}
_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|token_adapter|modules_to_save)(?=\.)")
_PART = re.compile(r"(.*?)\.(lora_\w+|trainable_tokens_delta)(?:\.weight)?")
_ROWS = "trainable_tokens_delta"
_PARTS = {"lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector", _ROWS}


class Adapter:
    """Making one reads only the settings and the tensors' names, and refuses what cannot be merged exactly."""

    def __init__(self, source: Source, family: Family) -> None:
        self._source, self._config = source, read_json(source.folder / ADAPTER_CONFIG)
        refused = [
            f"{key} = {self._config.get(key)!r}" for key in _CHOICES if self._config.get(key) not in _CHOICES[key]
        ]
        refused = refused or [key for key, value in self._config.items() if value and not _KNOWN.fullmatch(key)]
        if refused:
            raise UserError(f"{ADAPTER_CONFIG} asks for {', '.join(refused)}, which Tutelage does not support")
        self._family, self._embedding = family, embedding_name(family)
        self._whole: dict[str, str] = {}  # a tensor that replaces the base's -> its key in the file
        self._parts: dict[str, dict[str, str]] = {}  # a module, as PEFT names it -> {"lora_A": its key, ...}
        with open_tensors(source.weights(ADAPTER_WEIGHTS)) as file:
            self.metadata: dict[str, str] = file.metadata() or {}
            self._shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        for key in self._shapes:
            name = _WRAPPERS.sub("", key)
            if ".original_module." in name or NOT_TEXT.fullmatch(name):
                continue
            if (found := _PART.fullmatch(name)) and found[2] in _PARTS:
                self._parts.setdefault(found[1], {})[found[2]] = key
            else:
                self._whole[bare(name)] = key

    @property
    def scalar(self) -> bool:
        """Whether it gives its base a reward model's head."""
        return "score.weight" in self._whole

    def vocab_size(self, usual: int) -> int:
        """The number of tokens, which may have changed if the adapter has its own embedding or rows."""
        whole = self._shapes[self._whole[self._embedding]][0] if self._embedding in self._whole else usual
        return max([whole, *(max(self._tokens(module)) + 1 for module in self._parts if _ROWS in self._parts[module])])

    def merged(self, base: Weights, *, tied: bool, vocab_size: int) -> Weights:
        """PEFT wraps a tied embedding and head separately. Only trainable rows are shared by both."""
        own, inherited = (
            max((token["id"] for token in read_json(each.file("tokenizer.json")).get("added_tokens", ())), default=0)
            for each in self._source.lineage[:2]
        )
        if own > inherited and own >= vocab_size:
            raise UserError(f"its tokenizer has the new token {own}, but {ADAPTER_WEIGHTS} has no embedding for it")
        weights = ({"lm_head.weight": base[self._embedding]} if tied else {}) | base
        weights |= {name: partial(self._read, key) for name, key in self._whole.items()}
        for module, parts in self._parts.items():
            if (name := f"{bare(module)}.weight") not in weights:
                raise UserError(f"{ADAPTER_WEIGHTS} changes {module}, which its base lacks")
            weights[name] = partial(self._merge, module, parts, weights[name])
            if tied and name == self._embedding and _ROWS in parts and _ROWS not in self._parts.get("lm_head", {}):
                weights["lm_head.weight"] = partial(
                    self._merge, module, {_ROWS: parts[_ROWS]}, weights["lm_head.weight"]
                )
        return weights

    def updates(self) -> dict[str, tuple[Tensor, Tensor]] | None:
        """A and the scaled B, by each module's bare name. None if the adapter holds anything else, as DoRA does."""
        if self._whole or any(parts.keys() != {"lora_A", "lora_B"} for parts in self._parts.values()):
            return None
        with open_tensors(self._source.weights(ADAPTER_WEIGHTS)) as file:
            found = {
                module: [file.get_tensor(keys[part]).float() for part in ("lora_A", "lora_B")]
                for module, keys in self._parts.items()
            }
        return {bare(module): (a, b * self._scale(module, len(a))) for module, (a, b) in found.items()}

    def _scale(self, module: str, rank: int) -> float:
        """alpha / r. rsLoRA (Kalajdzievski, 2023) divides by sqrt(r) instead."""
        patterns = self._config.get("alpha_pattern") or {}
        matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(matching, self._config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _read(self, key: str) -> Tensor:
        with open_tensors(self._source.weights(ADAPTER_WEIGHTS)) as file:
            return file.get_tensor(key)

    def _merge(self, module: str, keys: dict[str, str], read: Callable[[], Tensor]) -> Tensor:
        """In fp32, since rounding the sum to a base's bf16 would lose much of a small update."""
        weight, parts = read().float(), {part: self._read(key).float() for part, key in keys.items()}
        transposed = self._family.conv1d and bare(module).startswith(f"{bare(self._family.layers_prefix)}.")
        try:
            if _ROWS in parts:
                weight = _with_rows(weight, self._tokens(module), parts.pop(_ROWS))
            if "lora_embedding_A" in parts:  # an embedding is a linear of one-hot inputs, stored transposed
                parts = {part.replace("_embedding", ""): tensor for part, tensor in parts.items()}
                transposed = True
            if not parts:
                return weight
            return self._updated(module, weight.T, parts).T if transposed else self._updated(module, weight, parts)
        except (RuntimeError, KeyError, IndexError):
            raise UserError(f"the tensors of {module} in {ADAPTER_WEIGHTS} do not fit its base") from None

    def _updated(self, module: str, weight: Tensor, parts: dict[str, Tensor]) -> Tensor:
        """W + (alpha / r) B A (Hu et al., 2021, eq. 3)."""
        a, b = parts["lora_A"], parts["lora_B"]
        weight = torch.addmm(weight, b, a, alpha=self._scale(module, len(a)))
        if self._config.get("use_dora"):  # DoRA (Liu et al., 2024, eq. 5) gives each output's row a trained length
            weight *= (parts["lora_magnitude_vector"] / weight.norm(dim=1))[:, None]
        return weight

    def _tokens(self, module: str) -> list[int]:
        """The tokens whose rows a module trains. A tied head has the embedding's, unless it is named itself."""
        listed = self._config.get("trainable_token_indices") or [0]
        if isinstance(listed, list):
            return listed
        return next((ids for name, ids in listed.items() if module.endswith(name)), next(iter(listed.values())))


def _with_rows(matrix: Tensor, tokens: list[int], rows: Tensor) -> Tensor:
    """Tokens past the matrix's end lengthen it. A gap between them, whose rows nobody stored, is an IndexError."""
    added = len({token for token in tokens if token >= len(matrix)})
    return torch.cat([matrix, matrix.new_empty(added, matrix.shape[1])]).index_copy_(0, torch.tensor(tokens), rows)
