"""New wordings of a user's examples, written by a teacher. Each keeps the answer of its original."""

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tutelage.data.records import Record, flattened
from tutelage.data.rows import Row
from tutelage.data.split import REWORDED_FROM
from tutelage.data.task_kind import task_kind
from tutelage.documents.spans import contains, words
from tutelage.errors import UserError
from tutelage.evals.matching import CLOSED_SETS, as_text, calls, record
from tutelage.methods.writer import Writer

PER_PROMPT, PER_EXAMPLE = 8, 16
SIBLINGS = 2  # other examples with the same answer, which show the teacher how wide its class is
MAX_TOKENS = 2048

_ITEM = re.compile(r"\s*(?:\d+[.)、]|[-*•])\s*(.+)")
_SYSTEM = "You write varied, realistic messages from users, in the language of the examples, as a numbered list."
# The examples are model-written. The first is for a class of messages, and the second for one whose details matter.
_OF_A_CLASS = (
    "Messages that get the answer `lost_item`:\n- i think i left my umbrella in your shop\n"
    "- has anyone handed in a blue wallet\n\n{request}",
    "1. did you find a set of keys yesterday\n2. where is your lost and found\n3. my son forgot his jacket there\n"
    "4. who do i call about a phone that i dropped in the store\n5. i can't find my glasses since my visit on monday\n"
    "6. please check whether a red scarf turned up\n7. how long do you keep things that people leave behind\n"
    "8. lost my bag, need help",
)
_OF_A_MESSAGE = (
    "Message: Can I return order 4417 after 30 days?\n\n{request}",
    "1. It has been over 30 days. Will you still take order 4417 back?\n2. Order 4417: is a return after 30 days OK?\n"
    "3. Am I too late to send back order 4417 once 30 days have passed?\n4. return order 4417 past 30 days, possible?\n"
    "5. I'd like to know whether order 4417 can go back after 30 days.\n6. Do you accept order 4417 back 30 days on?\n"
    "7. After 30 days, is order 4417 still returnable?\n8. Please tell me if 30 days is too long to return order 4417.",
)
_NEW_MESSAGES = f"Write {PER_PROMPT} new messages that should get the same answer. Vary their wording and details."
_SAME_MEANING = f"Write it in {PER_PROMPT} other ways that mean the same. Keep all its names and numbers."


def write_wordings(rows: list[Row], writer: Writer, most: int | None, seed: int) -> list[Record]:
    """The user's own rows, and then the new ones. A conversation's first user turn is the one that is reworded."""
    examples, generator = [row for row in rows if _asked(row)], random.Random(seed)
    if not examples:
        raise UserError("No row has a user's message to reword.")
    is_closed, by_answer = task_kind(rows) in CLOSED_SETS, defaultdict[str, list[Row]](list)
    for row in examples:
        by_answer[_answer(row)].append(row)

    def chat(row: Row) -> list[str]:
        (question, answer), request = (_OF_A_CLASS, _NEW_MESSAGES) if is_closed else (_OF_A_MESSAGE, _SAME_MEANING)
        others = [other for other in by_answer[_answer(row)] if other is not row]
        listed = "".join(f"- {_asked(own)}\n" for own in [*generator.sample(others, min(SIBLINGS, len(others))), row])
        shown = (
            f"Messages that get the answer `{_answer(row)}`:\n{listed}" if is_closed else f"Message: {_asked(row)}\n"
        )
        return [_SYSTEM, question.format(request=request), answer, f"{shown}\n{request}"]

    most = most or PER_EXAMPLE * len(examples)
    order = generator.sample(examples, len(examples))
    originals = [order[number % len(order)] for number in range(math.ceil(most / PER_PROMPT))]
    longest = max(len(words(_asked(row))) for row in examples)
    answers = writer.write(list(map(chat, originals)), min(MAX_TOKENS, PER_PROMPT * (2 * longest + 16)))
    written = [(row, text) for row, lines in zip(originals, answers, strict=True) for text in _items(lines)]
    kept, dropped = _checked(written, examples, is_closed)
    writer.account(len(kept := kept[:most]), dropped)
    marks = {"model_written": True, "teacher": writer.name}
    new = [_reworded(row, text).as_json() | marks | {REWORDED_FROM: _first(row)["content"]} for row, text in kept]
    return [row.as_json() | {"model_written": False} for row in rows] + new


def _items(lines: list[str]) -> list[str]:
    return [found[1].strip().strip('"“”') for line in lines if (found := _ITEM.fullmatch(line))]


def _checked(
    written: list[tuple[Row, str]], examples: Sequence[Row], is_closed: bool
) -> tuple[list[tuple[Row, str]], Counter[str]]:
    answers = defaultdict[tuple[str, ...], set[str]](set)
    for row, text in written:
        answers[tuple(words(text))].add(_answer(row))
    prompts_own = _items([line for _, text in (_OF_A_CLASS, _OF_A_MESSAGE) for line in text.splitlines()])
    seen = {tuple(words(text)) for text in ["", *map(_asked, examples), *prompts_own]}
    kept, dropped = [], Counter[str]()
    for row, text in written:
        if (key := tuple(words(text))) in seen:
            dropped["repeated"] += 1
        elif len(answers[key]) > 1:
            dropped["written for several answers"] += 1
        elif not (is_closed or all(contains(text, value) for value in _values(row))):
            dropped["missing a name or a number"] += 1
        else:
            seen.add(key)
            kept.append((row, text))
    return kept, dropped


def _values(row: Row) -> Iterator[str]:
    """What the answers may depend on: the message's numbers, and whatever a record or a call copies from it."""
    yield from (word for word in words(_asked(row)) if word[0].isdigit())
    for turn in (turn for turn in row.messages if turn["role"] == "assistant"):
        values = flattened([record(turn), *(arguments for _, arguments in calls(turn))])
        yield from (value for value in values if isinstance(value, str) and contains(_asked(row), value))


def _first(row: Row) -> Record:
    return next((turn for turn in row.messages if turn["role"] == "user"), {"content": ""})


def _asked(row: Row) -> str:
    return " ".join(_first(row)["content"].split())


def _answer(row: Row) -> str:
    """The one that follows the first user turn."""
    turns = row.messages[row.messages.index(_first(row)) :]
    return next((as_text(turn) for turn in turns if turn["role"] == "assistant"), "")


def _reworded(row: Row, text: str) -> Row:
    return replace(row, messages=[turn | {"content": text} if turn is _first(row) else turn for turn in row.messages])
