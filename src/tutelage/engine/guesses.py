"""Guesses at a sequence's next tokens, for speculative decoding (Leviathan et al., 2023).

A guess only saves time. Every token is still drawn by its request's sampler from the model's own logits, and the rows
of guesses are used for as long as the draws agree with them. So the answers are those that no guessing gives.
"""

from collections.abc import Callable
from itertools import takewhile
from operator import eq

import numpy as np

from tutelage.engine.room import Room
from tutelage.engine.runner import Runner
from tutelage.engine.scheduler import Scheduler, Sequence, Span
from tutelage.kernels.cpu.instruction import PAGE
from tutelage.kernels.cpu.softmax import by_runs
from tutelage.model.transformer import Transformer

MOST_GUESSES = 11
CROWD = 16  # from so many rows on, a step is bound by arithmetic, and even a right guess saves little
STEP_ROWS = 4  # a step's fixed cost, of reading the weights, is taken to be that of computing so many rows
LONGEST = 16  # no longer match is told from this
DRAFT_ROWS = 128  # that a draft model reads in a step, when it has fallen behind


class Odds:
    """How often guesses of each grade come true in one answer. Each grade starts as a few guesses at its prior."""

    def __init__(self, *priors: float) -> None:
        self._right, self._made = [3 * prior for prior in priors], [3.0] * len(priors)

    def __getitem__(self, grade: int) -> float:
        return self._right[grade] / self._made[grade]

    def note(self, grade: int, right: bool) -> None:
        self._right[grade] = 0.95 * self._right[grade] + right
        self._made[grade] = 0.95 * self._made[grade] + 1


class Lookup:
    """Expects the text to go on as it did after the longest earlier match of its end."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, which makes a search one fast call
        self._source = self._matched = 0  # where the match ends, and its length
        self._odds = Odds(0, 0.15, 0.3, 0.55, 0.8, 0.9)  # by the bits of that length

    def guess(self, tokens: list[int], most: int, bar: float) -> list[int]:
        """As many tokens as have a chance over `bar` of all coming true."""
        self._follow(tokens)
        guesses: list[int] = []
        chance, period = 1.0, len(tokens) - self._source
        while len(guesses) < most:
            chance *= self._odds[min(self._matched + len(guesses), LONGEST).bit_length()]
            if chance <= bar:
                break
            guesses.append(tokens[self._source + len(guesses) % period])
        return guesses

    def _follow(self, tokens: list[int]) -> None:
        if not 0 < len(self._text) <= len(tokens) or self._text[-1] != _character(tokens[len(self._text) - 1]):
            self._text, self._matched = "".join(map(_character, tokens[:-1])), 0  # it is new, or has slid
        for token in tokens[len(self._text) :]:
            self._text += _character(token)
            right = self._matched > 0 and self._text[self._source] == self._text[-1]
            if self._matched:
                self._odds.note(self._matched.bit_length(), right)
            if right:
                self._source, self._matched = self._source + 1, min(self._matched + 1, LONGEST)
            else:
                self._search()

    def _search(self) -> None:
        text, end, self._matched = self._text, len(self._text) - 1, 0
        while self._matched < min(LONGEST, end) and (at := text.rfind(text[-self._matched - 1 :], 0, end)) >= 0:
            self._matched += 1
            self._source = end = at + self._matched


def _character(token: int) -> str:
    return chr(token % 0x110000)


class Draft:
    """A smaller model. It follows one sequence at a time, since among many there are no cheap rows for its guesses."""

    def __init__(
        self, model: Transformer, runner: Callable[[Transformer, Scheduler], Runner], target: Transformer, context: int
    ) -> None:
        self.cost = _bytes(model) / _bytes(target)  # of its step, in the target's steps
        self._context = min(context, model.config.long_after or model.config.context)
        self._vocabulary = min(model.config.vocab_size, target.config.vocab_size)
        room = Room(-(-self._context // PAGE))
        scheduler = Scheduler(room, 1, self._context, DRAFT_ROWS)
        scheduler.page_table[0] = range(room.pages)
        self._runner, self._cached = runner(model, scheduler), Sequence([], 0, slot=0)

    def after(self, tokens: list[int]) -> tuple[int, float] | None:
        """Its likeliest next token, and that one's probability; or None, if it has yet to catch up or cannot."""
        if len(tokens) > self._context:
            return None
        start = sum(takewhile(bool, map(eq, self._cached.tokens, tokens[:-1])))
        stop = min(len(tokens), start + DRAFT_ROWS)
        self._cached.tokens = tokens[:stop]
        known = tuple(token if token < self._vocabulary else 0 for token in tokens[start:stop])
        self._runner.run([Span(self._cached, start, stop, known)])
        if stop < len(tokens):
            return None
        logits = self._runner.logits([stop - start - 1])[0, : self._vocabulary]
        token = int(logits.argmax())
        return (token, 1 / by_runs(logits, float(logits[token]))[0].sum()) if np.isfinite(logits[token]) else None


def _bytes(model: Transformer) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in (*model.parameters(), *model.buffers()))


class Guesser:
    """Guesses for one answer, only where that is likely to gain more than its rows cost."""

    def __init__(self, draft: Draft | None) -> None:
        self._lookup, self._draft = Lookup(), draft
        self._odds = Odds(0.25, 0.45, 0.7, 0.9)  # by the quarter in which the draft's own probability lies
        self._overall = Odds(0.8)
        self._drafted: list[tuple[int, int, int]] = []  # the position, token and grade of its latest guesses

    def guess(self, tokens: list[int], most: int, rows: int) -> list[int]:
        """`rows` are those that the step has anyway. A further row slows them all, and gains at most one token."""
        bar = rows / (rows + STEP_ROWS)
        guesses = self._lookup.guess(tokens, most, bar)
        if self._draft and rows == 1 and len(guesses) < 2:
            return self._from_draft(self._draft, tokens, most, bar) or guesses
        return guesses

    def _from_draft(self, draft: Draft, tokens: list[int], most: int, bar: float) -> list[int]:
        for position, token, grade in self._drafted:
            right = tokens[position : position + 1] == [token]
            self._odds.note(grade, right)
            self._overall.note(0, right)
            if not right:
                break
        guesses: list[int] = []
        self._drafted, chance = [], 1.0
        while len(guesses) < most and chance * self._overall[0] > draft.cost + bar / 2:
            if not (found := draft.after(tokens + guesses)):
                break
            token, grade = found[0], min(3, int(4 * found[1]))
            self._drafted.append((len(tokens) + len(guesses), token, grade))
            chance *= self._odds[grade]
            if chance <= bar:
                break
            guesses.append(token)
        return guesses
