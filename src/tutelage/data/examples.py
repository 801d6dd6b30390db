"""Rows to token ids, with an account of each row that is cut or left out."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import groupby

from tutelage.batch import Example
from tutelage.console import Reporter, count
from tutelage.data.account import list_unusable
from tutelage.data.rows import Row, Unusable
from tutelage.errors import UserError
from tutelage.text.chat import ChatEncoder, spaced
from tutelage.text.messages import plain_text

DEFAULT_MAX_LENGTH = 2048
_PART, _THREADS = 64, 4  # rows per task, and threads: templates hold the GIL, so more threads do not help


def choose_max_length(wanted: int | None, context: int) -> int:
    if wanted and wanted > context:
        raise UserError(f"--max-length {wanted} is over the model's context of {context:,} tokens. Lower it.")
    return wanted or min(DEFAULT_MAX_LENGTH, context)


@dataclass
class Encoded:
    """`examples[i]` comes from `rows[i]`. A row may repeat.

    A ranking or a long plain text gives several examples, and so may a conversation with a model that can think.
    """

    max_length: int
    rows: list[Row] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    unusable: list[Unusable] = field(default_factory=list)
    cut: list[str] = field(default_factory=list)  # places

    def distinct_rows(self) -> list[Row]:
        return list({id(row): row for row in self.rows}.values())

    def by_row(self) -> list[tuple[Example, ...]]:
        """The examples of each of `distinct_rows`."""
        pairs = groupby(zip(self.rows, self.examples, strict=True), lambda pair: id(pair[0]))
        return [tuple(example for _, example in group) for _, group in pairs]

    def groups(self) -> list[list[int]]:
        """The examples' indices, in the groups that a step takes whole: a conversation's, or one piece of a text."""
        groups = groupby(range(len(self.rows)), lambda i: (id(self.rows[i]), self.rows[i].text is not None and i + 1))
        return [list(group) for _, group in groups]

    def places_in(self, rows: list[Row]) -> list[int]:
        """For each example, the index of its row among those that were encoded."""
        index = {id(row): i for i, row in enumerate(rows)}
        return [index[id(row)] for row in self.rows]

    def notes(self) -> list[str]:
        if not self.cut:
            return []
        return [f"Cut to --max-length {self.max_length}: {count(len(self.cut), 'row')}, the first at {self.cut[0]}."]

    def announce(self, purpose: str, reporter: Reporter) -> "Encoded":
        """Say what was cut or left out, and fail if nothing is left."""
        if not self.examples:
            first = self.unusable[0]
            raise UserError(
                f"No {purpose} row is usable ({len(self.unusable):,} left out).\n{first.place}: {first.reason}"
            )
        for line in self.notes() + list_unusable(self.unusable, most=3):
            reporter.say(line)
        return self


def encode_rows(rows: list[Row], encoder: ChatEncoder, max_length: int, room: int = 0, skips: bool = True) -> Encoded:
    """What a language model trains on. A prompt gives an example with no targets, and must leave `room` to answer.

    `skips` is that of `ChatEncoder.examples`.
    """

    def examples(row: Row, encoded: Encoded) -> list[Example]:
        if row.text is not None:  # pieces overlap by a token, so that each token is predicted once
            tokens = encoder.document(row.text)
            pieces = (tokens[start : start + max_length] for start in range(0, len(tokens) - 1, max_length - 1))
            return [Example(piece, list(range(1, len(piece)))) for piece in pieces]
        if row.kind == "prompt":
            if len(tokens := encoder.opening(row.messages, row.tools)) + room > max_length:
                raise UserError(
                    f"its {len(tokens):,} tokens leave no room for an answer within --max-length {max_length}"
                )
            return [Example(tokens, [])]
        if row.kind == "answer":
            whole = encoder.examples(row.messages, row.tools, skips=skips, limit=max_length)
        else:
            whole = [encoder.continuation(row.prompt, text, row.tools, row.thought(text)) for text in row.answers]
        if row.unfinished and (encoder.template or row.kind == "answer"):
            for at, text in enumerate(row.answers, len(whole) - len(row.answers)):
                if text in row.unfinished and whole[at].targets[1:]:
                    whole[at] = whole[at].cut(whole[at].targets[-1])
        if (start := (max if row.ranked else min)(example.targets[0] for example in whole)) >= max_length:
            raise UserError(f"its answer starts after {start:,} tokens, beyond --max-length {max_length}")
        if all(len(example.tokens) <= max_length for example in whole) and not row.ranked:
            return whole
        # A cut answer gets no end token, which would teach the model to stop in mid-sentence.
        cut = _counted(row, [example.cut(max_length) for example in whole], whole, encoded)
        return [example for example in cut if example.targets]

    return _encode(rows, max_length, examples)


def encode_for_scoring(rows: list[Row], encoder: ChatEncoder, max_length: int) -> Encoded:
    """What a reward model trains on: each of a ranking's answers, after its prompt."""

    def examples(row: Row, encoded: Encoded) -> list[Example]:
        whole = [scored_tokens(encoder, row, answer) for answer in row.ranked]
        cut = [Example.at_end(tokens[:max_length]) for tokens in whole]
        return _counted(row, cut, list(map(Example.at_end, whole)), encoded)

    return _encode(rows, max_length, examples)


def scored_tokens(encoder: ChatEncoder, row: Row, answer: str) -> list[int]:
    """A reward model's input for a row's prompt and this answer."""
    return encoder.whole(row.prompt, answer if encoder.template else spaced(plain_text(row.prompt), answer), row.tools)


def _counted(row: Row, cut: list[Example], whole: list[Example], encoded: Encoded) -> list[Example]:
    if row.ranked and all(example.tokens == cut[0].tokens for example in cut):
        raise UserError(f"its answers do not differ within --max-length {encoded.max_length}")
    if any(short.targets != long.targets for short, long in zip(cut, whole, strict=True)):
        encoded.cut.append(row.place)
    return cut


def _encode(rows: list[Row], max_length: int, make: Callable[[Row, Encoded], list[Example]]) -> Encoded:
    """Uses several threads, since the tokenizer releases the GIL. The result keeps the rows' order."""
    numbers: dict[int, int] = {}

    def shared(values: list[int]) -> list[int]:
        """Interns the integers, so that a token takes 8 bytes and not 40."""
        return list(map(numbers.setdefault, values, values))

    def part(start: int) -> Encoded:
        encoded = Encoded(max_length)
        for row in rows[start : start + _PART]:
            try:
                examples = make(row, encoded)
            except UserError as error:
                encoded.unusable.append(Unusable(row.place, str(error)))
            else:
                encoded.rows += [row] * len(examples)
                encoded.examples += [Example(shared(each.tokens), shared(each.targets)) for each in examples]
        return encoded

    whole = Encoded(max_length)
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
        for encoded in pool.map(part, range(0, len(rows), _PART)):
            whole.rows += encoded.rows
            whole.examples += encoded.examples
            whole.unusable += encoded.unusable
            whole.cut += encoded.cut
    return whole
