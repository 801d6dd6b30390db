"""Questions and answers on documents, written by a teacher and checked against their passages.

The teacher sees a sentence or two at a time. Given a whole passage, a small one asks about its first facts every time.
"""

import math
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tutelage.data.records import Record
from tutelage.documents.passages import Passage
from tutelage.documents.spans import QUOTE_WORDS, contains, keywords, length, sentences, supporting_span, words
from tutelage.methods.writer import Writer

DEFAULT_ROWS = 1000
PER_PROMPT = 3
ROUNDS = 3  # the most times that one excerpt is asked about
FEW_EXCERPTS = 100  # a short document's are asked about again, up to this many prompts
EXCERPT_WORDS = 20  # at least, where its passage has that many
MAX_TOKENS = 160

_SYSTEM = (
    "You write quiz questions about a text, in its language. Each asks for a different fact that the text states, and "
    "is clear to someone who has not seen it. Each answer is one to five words, copied exactly from the text."
)
_EXAMPLES = (  # model-written
    "Topic: Mills\nText: The Lindqvist Mill, built in 1874 by the timber merchant Anna Lindqvist, closed after a flood "
    "destroyed its wheel.",
    "Q: Who had the Lindqvist Mill constructed?\nA: Anna Lindqvist\nQ: What caused the mill to shut down?\nA: a flood\n"
    "Q: In what year was the Lindqvist Mill built?\nA: 1874",
    "Topic: Expenses\nText: Claims must reach the finance office within 30 days. Those above $200 also need a "
    "signature from your line manager.",
    "Q: How long do I have to hand in an expense claim?\nA: 30 days\nQ: Who signs a large claim?\nA: your line manager"
    "\nQ: Where are expense claims sent?\nA: the finance office",
)
_LINE = re.compile(
    r"[\W\d_]*(?:(q|question|问题?)|a|answer|答案?)\s*\d*[*_]*\s*[:：][*_\s]*(.+?)[*_\s]*", re.IGNORECASE
)


class Question(NamedTuple):
    text: str
    answer: str  # as it stands in the passage
    passage: Passage

    def record(self, teacher: str) -> Record:
        where = {"source": self.passage.source, "passage": self.passage.text}
        return {"question": self.text, "answer": self.answer} | where | {"model_written": True, "teacher": teacher}


def write_questions(passages: Sequence[Passage], writer: Writer, most: int | None, seed: int) -> list[Question]:
    """Up to `most`. Of long documents, that covers a random sample of the passages."""
    prompts, excerpts = math.ceil((most or DEFAULT_ROWS) / PER_PROMPT), list[tuple[Passage, str]]()
    for passage in random.Random(seed).sample(passages, len(passages)):
        if len(excerpts) < prompts:
            excerpts += [(passage, text) for text in _excerpts(passage.text)]
    asked = (excerpts * ROUNDS)[: prompts if most else min(prompts, max(len(excerpts), FEW_EXCERPTS))]
    chats = [[_SYSTEM, *_EXAMPLES, f"Topic: {own.heading or own.document}\nText: {text}"] for own, text in asked]

    kept, dropped = dict[tuple[str, ...], Question](), Counter[str]()
    for (passage, excerpt), lines in zip(asked, writer.write(chats, MAX_TOKENS), strict=True):
        for question, written in _pairs(lines):
            if (key := tuple(words(question))) in kept:
                dropped["repeated"] += 1
            elif not (answer := supporting_span(excerpt, written)) or not _is_about(question, answer, passage):
                dropped["not supported by their passage"] += 1
            elif length(answer) > QUOTE_WORDS:
                dropped["with too long an answer"] += 1
            else:
                kept[key] = Question(question, answer, passage)
    pairs = list(kept.values())[:most]
    writer.account(len(pairs), dropped)
    return pairs


def _excerpts(text: str) -> list[str]:
    """Whole sentences. A short one stays with those before it, to which its pronouns may refer."""
    excerpts: list[str] = []
    for sentence in sentences(text):
        if excerpts and length(excerpts[-1]) < EXCERPT_WORDS * (2 if length(sentence) < EXCERPT_WORDS / 2 else 1):
            excerpts[-1] += sentence
        else:
            excerpts.append(sentence)
    return [excerpt.strip() for excerpt in excerpts]


def _pairs(lines: list[str]) -> Iterator[tuple[str, str]]:
    question = None
    for found in filter(None, map(_LINE.fullmatch, lines)):
        if question and not found[1]:
            yield question, found[2]
        question = found[2] if found[1] else None


def _is_about(question: str, answer: str, passage: Passage) -> bool:
    """A question must not give its answer away, invent a number, or be far more like another sentence."""
    asked = keywords(question)
    invented = asked - keywords(f"{passage.heading} {passage.text}")
    if not keywords(answer) - asked or any(word[0].isdigit() for word in invented):
        return False
    overlaps = {own: len(asked & keywords(f"{passage.heading} {own}")) for own in sentences(passage.text)}
    ours = max((overlap for own, overlap in overlaps.items() if contains(own, answer)), default=0)
    return ours > 0 and 2 * ours >= max(overlaps.values())
