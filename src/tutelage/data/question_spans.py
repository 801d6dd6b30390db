"""Marks the spans of a question that decide its answer, each with a class that the answer gives away."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from tutelage.batch import Example
from tutelage.data.recombine import copied_spans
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


class SpanMarker:
    """With `by_field`, a span is a value that a record or a call copies, and its class is the field.

    Otherwise a span is a whole question, and its class is the answer. Only the classes of `rows` are marked.
    """

    def __init__(self, rows: Sequence[Row], tokenizer: Tokenizer, *, by_field: bool) -> None:
        self._tokenizer, self._by_field = tokenizer, by_field
        names = {name for row in rows for pair in _exchanges(row.messages) for name in self._parts(*pair)}
        self.classes = {name: label for label, name in enumerate(sorted(names))}

    def __call__(self, example: Example, messages: list[Message]) -> Example:
        """`example` is the one that holds the last answer of `messages`."""
        pieces = list(map(self._tokenizer.bytes_of, example.tokens))
        text, starts, spans = b"".join(pieces), [0, *accumulate(map(len, pieces))], []
        for run, (question, answer) in zip(example.runs[::-1], list(_exchanges(messages))[::-1], strict=False):
            if not question or (at := text.rfind(question.encode(), 0, starts[run.start])) < 0:
                continue  # a tokenizer or a template may rewrite a question
            for name, characters in self._parts(question, answer).items():
                first, last = (at + len(question[:offset].encode()) for offset in characters)
                if name in self.classes:
                    spans.append(Span(bisect_right(starts, first) - 1, bisect_left(starts, last), self.classes[name]))
        return MarkedExample(example.tokens, example.targets, spans=spans)

    def _parts(self, question: str, answer: Message) -> dict[str, tuple[int, int]]:
        """The characters of the question that belong to each class."""
        return copied_spans(question, answer) if self._by_field else {answer["content"].strip(): (0, len(question))}


def _exchanges(messages: list[Message]) -> Iterator[tuple[str, Message]]:
    """Each answer that is trained on, after its question. That is empty if the turn before is not the user's."""
    for before, turn in pairwise(messages):
        if turn["role"] == "assistant" and turn.get("weight", 1):
            yield before["content"].strip() if before["role"] == "user" else "", turn
