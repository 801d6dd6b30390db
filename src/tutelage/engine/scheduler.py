"""Decides which tokens each step computes: continuous batching, chunked prefill, prefix caching and preemption.

It holds no tensors. A running sequence owns pages of the KV cache, pages of the sliding-window pool, and one state for
the recurrent layers. A state cannot be rolled back to a prefix, so snapshots are kept of prefixes likely to return.

A sequence that outgrows the context is shifted, as in StreamingLLM (Xiao et al., 2023): it keeps its first pages as
attention sinks, drops those that follow them, and moves the rest up.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from tutelage.config import MixerConfig
from tutelage.engine.kv_cache import KVCacheConfig, PagePool, page_key, window_pages_needed
from tutelage.packing import PAGE, round_up


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    wanted: int  # the first position whose logits are still needed; a prefix-cache hit must end before it
    adapter: int = -1  # of a model with several. The same tokens have other keys under each
    computed: int = 0
    reused: int | None = None  # how many tokens the prefix cache had when the sequence first ran
    dropped: int = 0  # tokens dropped by context shifts
    shifted: bool = False  # a shifted sequence's keys no longer follow from its tokens, so they are not shared
    long: bool = False  # whether it uses LongRoPE's long frequencies
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    window_pages: dict[int, int] = field(default_factory=dict)  # in the sliding-window pool, by page number
    snapshots: set[int] = field(default_factory=set)  # the lengths at which its state will be copied
    keys: list[bytes] = field(default_factory=lambda: [b""])  # of the empty prefix, then of each full page

    def next_key(self) -> bytes:
        start = (len(self.keys) - 1) * PAGE
        return page_key(self.keys[-1], self.tokens[start : start + PAGE])


@dataclass(frozen=True)
class Span:
    """Positions `start:stop` of a sequence, to be computed in one step. It ends with any `proposed` draft tokens."""

    sequence: Sequence
    start: int
    stop: int
    proposed: tuple[int, ...] = ()

    @property
    def tokens(self) -> list[int]:
        return [*self.sequence.tokens[self.start : self.stop - len(self.proposed)], *self.proposed]


class Scheduler:
    def __init__(
        self, cache: KVCacheConfig, slots: int, max_seq_len: int, step_tokens: int, long_rope_after: int | None = None
    ) -> None:
        self.cache, self.step_tokens, self._long_after = cache, step_tokens, long_rope_after or max_seq_len
        slots = min(slots, cache.states or slots)
        self.page_table, self.window_table = np.zeros((2, slots, -(-max_seq_len // PAGE)), np.int32)
        self.state_table = np.zeros(slots, np.int32)
        # Old prompts may fill a quarter of the pages, or one context: a quiet server should not grow to its limit.
        self.pool = PagePool(cache.pages, most_idle=max(cache.pages // 4, self.page_table.shape[1]))
        self._step_pages = window_pages_needed(cache.window, step_tokens)
        self.window_pool = PagePool(cache.window_pages, max(cache.window_pages // 4, self._step_pages))
        self.states = PagePool(cache.states, max(cache.states // 2, 2))
        self.copies: list[tuple[int | None, int]] = []  # (source, target) states to copy before a step; None: zeros
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.moves: list[tuple[int, int]] = []  # (source, target) pages to shift `stride` positions back before a step
        self.preemptions = 0
        self._max_seq_len = max_seq_len
        self._sink_tokens, self.stride = (max(1, max_seq_len // PAGE // parts) * PAGE for parts in (8, 4))
        self._free_slots = list(reversed(range(slots)))

    def pages_of(self, mixer: MixerConfig) -> tuple[PagePool, np.ndarray]:
        """A layer's pool, and the table of each slot's pages in it."""
        windowed = self.cache.in_window_pool(mixer)
        return (self.window_pool, self.window_table) if windowed else (self.pool, self.page_table)

    def plan(self) -> list[Span]:
        """Advance the running sequences, oldest first, and admit waiting ones while the budgets allow."""
        spans: list[Span] = []
        budget, self.moves = self.step_tokens, []
        while budget and (len(spans) < len(self.running) or self._admit()):
            sequence = self.running[len(spans)]
            if sequence.long != self._is_long(sequence):  # its RoPE frequencies have changed, so its keys are stale
                self._release(sequence)
                self.waiting.appendleft(self.truncate(sequence))
                continue
            fits = sequence.computed < self._max_seq_len or self._shift(sequence)
            stop = min(len(sequence.tokens), sequence.computed + budget, *sequence.snapshots)
            if fits and self._reserve(sequence, stop):
                spans.append(Span(sequence, sequence.computed, stop))
                budget -= stop - sequence.computed
            else:  # preempt the youngest, which will be recomputed
                youngest = self.running[-1]
                self._release(youngest)
                self.waiting.appendleft(self.truncate(youngest))
                self.preemptions += 1
                if sequence is youngest:
                    break
        return spans

    def extend(self, spans: list[Span], propose: Callable[[Sequence, int], list[int]]) -> list[Span]:
        """Append the draft tokens `propose(sequence, most)` to each decoding span, within the spare budget.

        A rejected token needs no rollback: its keys lie past `computed`, where the next step overwrites them.
        """
        budget, extended = self.step_tokens - sum(span.stop - span.start for span in spans), []
        for span in spans:
            sequence, stop = span.sequence, span.stop
            end = self._max_seq_len if sequence.long else min(self._max_seq_len, self._long_after)
            most = min(budget, end - stop) if stop == len(sequence.tokens) else 0
            if most > 0 and (proposed := propose(sequence, most)) and self._reserve(sequence, stop + len(proposed)):
                span, budget = Span(sequence, span.start, stop + len(proposed), tuple(proposed)), budget - len(proposed)
            extended.append(span)
        return extended

    def commit(self, span: Span) -> None:
        """Note that a span with no draft tokens has been computed."""
        sequence = span.sequence
        sequence.computed = span.stop
        while not sequence.shifted and len(sequence.keys) * PAGE <= span.stop:
            sequence.keys.append(sequence.next_key())
            self.pool.publish(sequence.pages[index := len(sequence.keys) - 2], sequence.keys[-1])
            if self.cache.window:
                self.window_pool.publish(sequence.window_pages[index], sequence.keys[-1])
        for index in list(takewhile(self._first_in_window(span.stop).__gt__, sequence.window_pages)):
            self.window_pool.release([sequence.window_pages.pop(index)])
        if span.stop in sequence.snapshots:
            sequence.snapshots.remove(span.stop)
            if self.states.available and not self.states.has(sequence.keys[-1]):
                self.copies.append((int(self.state_table[sequence.slot]), snapshot := self.states.allocate()))
                self.states.publish(snapshot, sequence.keys[-1])
                self.states.release([snapshot])

    def forget(self) -> None:
        """Empty the prefix cache."""
        for pool in self.pool, self.window_pool, self.states:
            pool.forget()

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot >= 0:
            self._release(sequence)
        else:
            self.waiting.remove(sequence)

    def truncate(self, sequence: Sequence) -> Sequence:
        """Drop the tokens that context shifts must remove for the sequence to fit."""
        dropped = round_up(max(0, len(sequence.tokens) - self._max_seq_len), self.stride)
        del sequence.tokens[self._sink_tokens : self._sink_tokens + dropped]
        sequence.wanted -= dropped
        sequence.dropped += dropped
        return sequence

    def _shift(self, sequence: Sequence) -> bool:
        first, last = self._sink_tokens // PAGE, (self._sink_tokens + self.stride) // PAGE
        dropped, latest = sequence.pages[first:last], sequence.pages[last:]
        if sum(map(self.pool.is_shared, latest)) > self.pool.available:
            return False
        self.pool.release(dropped)
        del sequence.pages[first:]
        for page in latest:
            self._append_page(sequence, self.pool.make_writable(page))
            self.moves.append((page, sequence.pages[-1]))
        self.truncate(sequence)
        sequence.computed, sequence.shifted = sequence.computed - self.stride, True
        return True

    def _admit(self) -> bool:
        if not self.waiting or not self._free_slots or len(self.waiting[0].tokens) > self.pool.available * PAGE:
            return False
        pages = -(-len(self.waiting[0].tokens) // PAGE)
        if self.cache.window and min(pages, self._step_pages) > self.window_pool.available:
            return False
        if self.running:  # wait a step for a prefill in progress, if its pages can then be shared
            last, following = self.running[-1], self.waiting[0]
            end = last.computed - last.computed % PAGE + PAGE
            same = last.adapter == following.adapter and last.tokens[:end] == following.tokens[:end]
            if end <= following.wanted and same:
                return False
        sequence = self.waiting.popleft()
        sequence.slot = self._free_slots.pop()
        self.running.append(sequence)
        sequence.long = self._is_long(sequence)
        self._resume(sequence)
        if sequence.reused is None:
            sequence.reused = sequence.computed
        return True

    def _is_long(self, sequence: Sequence) -> bool:
        length = self._max_seq_len if sequence.shifted else min(len(sequence.tokens), self._max_seq_len)
        return length > self._long_after

    def _first_in_window(self, position: int) -> int:
        """The number of the first page that sliding-window layers read at a position."""
        return max(0, position + 1 - self.cache.window) // PAGE

    def _resume(self, sequence: Sequence) -> None:
        """Start a sequence from its longest prefix that is still cached in all three pools."""
        keys = sequence.keys = [f"{sequence.long} {sequence.adapter}".encode()]
        while len(keys) * PAGE <= sequence.wanted and self.pool.has(key := sequence.next_key()):
            keys.append(key)
        known = count = len(keys) - 1

        def in_window(count: int) -> range:
            return range(self._first_in_window(count * PAGE) if self.cache.window else count, count)

        while count and not (
            (self.states.has(keys[count]) or not self.cache.states)
            and all(self.window_pool.has(keys[index + 1]) for index in in_window(count))
        ):
            count -= 1
        del keys[count + 1 :]
        sequence.computed = count * PAGE
        for key in keys[1:]:
            self._append_page(sequence, self.pool.share(key))
        for index in in_window(count):
            page = self.window_pool.share(keys[index + 1])
            self.window_table[sequence.slot, index] = sequence.window_pages[index] = page
        if self.cache.states:
            # Snapshot where it diverges from cached prompts (a system prompt's end), and at its own prompt's end.
            sequence.snapshots = {PAGE * end for end in (known, sequence.wanted // PAGE) if end > count}
            self._start_state(sequence, self.states.share(keys[-1]) if count else None)

    def _start_state(self, sequence: Sequence, snapshot: int | None) -> None:
        if snapshot is not None and not self.states.available:
            self.state_table[sequence.slot] = self.states.make_writable(snapshot)
            return
        self.state_table[sequence.slot] = own = self.states.allocate()
        self.copies.append((snapshot, own))
        self.states.release([] if snapshot is None else [snapshot])

    def _reserve(self, sequence: Sequence, length: int) -> bool:
        while (index := len(sequence.pages)) * PAGE < length:
            if not self.pool.available or (self.cache.window and not self.window_pool.available):
                return False
            self._append_page(sequence, self.pool.allocate())
            if self.cache.window:
                self.window_table[sequence.slot, index] = sequence.window_pages[index] = self.window_pool.allocate()
        return True

    def _append_page(self, sequence: Sequence, page: int) -> None:
        self.page_table[sequence.slot, len(sequence.pages)] = page
        sequence.pages.append(page)

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self.window_pool.release(list(sequence.window_pages.values()))
        self.states.release([int(self.state_table[sequence.slot])] * bool(self.cache.states))
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.computed, sequence.pages, sequence.keys = -1, 0, [], [b""]
        sequence.shifted, sequence.window_pages = False, {}
