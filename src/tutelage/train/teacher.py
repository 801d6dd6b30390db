"""A model whose distributions a student learns."""

from dataclasses import replace
from itertools import batched
from pathlib import Path

import torch
from torch import Tensor

from tutelage.batch import Batch, Example
from tutelage.console import Reporter
from tutelage.distributed.placement import Placement
from tutelage.formats.hf_model import load_model
from tutelage.formats.hub import Source
from tutelage.formats.tensors import open_tensors, write_tensors
from tutelage.models.linear import LMHead
from tutelage.models.packed import hidden_at_targets
from tutelage.models.transformer import Transformer
from tutelage.text.chat import ChatEncoder
from tutelage.train.divergence import Divergence

FORMAT_VERSION = 1
SHARD_EXAMPLES = 256  # examples in a file of the cache


def same_tokens(first: ChatEncoder, second: ChatEncoder) -> bool:
    """Compares the tokenizers, because models of one family pad their LM heads to different sizes."""
    return first.tokenizer.vocabulary() == second.tokenizer.vocabulary()


class Teacher:
    def __init__(self, source: Source, tokens: int, device: str, dtype: torch.dtype) -> None:
        """`tokens` is the size of the tokenizer."""
        model = load_model(source).requires_grad_(False)
        model.compute_in(dtype)
        self._model: Transformer | None = model.to(device)
        matrix, cap = model.lm_head(dtype)
        self.head = LMHead(matrix[:tokens], cap)
        self._shards: list[Path] = []

    @torch.no_grad()
    def hidden(self, batch: Batch) -> Tensor:
        """The last hidden states at the batch's targets, [targets, hidden]. After `precompute` they come from disk."""
        if self._model:
            return hidden_at_targets(self._model, batch)
        states = []
        for example in batch.examples:
            number = int(example.columns["teacher"][0])
            with open_tensors(self._shards[number // SHARD_EXAMPLES]) as file:
                states.append(file.get_tensor(str(number)))
        return torch.cat(states).to(self.head.matrix.device)

    def precompute(self, examples: list[Example], folder: Path, reporter: Reporter) -> list[Example]:
        """Write the hidden states of these examples to disk, unless they are there, and then free the layers."""
        assert self._model
        examples = [replace(example, columns={"teacher": [number]}) for number, example in enumerate(examples)]
        with reporter.progress("Teacher", len(examples)) as show:
            for shard, part in enumerate(batched(examples, SHARD_EXAMPLES)):
                self._shards.append(path := folder / f"hidden-{shard:05}.safetensors")
                states: dict[str, Tensor] = {}
                for batch in Placement(self._model).batches([] if path.exists() else part):
                    for example, own in zip(batch.examples, batch.by_example(self.hidden(batch)), strict=True):
                        states[str(example.columns["teacher"][0])] = own.clone()
                    show(shard * SHARD_EXAMPLES + len(states), "")
                if states:
                    write_tensors(path, states, format_version=str(FORMAT_VERSION))
        self._model = None
        return examples

    def objective(self, model: Transformer, batch: Batch, loss: Divergence) -> tuple[Tensor, int]:
        hidden = hidden_at_targets(model, batch)
        return loss(hidden, model.lm_head(hidden.dtype), self.hidden(batch), batch.targets), len(batch.targets)
