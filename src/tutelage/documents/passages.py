"""A document's paragraphs, joined or cut into passages of about one size."""

import math
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any, NamedTuple

from tutelage.documents.spans import sentences

PASSAGE_BYTES = 900  # of UTF-8: about 140 English words, or 300 Chinese characters
HEADING_CHARACTERS = 120
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u200b\ufeff\ud800-\udfff]")


class Block(NamedTuple):
    """A paragraph, a list's item, a table's row or a heading."""

    text: str
    level: int = 0  # of a heading, from 1 for the highest
    page: int | None = None


@dataclass(frozen=True)
class Passage:
    document: str  # the file's name, or its path inside a folder that was given
    heading: str  # with those above it, as in "Leave > Sick days"
    page: int | None  # from 1. Only a PDF has pages.
    text: str  # a line for each block

    @property
    def source(self) -> str:
        return ", ".join(filter(None, [self.document, f"page {self.page}" if self.page else "", self.heading]))

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


def passages_of(document: str, blocks: Iterable[Block]) -> list[Passage]:
    """No passage spans two headings or two pages."""
    found = []
    for (heading, page), section in groupby(_under_headings(blocks), lambda item: item[:2]):
        pieces = (piece for _, _, text in section for piece in _pieces(text))
        found += [Passage(document, heading, page, text) for text in _packed(pieces, "\n")]
    return found


def _under_headings(blocks: Iterable[Block]) -> Iterator[tuple[str, int | None, str]]:
    """A heading with nothing under it is also a text, since it may be a fact in large type."""
    tidied = (block._replace(text=" ".join(_INVISIBLE.sub("", block.text).split())) for block in blocks)
    kept = [block for block in tidied if block.text]
    above: dict[int, str] = {}
    for (text, level, page), following in zip(kept, [*kept[1:], Block("", 1)], strict=False):
        above = {each: title for each, title in above.items() if not level or each < level}
        is_heading = level > 0 and len(text) <= HEADING_CHARACTERS and not 0 < following.level <= level
        if is_heading:
            above[level] = text
        else:
            yield " > ".join(above.values()), page, text


def _pieces(paragraph: str) -> Iterator[str]:
    """A long paragraph is cut between sentences, into parts of like size."""
    if (size := _size(paragraph)) <= PASSAGE_BYTES:
        yield paragraph
        return
    even = size / math.ceil(size / PASSAGE_BYTES)
    parts = (part for sentence in sentences(paragraph) for part in _wrapped(sentence))
    yield from _packed(parts, "", even)


def _wrapped(sentence: str) -> list[str]:
    if (size := _size(sentence)) <= PASSAGE_BYTES:
        return [sentence]
    return textwrap.wrap(sentence, PASSAGE_BYTES * len(sentence) // size, drop_whitespace=False)


def _packed(parts: Iterable[str], joint: str, even: float = math.inf) -> Iterator[str]:
    """Joins parts up to `PASSAGE_BYTES`, and also cuts nearest to each multiple of `even`."""
    text, left = "", even
    for part in parts:
        if text and (_size(text + joint + part) > PASSAGE_BYTES or _size(part) / 2 > left):
            yield text.strip()
            text, left = "", left + even
        text, left = text + joint * bool(text) + part, left - _size(part)
    if text.strip():
        yield text.strip()


def _size(text: str) -> int:
    return len(text.encode())
