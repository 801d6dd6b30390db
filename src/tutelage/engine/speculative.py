"""Proposers of draft tokens, for speculative decoding (Leviathan et al., 2023).

Every token is still drawn by its request's sampler from the target model's logits, and a draft token is accepted only
if it equals that draw. So speculation saves time and never changes an answer.
"""

from itertools import takewhile
from operator import eq
from typing import Protocol

import numpy as np

from tutelage.backends.cpu.softmax import blockwise_softmax
from tutelage.backends.runner import Runner
from tutelage.engine.kv_cache import KVCacheConfig
from tutelage.engine.scheduler import Scheduler, Sequence, Span
from tutelage.models.transformer import Transformer
from tutelage.packing import PAGE

MAX_DRAFT_TOKENS = 11
MAX_SPECULATIVE_ROWS = 16  # a step with this many rows is compute-bound, so speculation saves little
STEP_ROWS = 4  # reading the weights once is taken to cost as much as computing this many rows
MAX_NGRAM = 16  # longer matches are accepted no more often
DRAFT_ROWS = 128  # the draft model's prefill budget for each step


class AcceptanceRate:
    """A moving average of acceptance in one answer, for each bucket of confidence. A prior counts as three trials."""

    def __init__(self, *priors: float) -> None:
        self._accepted, self._trials = [3 * prior for prior in priors], [3.0] * len(priors)

    def __getitem__(self, bucket: int) -> float:
        return self._accepted[bucket] / self._trials[bucket]

    def update(self, bucket: int, accepted: bool) -> None:
        self._accepted[bucket] = 0.95 * self._accepted[bucket] + accepted
        self._trials[bucket] = 0.95 * self._trials[bucket] + 1


class NgramProposer:
    """Prompt lookup decoding: proposes what followed the longest earlier match of the text's last tokens."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, which makes a search one fast call
        self._source = self._matched = 0  # where the match ends, and its length
        self._rates = AcceptanceRate(0, 0.15, 0.3, 0.55, 0.8, 0.9)  # by the bit length of the match's length

    def propose(self, tokens: list[int], most: int, threshold: float) -> list[int]:
        """As many tokens as are all accepted with a probability over `threshold`."""
        self._follow(tokens)
        proposed: list[int] = []
        probability, period = 1.0, len(tokens) - self._source
        while len(proposed) < most:
            probability *= self._rates[min(self._matched + len(proposed), MAX_NGRAM).bit_length()]
            if probability <= threshold:
                break
            proposed.append(tokens[self._source + len(proposed) % period])
        return proposed

    def _follow(self, tokens: list[int]) -> None:
        if not 0 < len(self._text) <= len(tokens) or self._text[-1] != _character(tokens[len(self._text) - 1]):
            self._text, self._matched = "".join(map(_character, tokens[:-1])), 0  # new, or after a context shift
        for token in tokens[len(self._text) :]:
            self._text += _character(token)
            accepted = self._matched > 0 and self._text[self._source] == self._text[-1]
            if self._matched:
                self._rates.update(self._matched.bit_length(), accepted)
            if accepted:
                self._source, self._matched = self._source + 1, min(self._matched + 1, MAX_NGRAM)
            else:
                self._search()

    def _search(self) -> None:
        text, end, self._matched = self._text, len(self._text) - 1, 0
        while self._matched < min(MAX_NGRAM, end) and (at := text.rfind(text[-self._matched - 1 :], 0, end)) >= 0:
            self._matched += 1
            self._source = end = at + self._matched


def _character(token: int) -> str:
    return chr(token % 0x110000)


class Draft(Protocol):
    cost: float  # of one guess, relative to a step of the target model

    def after(self, tokens: list[int]) -> tuple[int, float] | None:
        """The likeliest next token and its probability, if it has a guess."""

    def helps(self, tokens: list[int], rows: int) -> bool:
        """Whether to ask it, in a step that has `rows` rows already."""


class DraftModel:
    """A smaller model. It follows one sequence at a time, since a batch has no spare compute to verify drafts."""

    def __init__(self, model: Transformer, runner: type[Runner], target: Transformer, max_seq_len: int) -> None:
        self.cost = _bytes(model) / _bytes(target)
        self._max_seq_len = min(max_seq_len, model.config.long_rope_after or model.config.max_seq_len)
        self._vocab_size = min(model.config.vocab_size, target.config.vocab_size)
        cache = KVCacheConfig(-(-self._max_seq_len // PAGE))
        scheduler = Scheduler(cache, 1, self._max_seq_len, DRAFT_ROWS)
        scheduler.page_table[0] = range(cache.pages)
        self._runner, self._cached = runner(model, scheduler), Sequence([], 0, slot=0)

    def after(self, tokens: list[int]) -> tuple[int, float] | None:
        """None while it is catching up, or past its context."""
        if len(tokens) > self._max_seq_len:
            return None
        start = sum(takewhile(bool, map(eq, self._cached.tokens, tokens[:-1])))
        stop = min(len(tokens), start + DRAFT_ROWS)
        self._cached.tokens = tokens[:stop]
        known = tuple(token if token < self._vocab_size else 0 for token in tokens[start:stop])
        self._runner.run([Span(self._cached, start, stop, known)])
        if stop < len(tokens):
            return None
        logits = self._runner.logits([stop - start - 1])[0, : self._vocab_size]
        token = int(logits.argmax())
        peak = float(logits[token])
        return (token, 1 / blockwise_softmax(logits, peak)[0].sum()) if np.isfinite(peak) else None

    def helps(self, tokens: list[int], rows: int) -> bool:
        return rows == 1


def _bytes(model: Transformer) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in (*model.parameters(), *model.buffers()))


def _threshold(rows: int) -> float:
    """The probability at which a guess pays. It slows all the step's rows, and gains at most one token."""
    return rows / (rows + STEP_ROWS)


class Proposer:
    """Proposes tokens for one answer, when their expected gain exceeds the cost of verifying them."""

    def __init__(self, draft: Draft | None) -> None:
        self._ngram, self._draft = NgramProposer(), draft
        self._rates = AcceptanceRate(0.25, 0.45, 0.7, 0.9)  # by quartile of the draft's own probability
        self._overall = AcceptanceRate(0.8)
        self._drafted: list[tuple[int, int, int]] = []  # the position, token and bucket of the last draft

    def propose(self, tokens: list[int], most: int, rows: int) -> list[int]:
        """The step has `rows` rows already."""
        threshold = _threshold(rows)
        proposed = self._ngram.propose(tokens, most, threshold)
        if self._draft and len(proposed) < 2 and self._draft.helps(tokens, rows):
            return self._from_draft(self._draft, tokens, most, threshold) or proposed
        return proposed

    def is_hopeful(self, tokens: list[int], rows: int) -> bool:
        """Whether `propose` is likely to have a guess once one more token is known."""
        drafts = bool(self._draft and self._draft.helps(tokens, rows))
        return drafts or len(self._ngram.propose(tokens, 2, _threshold(rows))) == 2

    def _from_draft(self, draft: Draft, tokens: list[int], most: int, threshold: float) -> list[int]:
        for position, token, bucket in self._drafted:
            accepted = tokens[position : position + 1] == [token]
            self._rates.update(bucket, accepted)
            self._overall.update(0, accepted)
            if not accepted:
                break
        proposed: list[int] = []
        self._drafted, probability = [], 1.0
        while len(proposed) < most and probability * self._overall[0] > draft.cost + threshold / 2:
            if not (found := draft.after(tokens + proposed)):
                break
            token, bucket = found[0], min(3, int(4 * found[1]))
            self._drafted.append((len(tokens) + len(proposed), token, bucket))
            probability *= self._rates[bucket]
            if probability <= threshold:
                break
            proposed.append(token)
        return proposed
