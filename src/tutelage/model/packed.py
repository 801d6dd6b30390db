"""Differentiable attention over a packed batch: a token sees its segment's earlier tokens and its ancestors."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from tutelage.batch import Batch, Segment, lineage, pack
from tutelage.config import ModelConfig
from tutelage.kernels.fused.call import fits
from tutelage.kernels.fused.ops import ForestAttention
from tutelage.kernels.reference import LONG
from tutelage.model.attention import Attend, Uncached
from tutelage.model.flash import FlashAttention, fits_flash, has_flash
from tutelage.model.transformer import Transformer

BLOCK = 64  # short segments share a call up to this many tokens: a mask costs the square of its length


def attention_for(model: Transformer, batch: Batch) -> Attend:
    flash = has_flash(model.device, model.norm.dtype) and fits_flash(model.config)
    return (FlashAttention if flash else PackedAttention)(model.config, batch)


def positioned(config: ModelConfig, batch: Batch) -> Batch:
    """A row that is longer than `long_after` has other positions from its start, so it can share no prefix."""
    limit = config.long_after
    if not limit or not limit <= batch.positions.max() < LONG:
        return batch
    batch = pack(batch.items, share=False, device=batch.tokens.device)
    rows = batch.positions.split([segment.stop - segment.start for segment in batch.segments])
    return replace(batch, positions=torch.cat([row + LONG * (len(row) > limit) for row in rows]))


def hidden_at_targets(model: Transformer, batch: Batch) -> Tensor:
    """The hidden state [N, D] that predicts each of the batch's targets."""
    batch = positioned(model.config, batch)
    hidden = model(batch.tokens, batch.positions, attention_for(model, batch))
    count_loads(model, batch)
    return hidden.index_select(0, batch.sources)


def count_loads(model: Transformer, batch: Batch) -> None:
    for router in model.routers:
        router.count(batch.rows)


def target_scores(model: Transformer, batch: Batch) -> Tensor:
    """What a scalar head makes of the tokens before each target: [N], in fp32."""
    return model.head(hidden_at_targets(model, batch).float()).squeeze(-1)


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    """Fused flash attention for q [Q, H, d] and k, v [K, KV, d]. With no mask [Q, K] it is causal, and Q equals K."""
    if v.shape[2] != k.shape[2]:  # the fused kernel takes only one width
        widest = max(k.shape[2], v.shape[2])
        q, k, padded = (F.pad(x, (0, widest - x.shape[2])) for x in (q, k, v))
        return attention(q, k, padded, scale, mask)[..., : v.shape[2]]
    q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (q, k, v))
    mask = None if mask is None else mask[None, None]
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    return out.squeeze(0).transpose(0, 1)


def visible(query_positions: Tensor, key_positions: Tensor, window: int | None) -> Tensor:
    """Which keys of its own sequence each query sees: [Q, K]."""
    queries = query_positions[:, None]
    earlier = key_positions <= queries
    return earlier if window is None else earlier & (key_positions > queries - window)


@dataclass(frozen=True)
class _Block:
    """Neighbouring segments that attend in one call. Its keys are its outside ancestors' tokens, then its own."""

    size: int
    keys: Tensor  # [K], indices into the batch
    masks: dict[int | None, Tensor | None]  # for each window; None where plain causal attention over the keys serves


class PackedAttention(Uncached):
    def __init__(self, config: ModelConfig, batch: Batch) -> None:
        super().__init__(config, batch)
        self._batch = batch

    @cached_property
    def _forest(self) -> Tensor:
        return forest_of(self._batch)

    @cached_property
    def blocks(self) -> list[_Block]:
        return [_block(self._batch, members, set(self.windows)) for members in _neighbours(self._batch.segments)]

    @cached_property
    def keys(self) -> Tensor:
        return torch.cat([block.keys for block in self.blocks])

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        if fits(q, k, v):
            return ForestAttention.apply(q, k, v, self._forest, scale, self.windows[layer])
        dtype = q.dtype
        if q.is_cpu:  # where the backward pass of short blocks takes twice as long in bf16
            q, k, v = q.float(), k.float(), v.float()
        # One gather and one split, because each slice would cost a full-size tensor of zeros in the backward pass.
        key_counts = [len(block.keys) for block in self.blocks]
        keys, values = (x.index_select(0, self.keys).split(key_counts) for x in (k, v))
        queries = q.split([block.size for block in self.blocks])
        outputs = []
        for block, q, k, v in zip(self.blocks, queries, keys, values, strict=True):
            mask = block.masks[self.windows[layer]]
            if mask is None and len(k) > len(q):  # blank queries for the ancestors line the causal triangle up
                outputs.append(attention(F.pad(q, (0, 0, 0, 0, len(k) - len(q), 0)), k, v, scale, None)[-len(q) :])
            else:
                outputs.append(attention(q, k, v, scale, mask))
        return torch.cat(outputs).to(dtype)


def forest_of(batch: Batch) -> Tensor:
    """Where each token's descendants end, and its position: [2, T]."""
    ends = [segment.stop for segment in batch.segments]
    for index, segment in reversed(list(enumerate(batch.segments))):
        if segment.parent is not None:
            ends[segment.parent] = max(ends[segment.parent], ends[index])
    until = torch.tensor(ends).repeat_interleave(torch.tensor([each.stop - each.start for each in batch.segments]))
    return torch.stack([until, batch.positions % LONG]).int()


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
        return family & visible(positions[-size:], positions, window)

    return _Block(size, keys, {window: mask(window) for window in windows})
