"""The runner for a GPU. A decoding step is one copy to the device and one CUDA graph. The host waits for neither."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from tutelage.backends.attention import Cached
from tutelage.backends.cuda.graphs import GraphPool, download, padded_size, upload
from tutelage.backends.cuda.paged_attention import paged_attention
from tutelage.backends.cuda.sampling import draw_tokens
from tutelage.backends.runner import Draw
from tutelage.backends.torch.runner import TorchRunner
from tutelage.config import AttentionConfig
from tutelage.ops import LONG_ROPE, attention, causal_mask
from tutelage.packing import PAGE, round_up

if TYPE_CHECKING:
    from tutelage.engine.scheduler import Scheduler, Span
    from tutelage.models.transformer import Transformer

PREFILL_TOKENS = 256  # a span this long goes to torch's attention, which reads each key once for many queries
LISTS = 5  # of a step's rows: the token, its position, that for RoPE, and for each pool where its pages start


class GraphRunner(TorchRunner):
    """A `DeviceRunner`. A step is padded to one of a few sizes, each with a graph. Padding writes to a spare page."""

    spare_pages = 1

    def __init__(self, model: Transformer, scheduler: Scheduler) -> None:
        super().__init__(model, scheduler)
        pools = (scheduler.pool, scheduler.page_table), (scheduler.window_pool, scheduler.window_table)
        self._pools = pools[: 1 + bool(scheduler.cache.window)]
        size = LISTS * round_up(padded_size(scheduler.step_tokens), 4) + sum(1 + table.size for _, table in self._pools)
        self._inputs = torch.zeros(size, dtype=torch.int32, device=model.device)
        self._drawn = torch.zeros(len(scheduler.page_table), dtype=torch.int32, device=model.device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        # MoE, MLA and recurrent layers exchange data with the host at each step, which a graph cannot capture.
        plain = all(isinstance(mixer, AttentionConfig) for mixer in self._mixers) and not model.routers
        self._graph_pool = GraphPool() if plain and self._inputs.is_cuda else None

    @torch.no_grad()
    def refresh(self) -> None:
        """The graphs read the layers' weights where they lie. Only the head may be a copy."""
        self.head = self._model.lm_head(self._model.norm.dtype)

    @torch.inference_mode()
    def run(self, spans: list[Span]) -> None:
        *firsts, rows = accumulate((span.stop - span.start for span in spans), initial=0)
        prefills = {
            at: span for at, span in zip(firsts, spans, strict=True) if span.stop - span.start >= PREFILL_TOKENS
        }
        size = rows if self.states or prefills else padded_size(rows)
        inputs = upload(self._describe(spans, size), self._inputs.device)
        self._inputs[: len(inputs)] = inputs
        if size in self._graphs and not prefills:
            graph, self._hidden = self._graphs[size]
            graph.replay()
            return
        forward = partial(self._forward, size, spans, prefills)
        self._hidden = forward()  # which also compiles the kernels
        if self._graph_pool and not prefills:
            self._graphs[size] = self._graph_pool.capture(forward)

    def _describe(self, spans: list[Span], size: int) -> np.ndarray:
        """The lists that `_forward` reads, then each pool's spare page, and then the pages of each span's sequence."""
        # Triton compiles a kernel again for each alignment of its arguments, so every list starts at 16 bytes.
        lists = np.zeros((LISTS, round_up(size, 4)), np.int32)
        lists[-1], pages, offset = 1, [np.array([pool.count for pool, _ in self._pools])], len(self._pools)
        rows: list[tuple[int, ...]] = []
        for span in spans:
            count, shift = -(-span.stop // PAGE), LONG_ROPE * span.sequence.long
            rows += [
                (token, at, at + shift, offset, offset + count) for at, token in enumerate(span.tokens, span.start)
            ]
            pages += [table[span.sequence.slot, :count] for _, table in self._pools]
            offset += count * len(self._pools)
        lists[:, : len(rows)] = np.array(rows).T
        return np.concatenate([lists.ravel(), *pages], dtype=np.int32)

    def _forward(self, size: int, spans: list[Span], prefills: dict[int, Span]) -> Tensor:
        """`prefills` are the long spans, by their first rows."""
        lists, pages = self._inputs.tensor_split([LISTS * round_up(size, 4)])
        tokens, positions, rope_positions, *offsets = lists.view(LISTS, -1)[:, :size]
        lengths = positions.clone() if prefills else positions
        for first, span in prefills.items():
            lengths[first : first + span.stop - span.start] = 0  # so that the paged kernel spends no time on them

        def place(offset: Tensor, position: Tensor) -> Tensor:
            return pages[offset + position // PAGE] * PAGE + position % PAGE

        @cache
        def context(first: int, pool: bool, window: int) -> tuple[Tensor, Tensor]:
            """Where the keys that a long span sees are in the cache, and which of them each of its tokens sees."""
            span = prefills[first]
            seen = torch.arange(max(0, span.start + 1 - window), span.stop, device=pages.device)
            return place(offsets[pool][first], seen), causal_mask(seen[span.start - span.stop :], seen, window)

        def attend(layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, scale: float) -> Tensor:
            mixer = self._mixers[layer]
            pool, window = self._scheduler.cache.in_window_pool(mixer), mixer.window or self._model.config.max_seq_len
            keys, values = self._store(layer, fresh[pool], k, v)
            out = paged_attention(q, keys, values, pages, lengths, offsets[pool], scale, window)
            for first in prefills:
                at, mask = context(first, pool, window)
                # Torch's fused kernel takes a mask only if every head has keys of its own.
                k, v = (x.flatten(0, 1)[at].repeat_interleave(q.shape[1] // x.shape[2], 1) for x in (keys, values))
                out[first : first + len(mask)] = attention(q[first : first + len(mask)], k, v, scale, mask)
            return out

        fresh = [place(offset, positions) for offset in offsets[: len(self._pools)]]
        tokens = tokens.where(tokens >= 0, self._drawn[(~tokens).clamp(min=0)])
        return self._model(tokens, rope_positions, Cached(attend, self._recurrence(spans)))

    @torch.inference_mode()
    def draw(self, rows: list[int], draws: Sequence[Draw]) -> Callable[[], list[tuple[int, float]]]:
        is_run = rows[-1] - rows[0] + 1 == len(rows)
        hidden = self._hidden[slice(rows[0], rows[-1] + 1) if is_run else upload(np.array(rows), self._hidden.device)]
        tokens, logprobs = draw_tokens(self.head.logits(hidden), draws)
        self._drawn[: len(rows)] = tokens
        fetch = download(torch.stack([tokens.float(), logprobs], 1))
        return lambda: [(int(token), logprob) for token, logprob in fetch().tolist()]
