"""A draft model of the runs of tokens that many of a task's answers share: stock replies, JSON keys, a call's frame."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Self
from zlib import crc32

from tutelage.batch import Example
from tutelage.formats.draft_ngrams import Ngrams

MAX_CONTEXT = 8
MIN_ROWS = 5  # text that fewer rows share is never kept, since it may be about one person
MAX_FITTED = 50_000  # tokens of answers
LEAST_USEFUL = 0.25  # a less likely token is never worth proposing


class NgramDraft:
    """A backoff n-gram model that knows only the likeliest token after each context. Contexts are kept as hashes."""

    cost = 0.0

    def __init__(self, ngrams: Ngrams) -> None:
        self.ngrams = ngrams

    @classmethod
    def fit(cls, examples: Iterable[Example]) -> Self:
        places: list[tuple[int, list[int], int]] = []  # a row's number, its tokens, and the index of a target
        for row, example in enumerate({tuple(example.tokens): example for example in examples}.values()):
            places += [(row, example.tokens, at) for at in example.targets[: MAX_FITTED - len(places)]]
        draft = cls({})
        for length in range(1, MAX_CONTEXT + 1):
            by_context = defaultdict(list)
            for row, tokens, at in places:
                by_context[tuple(tokens[max(0, at - length) : at])].append((row, tokens, at))
            shared = {context: own for context, own in by_context.items() if len(own) >= MIN_ROWS}
            for context, own in shared.items():
                draft._learn(context, [(row, tokens[at]) for row, tokens, at in own])
            places = [place for own in shared.values() for place in own]
        return draft

    def _learn(self, context: Sequence[int], seen: list[tuple[int, int]]) -> None:
        """Keep a context's likeliest token, unless a shorter context predicts it as well. `seen` is rows and tokens."""
        token, times = Counter(token for _, token in seen).most_common(1)[0]
        probability, shorter = times / (len(seen) + 0.5), self.after(context)
        is_new = not shorter or shorter[0] != token or abs(shorter[1] - probability) > 0.1
        is_shared = len({row for row, own in seen if own == token}) >= MIN_ROWS
        if is_new and is_shared and probability >= LEAST_USEFUL:
            self.ngrams[crc32(array("i", context))] = token, min(0.99, round(probability, 2))

    def after(self, tokens: Sequence[int]) -> tuple[int, float] | None:
        last = array("i", tokens[-MAX_CONTEXT:])
        return next(filter(None, (self.ngrams.get(crc32(last[start:])) for start in range(len(last)))), None)

    def helps(self, tokens: list[int], rows: int) -> bool:
        return self.after(tokens) is not None
