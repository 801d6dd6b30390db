"""Attention over a packed batch on a GPU: one call of FlashAttention (Dao et al., 2022) for each layer."""

from itertools import accumulate

import torch
from torch import Tensor

from tutelage.backends.torch.attention import Uncached
from tutelage.batch import Batch, lineage
from tutelage.config import ModelConfig


def supports_flash(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> bool:
    head_sizes = (layer.mixer.cached[1:] for layer in config.layers)
    fits = all(key == value and key % 8 == 0 and key <= 256 for key, value in head_sizes)
    return fits and dtype.itemsize == 2 and torch.cuda.get_device_capability(device) >= (8, 0)


class FlashAttention(Uncached):
    """A segment's keys are its ancestors' and then its own, so the causal mask is aligned at the bottom right."""

    def __init__(self, config: ModelConfig, batch: Batch) -> None:
        super().__init__(config, batch)
        segments, device = batch.segments, batch.tokens.device
        seen = [[segments[index] for index in sorted(lineage(segments, own))] for own in range(len(segments))]
        self._keys = torch.cat([torch.arange(part.start, part.stop) for parts in seen for part in parts]).to(device)
        sizes = [s.stop - s.start for s in segments], [sum(part.stop - part.start for part in parts) for parts in seen]
        self._cu_seqlens = [torch.tensor([0, *accumulate(each)], dtype=torch.int32, device=device) for each in sizes]
        self._max_seqlens = list(map(max, sizes))

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        k, v = (x.index_select(0, self._keys).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        before = (self.windows[layer] or 0) - 1  # -1 means no limit
        return varlen_attn(q, k, v, *self._cu_seqlens, *self._max_seqlens, scale=scale, window_size=(before, 0))  # type: ignore[arg-type, return-value]
