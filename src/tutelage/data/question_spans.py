"""Marks each question of an example with the class of its answer, for a task of stock replies."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from tutelage.batch import Example
from tutelage.data.rows import Row
from tutelage.text.messages import Message
from tutelage.text.tokenizer import Tokenizer


class Span(NamedTuple):
    start: int  # in tokens
    stop: int
    label: int


@dataclass(frozen=True)
class MarkedExample(Example):
    spans: Sequence[Span] = ()


class QuestionMarker:
    """Each answer of `rows` is a class. A question with any other answer is not marked."""

    def __init__(self, rows: Sequence[Row], tokenizer: Tokenizer) -> None:
        answers = {answer for row in rows for _, answer in _exchanges(row.messages)}
        self._tokenizer, self.classes = tokenizer, {answer: label for label, answer in enumerate(sorted(answers))}

    def __call__(self, example: Example, messages: list[Message]) -> Example:
        """`example` is the one that holds the last answer of `messages`."""
        pieces = list(map(self._tokenizer.bytes_of, example.tokens))
        text, offsets, spans = b"".join(pieces), [0, *accumulate(map(len, pieces))], []
        for run, (question, answer) in zip(example.runs[::-1], list(_exchanges(messages))[::-1], strict=False):
            at = text.rfind(question, 0, offsets[run.start])  # -1 if the tokenizer or the template rewrote it
            if question and at >= 0 and answer in self.classes:
                start, stop = bisect_right(offsets, at) - 1, bisect_left(offsets, at + len(question))
                spans.append(Span(start, stop, self.classes[answer]))
        return MarkedExample(example.tokens, example.targets, spans=spans)


def _exchanges(messages: list[Message]) -> Iterator[tuple[bytes, str]]:
    """Each answer that is trained on, after its question in UTF-8. That is empty unless it is the user's."""
    for before, turn in pairwise(messages):
        if turn["role"] == "assistant" and turn.get("weight", 1):
            yield before["content"].strip().encode() if before["role"] == "user" else b"", turn["content"].strip()
