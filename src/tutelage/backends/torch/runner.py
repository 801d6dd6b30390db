"""The runner in plain torch, for any model on any device."""

from __future__ import annotations

from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from torch import Tensor

from tutelage.backends.attention import Cached
from tutelage.backends.torch.recurrence import ChunkedRecurrence, StateCache
from tutelage.batch import Segment
from tutelage.config import RecurrentConfig
from tutelage.ops import LONG_ROPE, attention, causal_mask
from tutelage.packing import PAGE

if TYPE_CHECKING:
    from tutelage.engine.scheduler import Scheduler, Span
    from tutelage.models.transformer import Transformer


class TorchRunner:
    cache_itemsize: ClassVar[int | None] = None
    spare_pages = 0

    def __init__(self, model: Transformer, scheduler: Scheduler) -> None:
        self._model, self._scheduler = model, scheduler
        with torch.no_grad():
            self.head = model.lm_head(model.norm.dtype)
        self._mixers = [layer.mixer for layer in model.config.layers]
        self.kv_cache: dict[int, tuple[Tensor, Tensor]] = {}
        self._state_caches: dict[int, StateCache] = {}
        for layer, mixer in enumerate(self._mixers):
            if isinstance(mixer, RecurrentConfig):
                shapes = (mixer.conv_kernel_size - 1, mixer.conv_channels), mixer.state_shape
                states = (torch.empty(scheduler.cache.states, *shape, device=model.device) for shape in shapes)
                self._state_caches[layer] = StateCache(*states)
            elif mixer.source is None:
                heads, key_dim, value_dim = mixer.cached
                count = scheduler.pages_of(mixer)[0].count + self.spare_pages
                empty = partial(torch.empty, count, PAGE, heads, dtype=model.norm.dtype, device=model.device)
                self.kv_cache[layer] = empty(key_dim), empty(value_dim)
        self.states = [states for stored in self._state_caches.values() for states in stored]

    @torch.inference_mode()
    def run(self, spans: list[Span]) -> None:
        device, sizes = self._model.device, [span.stop - span.start for span in spans]
        new = [torch.arange(span.start, span.stop, device=device) for span in spans]
        views = {}  # for each window: where the step's tokens go, and each span's keys and mask
        by_window = {mixer.window: mixer for mixer in self._mixers if not isinstance(mixer, RecurrentConfig)}
        for mixer in by_window.values():
            table, places, masks = self._scheduler.pages_of(mixer)[1], [], []
            for span, own in zip(spans, new, strict=True):
                seen = torch.arange(max(0, span.start + 1 - (mixer.window or span.stop)), span.stop, device=device)
                places.append(torch.from_numpy(table[span.sequence.slot]).to(device)[seen // PAGE] * PAGE + seen % PAGE)
                masks.append(causal_mask(own, seen, mixer.window))
            views[mixer.window] = torch.cat([at[-size:] for at, size in zip(places, sizes, strict=True)]), places, masks

        def attend(layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, scale: float) -> Tensor:
            fresh, places, masks = views[self._mixers[layer].window]
            keys, values = (pages.flatten(0, 1) for pages in self._store(layer, fresh, k, v))
            parts = zip(q.split(sizes), places, masks, strict=True)
            gather_keys, gather_values = keys.index_select, values.index_select
            return torch.cat([attention(q, gather_keys(0, at), gather_values(0, at), scale, m) for q, at, m in parts])

        tokens = [token for span in spans for token in span.tokens]
        rope_positions = torch.cat([own + LONG_ROPE * span.sequence.long for span, own in zip(spans, new, strict=True)])
        cached = Cached(attend, self._recurrence(spans))
        self._hidden = self._model(torch.tensor(tokens, device=device), rope_positions, cached)

    def _recurrence(self, spans: list[Span]) -> ChunkedRecurrence:
        edges = accumulate((span.stop - span.start for span in spans), initial=0)
        places = [int(self._scheduler.state_table[span.sequence.slot]) for span in spans]
        segments = [Segment(*ends, None) for ends in pairwise(edges)]
        return ChunkedRecurrence(segments, self._model.device, self._state_caches, places)

    def _store(self, layer: int, places: Tensor, k: Tensor | None, v: Tensor | None) -> tuple[Tensor, Tensor]:
        """Write tokens into the cache, and return its keys and values."""
        if k is None:
            return self.kv_cache[self._mixers[layer].source or 0]
        keys, values = self.kv_cache[layer]
        keys.flatten(0, 1)[places] = k
        if v is None:
            return keys, keys
        values.flatten(0, 1)[places] = v
        return keys, values

    @torch.inference_mode()
    def logits(self, rows: list[int]) -> np.ndarray:
        return self.head.logits(self._hidden[rows]).float().cpu().numpy()
