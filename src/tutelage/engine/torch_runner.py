"""The runner in plain torch, for any model on any device."""

from itertools import accumulate, islice, pairwise

import numpy as np
import torch
from torch import Tensor

from tutelage.batch import Example, Segment, micro_batches
from tutelage.config import DeltaConfig
from tutelage.engine.runner import HEAD_ROWS
from tutelage.engine.scheduler import Scheduler, Span
from tutelage.kernels.cpu.instruction import PAGE
from tutelage.kernels.reference import LONG
from tutelage.model.attention import Cached
from tutelage.model.packed import attention, hidden_at_targets, visible
from tutelage.model.recurrence import Forest, Stored
from tutelage.model.transformer import Transformer

SCORING_TOKENS = 1024


class TorchRunner:
    spare_pages = 0

    def __init__(self, model: Transformer, scheduler: Scheduler) -> None:
        self._model, self._scheduler = model, scheduler
        with torch.no_grad():
            self._head = model.exit(model.norm.dtype)
        self._mixers = [layer.mixer for layer in model.config.layers]
        self.pages: dict[int, tuple[Tensor, Tensor]] = {}
        self._stored: dict[int, Stored] = {}
        for layer, mixer in enumerate(self._mixers):
            if isinstance(mixer, DeltaConfig):
                shapes = (mixer.taps - 1, sum(mixer.widths)), (mixer.heads, mixer.key_dim, mixer.value_dim)
                states = (torch.empty(scheduler.room.states, *shape, device=model.device) for shape in shapes)
                self._stored[layer] = Stored(*states)
            elif mixer.source is None:
                (heads, *widths), count = mixer.cached, scheduler.pages_of(mixer)[0].count + self.spare_pages
                keys, values = (
                    torch.empty(count, PAGE, heads, width, dtype=model.norm.dtype, device=model.device)
                    for width in widths
                )
                self.pages[layer] = keys, values
        self.states = [states for stored in self._stored.values() for states in stored]

    @torch.inference_mode()
    def run(self, spans: list[Span]) -> None:
        device, sizes = self._model.device, [span.stop - span.start for span in spans]
        new = [torch.arange(span.start, span.stop, device=device) for span in spans]
        views = {}  # for each window: where the step's tokens go, and each span's keys and mask
        for mixer in {mixer.window: mixer for mixer in self._mixers if not isinstance(mixer, DeltaConfig)}.values():
            table, places, masks = self._scheduler.pages_of(mixer)[1], [], []
            for span, own in zip(spans, new, strict=True):
                seen = torch.arange(max(0, span.start + 1 - (mixer.window or span.stop)), span.stop, device=device)
                places.append(torch.from_numpy(table[span.sequence.slot]).to(device)[seen // PAGE] * PAGE + seen % PAGE)
                masks.append(visible(own, seen, mixer.window))
            views[mixer.window] = torch.cat([at[-size:] for at, size in zip(places, sizes, strict=True)]), places, masks

        def attend(layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, scale: float) -> Tensor:
            fresh, places, masks = views[self._mixers[layer].window]
            keys, values = (pages.flatten(0, 1) for pages in self._store(layer, fresh, k, v))
            return torch.cat(
                [
                    attention(q, keys.index_select(0, at), values.index_select(0, at), scale, mask)
                    for q, at, mask in zip(q.split(sizes), places, masks, strict=True)
                ]
            )

        tokens = [token for span in spans for token in span.tokens]
        turns = torch.cat([own + LONG * span.sequence.long for span, own in zip(spans, new, strict=True)])
        self._hidden = self._model(torch.tensor(tokens, device=device), turns, Cached(attend, self._recurrence(spans)))

    def _recurrence(self, spans: list[Span]) -> Forest:
        edges = accumulate((span.stop - span.start for span in spans), initial=0)
        places = [int(self._scheduler.state_table[span.sequence.slot]) for span in spans]
        return Forest([Segment(*ends, None) for ends in pairwise(edges)], self._model.device, self._stored, places)

    def _store(self, layer: int, places: Tensor, k: Tensor | None, v: Tensor | None) -> tuple[Tensor, Tensor]:
        """Write tokens into the cache, and return its keys and values."""
        if k is None:
            return self.pages[self._mixers[layer].source or 0]
        keys, values = self.pages[layer]
        keys.flatten(0, 1)[places] = k
        if v is None:
            return keys, keys
        values.flatten(0, 1)[places] = v
        return keys, values

    @torch.inference_mode()
    def logits(self, rows: list[int]) -> np.ndarray:
        return self._head.logits(self._hidden[rows]).float().cpu().numpy()

    @torch.inference_mode()
    def mark(self, examples: list[Example]) -> list[list[tuple[float, bool]]]:
        """`Engine.mark`. Scoring needs no cache, and a packed batch shares a prefix to the token, not to the page."""
        size = max(HEAD_ROWS, 2**24 // len(self._head.matrix))
        found: dict[int, list[tuple[float, bool]]] = {}
        for batch in micro_batches(examples, SCORING_TOKENS, device=self._model.device):
            marks: list[tuple[float, bool]] = []
            hidden = hidden_at_targets(self._model, batch)
            for rows, targets in zip(hidden.split(size), batch.targets.split(size), strict=True):
                logits = self._head.logits(rows).float()
                own = logits.gather(1, targets[:, None]).squeeze(1)
                marks += zip((own - logits.logsumexp(1)).tolist(), (own >= logits.amax(1)).tolist(), strict=True)
            rest = iter(marks)
            found |= {id(example): list(islice(rest, len(example.targets))) for example in batch.examples}
        return [found[id(example)] for example in examples]
