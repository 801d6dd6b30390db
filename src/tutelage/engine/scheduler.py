"""Decides which tokens each step computes: continuous batching, chunked prefill, prefix reuse and preemption.

It holds integers only. A running sequence owns pages; for layers with a window, only the recent ones; and for
recurrent layers, one state. It always starts from a page boundary and moves forward, which is all that a state can do.
A state cannot be cut back to a prefix either, so snapshots are kept of the prefixes that are likely to return.

A sequence that outgrows the context slides, as in StreamingLLM (Xiao et al., 2023): it keeps its first pages, loses
those that follow them, and has the rest moved up.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from tutelage.config import MixerConfig
from tutelage.engine.pages import PagePool, page_key
from tutelage.engine.room import Room, recent_needed
from tutelage.kernels.cpu.instruction import PAGE
from tutelage.kernels.packing import round_up


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    wanted: int  # the first position whose logits are still needed, which the prefix cache may therefore not skip
    computed: int = 0
    reused: int | None = None  # how many tokens the prefix cache had when the sequence first ran
    lost: int = 0  # tokens that it has slid past
    slid: bool = False  # whether its pages have been moved, so that they no longer follow from its tokens alone
    long: bool = False  # whether it has the rotary positions of a long sequence
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    recent: dict[int, int] = field(default_factory=dict)  # the window layers' pages, by their place in the sequence
    snapshots: set[int] = field(default_factory=set)  # the lengths at which its state will be copied
    keys: list[bytes] = field(default_factory=lambda: [b""])  # of the empty prefix, then of each full page

    def next_key(self) -> bytes:
        start = (len(self.keys) - 1) * PAGE
        return page_key(self.keys[-1], self.tokens[start : start + PAGE])


@dataclass(frozen=True)
class Span:
    """Positions `start:stop` of a sequence, to be computed in one step. Any past its last token hold `guesses`."""

    sequence: Sequence
    start: int
    stop: int
    guesses: tuple[int, ...] = ()

    @property
    def tokens(self) -> list[int]:
        return [*self.sequence.tokens[self.start : self.stop - len(self.guesses)], *self.guesses]


class Scheduler:
    def __init__(self, room: Room, slots: int, context: int, step_tokens: int, long_after: int | None = None) -> None:
        self.room, self.step_tokens, self._long_after = room, step_tokens, long_after or context
        slots = min(slots, room.states or slots)
        self.page_table, self.recent_table = np.zeros((2, slots, -(-context // PAGE)), np.int32)
        self.state_table = np.zeros(slots, np.int32)
        # Old prompts may fill a quarter of the pages, or one context: a quiet server should not grow to its limit.
        self.pool = PagePool(room.pages, most_idle=max(room.pages // 4, self.page_table.shape[1]))
        self.recent = PagePool(room.recent_pages, max(room.recent_pages // 4, recent_needed(room.window, step_tokens)))
        self.states = PagePool(room.states, max(room.states // 2, 2))
        self.copies: list[tuple[int | None, int]] = []  # of states, to make in order before a step. None is zeros
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.moves: list[tuple[int, int]] = []  # pages to copy before the planned spans, `stride` positions earlier
        self.preemptions = 0
        self._context = context
        self._kept, self.stride = (max(1, context // PAGE // parts) * PAGE for parts in (8, 4))
        self._free_slots = list(reversed(range(slots)))

    def pages_of(self, mixer: MixerConfig) -> tuple[PagePool, np.ndarray]:
        """A layer's pool, and the table of each slot's pages in it."""
        return (self.recent, self.recent_table) if self.room.is_recent(mixer) else (self.pool, self.page_table)

    def plan(self) -> list[Span]:
        """Every running sequence moves on, oldest first, and waiting ones join while there is room."""
        spans: list[Span] = []
        budget, self.moves = self.step_tokens, []
        while budget and (len(spans) < len(self.running) or self._admit()):
            sequence = self.running[len(spans)]
            if sequence.long != self._is_long(sequence):  # all its keys have changed
                self._vacate(sequence)
                self.waiting.appendleft(self.shorten(sequence))
                continue
            fits = sequence.computed < self._context or self._slide(sequence)
            stop = min(len(sequence.tokens), sequence.computed + budget, *sequence.snapshots)
            if fits and self._reserve(sequence, stop):
                spans.append(Span(sequence, sequence.computed, stop))
                budget -= stop - sequence.computed
            else:  # the youngest gives its pages up, and will be computed again
                youngest = self.running[-1]
                self._vacate(youngest)
                self.waiting.appendleft(self.shorten(youngest))
                self.preemptions += 1
                if sequence is youngest:
                    break
        return spans

    def extend(self, spans: list[Span], guess: Callable[[Sequence, int], list[int]]) -> list[Span]:
        """Lengthen the spans that end their sequences by `guess(sequence, most)`, as far as there is room to spare.

        A wrong guess needs no undoing: its keys lie past `computed`, where the next step writes over them.
        """
        budget, extended = self.step_tokens - sum(span.stop - span.start for span in spans), []
        for span in spans:
            sequence, stop = span.sequence, span.stop
            end = self._context if sequence.long else min(self._context, self._long_after)
            most = min(budget, end - stop) if stop == len(sequence.tokens) else 0
            if most > 0 and (guesses := guess(sequence, most)) and self._reserve(sequence, stop + len(guesses)):
                span, budget = Span(sequence, span.start, stop + len(guesses), tuple(guesses)), budget - len(guesses)
            extended.append(span)
        return extended

    def commit(self, span: Span) -> None:
        """Note that a span with no guesses has been computed."""
        sequence = span.sequence
        sequence.computed = span.stop
        while not sequence.slid and len(sequence.keys) * PAGE <= span.stop:
            sequence.keys.append(sequence.next_key())
            self.pool.publish(sequence.pages[place := len(sequence.keys) - 2], sequence.keys[-1])
            if self.room.window:
                self.recent.publish(sequence.recent[place], sequence.keys[-1])
        for place in list(takewhile(self._first_recent(span.stop).__gt__, sequence.recent)):
            self.recent.release([sequence.recent.pop(place)])
        if span.stop in sequence.snapshots:
            sequence.snapshots.remove(span.stop)
            if self.states.available and not self.states.has(sequence.keys[-1]):
                self.copies.append((int(self.state_table[sequence.slot]), snapshot := self.states.allocate()))
                self.states.publish(snapshot, sequence.keys[-1])
                self.states.release([snapshot])

    def forget(self) -> None:
        """Empty the prefix cache."""
        for pool in self.pool, self.recent, self.states:
            pool.forget()

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot >= 0:
            self._vacate(sequence)
        else:
            self.waiting.remove(sequence)

    def shorten(self, sequence: Sequence) -> Sequence:
        """Take out of a sequence the tokens that it must slide past to fit the context."""
        lost = round_up(max(0, len(sequence.tokens) - self._context), self.stride)
        del sequence.tokens[self._kept : self._kept + lost]
        sequence.wanted -= lost
        sequence.lost += lost
        return sequence

    def _slide(self, sequence: Sequence) -> bool:
        first, last = self._kept // PAGE, (self._kept + self.stride) // PAGE
        lost, latest = sequence.pages[first:last], sequence.pages[last:]
        if sum(map(self.pool.is_shared, latest)) > self.pool.available:
            return False
        self.pool.release(lost)
        del sequence.pages[first:]
        for page in latest:
            self._append_page(sequence, self.pool.trade(page))
            self.moves.append((page, sequence.pages[-1]))
        self.shorten(sequence)
        sequence.computed, sequence.slid = sequence.computed - self.stride, True
        return True

    def _admit(self) -> bool:
        if not self.waiting or not self._free_slots or len(self.waiting[0].tokens) > self.pool.available * PAGE:
            return False
        if self.room.window:
            tokens = len(self.waiting[0].tokens)
            if min(-(-tokens // PAGE), recent_needed(self.room.window, self.step_tokens)) > self.recent.available:
                return False
        if self.running:  # a prompt that is being computed is worth a step's wait, as its pages can then be shared
            last, following = self.running[-1], self.waiting[0]
            end = last.computed - last.computed % PAGE + PAGE
            if end <= following.wanted and last.tokens[:end] == following.tokens[:end]:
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
        return min(self._context if sequence.slid else len(sequence.tokens), self._context) > self._long_after

    def _first_recent(self, position: int) -> int:
        """The place of the first page that window layers read for a position."""
        return max(0, position + 1 - self.room.window) // PAGE

    def _resume(self, sequence: Sequence) -> None:
        """Start a sequence from the longest of its prefixes of which all layers still have what they need."""
        keys = sequence.keys = [b"long" * sequence.long]
        while len(keys) * PAGE <= sequence.wanted and self.pool.has(key := sequence.next_key()):
            keys.append(key)
        known = count = len(keys) - 1

        def recent(count: int) -> range:
            return range(self._first_recent(count * PAGE) if self.room.window else count, count)

        while count and not (
            (self.states.has(keys[count]) or not self.room.states)
            and all(self.recent.has(keys[place + 1]) for place in recent(count))
        ):
            count -= 1
        del keys[count + 1 :]
        sequence.computed = count * PAGE
        for key in keys[1:]:
            self._append_page(sequence, self.pool.share(key))
        for place in recent(count):
            self.recent_table[sequence.slot, place] = sequence.recent[place] = self.recent.share(keys[place + 1])
        if self.room.states:
            # Where it parts from earlier prompts, as after a system prompt; and where another answer or turn would.
            sequence.snapshots = {PAGE * end for end in (known, sequence.wanted // PAGE) if end > count}
            self._start_state(sequence, self.states.share(keys[-1]) if count else None)

    def _start_state(self, sequence: Sequence, snapshot: int | None) -> None:
        if snapshot is not None and not self.states.available:
            self.state_table[sequence.slot] = self.states.trade(snapshot)
            return
        self.state_table[sequence.slot] = own = self.states.allocate()
        self.copies.append((snapshot, own))
        self.states.release([] if snapshot is None else [snapshot])

    def _reserve(self, sequence: Sequence, length: int) -> bool:
        while (place := len(sequence.pages)) * PAGE < length:
            if not self.pool.available or (self.room.window and not self.recent.available):
                return False
            self._append_page(sequence, self.pool.allocate())
            if self.room.window:
                self.recent_table[sequence.slot, place] = sequence.recent[place] = self.recent.allocate()
        return True

    def _append_page(self, sequence: Sequence, page: int) -> None:
        self.page_table[sequence.slot, len(sequence.pages)] = page
        sequence.pages.append(page)

    def _vacate(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self.recent.release(list(sequence.recent.values()))
        self.states.release([int(self.state_table[sequence.slot])] * bool(self.room.states))
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.computed, sequence.pages, sequence.keys = -1, 0, [], [b""]
        sequence.slid, sequence.recent = False, {}
