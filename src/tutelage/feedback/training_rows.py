"""Feedback as rows to train on."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator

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


def thumb(entry: Entry, answer: Message | None, good: bool) -> Iterator[Row]:
    if answer and is_text_answer(answer) and is_trainable(answer):
        yield example(entry, answer, good)


def pair(entry: Entry, better: Message | None, worse: Message | None) -> Iterator[Row]:
    if better and worse and is_text_answer(better) and is_text_answer(worse) and better["content"] != worse["content"]:
        ranked = better["content"], worse["content"]
        yield Row(
            f"feedback {entry.id}",
            entry.messages,
            entry.tools,
            None,
            {},
            ranked,
            unfinished=cut_off(better, worse),
            thoughts=thoughts_of(better, worse),
        )


def corrected(entry: Entry) -> Message | None:
    return {"role": "assistant", "content": entry.correction} if entry.correction else None


def training_rows(entries: list[Entry]) -> list[Row]:
    """Corrections as examples, comparisons as pairs, and ratings as thumbs. Votes on one answer are added up."""
    rows: list[Row] = []
    votes = defaultdict(list)
    for entry in entries:
        rows += [example(entry, better)] if (better := corrected(entry)) else pair(entry, entry.answer, entry.rejected)
        for row in thumb(entry, entry.answer if entry.rating else None, entry.rating == "up"):
            votes[json.dumps([turn["content"] for turn in row.messages])].append(row)
    for same in votes.values():
        if margin := sum(1 if row.label else -1 for row in same):
            rows.append(next(row for row in same if row.label is (margin > 0)))
    return rows


def is_held_out(row: Row) -> bool:
    """By the prompt's hash, so that no round of `improve` is evaluated on what an earlier one trained on."""
    return hashlib.sha256(prompt_key(row).encode()).digest()[0] < 256 * HELD_OUT_SHARE


def digest(rows: list[Row]) -> str:
    """The same in every process and Python version, which a repr is not."""
    contents = [[row.as_json(), sorted(row.unfinished)] for row in rows]
    return "sha256:" + hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def matches_version_1(recorded: str, rows: list[Row]) -> bool:
    """Version 1 hashed the rows' repr. A set of two has no fixed order there, so such a digest cannot be checked."""
    if recorded.startswith("sha256:"):
        return False
    names = "place", "messages", "tools", "text", "record", "ranked", "label", "expected", "unfinished"
    reprs = (", ".join(f"{name}={getattr(row, name)!r}" for name in names) for row in rows)
    text = f"[{', '.join(f'Row({each})' for each in reprs)}]"
    return recorded == hashlib.sha256(text.encode()).hexdigest() or any(len(row.unfinished) > 1 for row in rows)
