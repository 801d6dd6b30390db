"""Feedback as rows to train on."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tutelage.data.preferences import is_text_answer
from tutelage.data.rows import Row, cut_off, thoughts_of
from tutelage.data.split import prompt_key
from tutelage.feedback.entries import Entry
from tutelage.text.messages import Message

HELD_OUT_SHARE = 0.3


def example(entry: Entry, answer: Message, label: bool | None = None) -> Row:
    """The conversation's earlier answers get no loss, because nobody has rated them."""
    context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in entry.messages]
    return Row(
        f"feedback {entry.id}", [*context, answer], entry.tools, None, {}, label=label, unfinished=cut_off(answer)
    )


def is_trainable(answer: Message) -> bool:
    """An answer has weight 0 if its client said so, or if one of its tool calls was cut off."""
    return answer.get("weight") != 0


def _is_text(answer: Message) -> bool:
    return is_text_answer(answer) and is_trainable(answer)


def thumb(entry: Entry, answer: Message | None, good: bool) -> Iterator[Row]:
    if answer and _is_text(answer):
        yield example(entry, answer, good)


def pair(entry: Entry, better: Message | None, worse: Message | None) -> Iterator[Row]:
    if better and worse and _is_text(better) and _is_text(worse) and better["content"] != worse["content"]:
        ranked = better["content"], worse["content"]
        row = Row(f"feedback {entry.id}", entry.messages, entry.tools, None, {}, ranked)
        yield replace(row, unfinished=cut_off(better, worse), thoughts=thoughts_of(better, worse))


def corrected(entry: Entry) -> Message | None:
    return {"role": "assistant", "content": entry.correction} if entry.correction else None


def training_rows(entries: list[Entry]) -> list[Row]:
    """Corrections as examples, comparisons as pairs, and ratings as thumbs. Votes on one answer are added up."""
    rows: list[Row] = []
    thumbs: list[Row] = []
    for entry in entries:
        rows += [example(entry, better)] if (better := corrected(entry)) else pair(entry, entry.answer, entry.loser)
        thumbs += thumb(entry, entry.answer if entry.rating else None, entry.liked)
    return rows + [same[0] for same in majority_votes(thumbs)]


def majority_votes(thumbs: Iterable[Row]) -> Iterator[list[Row]]:
    """For each answer, its thumbs that have the majority's label. An answer with an even split gives none."""
    votes = defaultdict(list)
    for row in thumbs:
        votes[json.dumps([turn["content"] for turn in row.messages])].append(row)
    for same in votes.values():
        if margin := sum(1 if row.label else -1 for row in same):
            yield [row for row in same if row.label is (margin > 0)]


def is_held_out(row: Row) -> bool:
    """By the prompt's hash, so that no round of `improve` is evaluated on what an earlier one trained on."""
    return hashlib.sha256(prompt_key(row).encode()).digest()[0] < 256 * HELD_OUT_SHARE


def digest(rows: list[Row]) -> str:
    """The same in every process and Python version, which a repr is not."""
    contents = [[row.as_json(), sorted(row.unfinished)] for row in rows]
    return "sha256:" + hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()
