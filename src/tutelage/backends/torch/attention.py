"""Differentiable attention over a packed batch: a token sees its segment's earlier tokens and its ancestors."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from tutelage.backends.torch.recurrence import ChunkedRecurrence
from tutelage.batch import Batch, Segment, lineage
from tutelage.config import ModelConfig
from tutelage.ops import attention, causal_mask

BLOCK = 64  # short segments share a call up to this many tokens, since a mask costs the square of its length


class Uncached(ABC):
    """An `Attend` for one pass over one batch."""

    def __init__(self, config: ModelConfig, batch: Batch) -> None:
        self.windows = [layer.mixer.window for layer in config.layers]
        self.recurrence = ChunkedRecurrence(batch.segments, batch.tokens.device)
        self._config, self._kv_sources = config, config.kv_source_layers
        self._shared_kv: dict[int | None, tuple[Tensor, Tensor]] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, scale: float) -> Tensor:
        if k is None or v is None:
            k, v = self._shared_kv[self._config.layers[layer].mixer.source]
        elif layer in self._kv_sources:
            self._shared_kv.setdefault(layer, (k, v))  # a checkpointed layer runs twice
        return self.attend(layer, q, k, v, scale)

    @abstractmethod
    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor: ...


@dataclass(frozen=True)
class _Block:
    """Neighbouring segments that attend in one call. Their keys are their ancestors' tokens, then their own."""

    size: int
    keys: Tensor  # [K], indices into the batch
    masks: dict[int | None, Tensor | None]  # for each window; None where plain causal attention over the keys serves


class PackedAttention(Uncached):
    def __init__(self, config: ModelConfig, batch: Batch) -> None:
        super().__init__(config, batch)
        self._batch = batch

    @cached_property
    def blocks(self) -> list[_Block]:
        return [_block(self._batch, members, set(self.windows)) for members in _neighbours(self._batch.segments)]

    @cached_property
    def keys(self) -> Tensor:
        return torch.cat([block.keys for block in self.blocks])

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        # One gather and one split, because each slice would cost a full-size tensor of zeros in the backward pass.
        key_counts = [len(block.keys) for block in self.blocks]
        keys, values = (x.index_select(0, self.keys).split(key_counts) for x in (k, v))
        queries = q.split([block.size for block in self.blocks])
        outputs = []
        for block, q, k, v in zip(self.blocks, queries, keys, values, strict=True):
            mask = block.masks[self.windows[layer]]
            if mask is None and len(k) > len(q):  # dummy queries for the ancestors align the causal mask
                outputs.append(attention(F.pad(q, (0, 0, 0, 0, len(k) - len(q), 0)), k, v, scale, None)[-len(q) :])
            else:
                outputs.append(attention(q, k, v, scale, mask))
        return torch.cat(outputs)


def _neighbours(segments: list[Segment]) -> list[list[int]]:
    groups: list[list[int]] = []
    for index, segment in enumerate(segments):
        if groups and segment.stop - segments[groups[-1][0]].start <= BLOCK:
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups


def _block(batch: Batch, members: list[int], windows: set[int | None]) -> _Block:
    segments, device = batch.segments, batch.tokens.device
    lineages = [lineage(segments, member) for member in members]
    seen = sorted(set().union(*lineages))
    spans = [torch.arange(segments[index].start, segments[index].stop, device=device) for index in seen]
    keys = torch.cat(spans)
    lengths = torch.tensor([len(span) for span in spans], device=device)
    size = segments[members[-1]].stop - segments[members[0]].start
    related = torch.tensor([[index in own for index in seen] for own in lineages], device=device)
    positions = batch.positions[keys]

    def mask(window: int | None) -> Tensor | None:
        if len(members) == 1 and len(keys) <= min(2 * size, window or len(keys)):
            return None
        family = related.repeat_interleave(lengths[-len(members) :], 0).repeat_interleave(lengths, 1)
        return family & causal_mask(positions[-size:], positions, window)

    return _Block(size, keys, {window: mask(window) for window in windows})
