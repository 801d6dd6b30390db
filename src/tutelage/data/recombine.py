"""Makes new rows from the parts of a user's own (Jia and Liang, 2016).

With ten rows for an answer, a model can learn each by heart. These make it learn what the rows have in common.
"""

import json
import random
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tutelage.data.augment import system_prompt
from tutelage.data.rows import Row
from tutelage.text.messages import Message

QUESTION_WORDS = range(3, 61)  # in a question whose words are mixed. Parts of a longer one may say too little.
NEW_VALUES = 0.3  # of those swapped in: they are mixed from several, so that they can be copied but not remembered
_STRING = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:)?')  # of JSON, with the colon that follows if it is a key


class _Exchange(NamedTuple):
    words: list[str]  # of the question, if its answer is plain text
    copied: dict[str, str]  # the fields of a record or a call whose values stand in the question
    outcome: str  # all the rest of the answer, and the system prompt. Only rows that agree on it trade parts.


class Recombiner:
    """A plain answer gets a question mixed from all that have that answer. A record or a call gets other values."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._questions: dict[str, list[list[str]]] = defaultdict(list)
        self._values: dict[tuple[str, str], list[str]] = defaultdict(list)
        for words, copied, outcome in filter(None, (_exchange(row.messages) for row in rows)):
            self._questions[outcome] += [words] * (len(words) in QUESTION_WORDS)
            for key, value in copied.items():
                self._values[outcome, key].append(value)

    def __call__(self, messages: list[Message], generator: random.Random) -> list[Message]:
        """A new exchange, or the same list if this one cannot be recombined."""
        if not (exchange := _exchange(messages)):
            return messages
        (words, copied, outcome), (*system, question, answer) = exchange, messages
        if copied:
            new = {key: _value(self._values.get((outcome, key), [old]), generator) for key, old in copied.items()}
            swaps = {copied[key]: value for key, value in new.items()}
            text = _whole_words(*swaps).sub(lambda found: swaps[found[0]], question["content"])
            return [*system, question | {"content": text}, _with_fields(answer, new)]
        if len(words) in QUESTION_WORDS and len(peers := self._questions.get(outcome, [])) > 1:
            return [*system, question | {"content": _mixed(words, peers, generator)}, answer]
        return messages


def _value(values: list[str], generator: random.Random) -> str:
    value = generator.choice(values)
    if len(value.split()) > 1 and generator.random() < NEW_VALUES:
        return _mixed(value.split(), [each.split() for each in values], generator)
    return value


def _mixed(words: list[str], peers: list[list[str]], generator: random.Random) -> str:
    """The start of `words` with the end of a peer, or else as many words drawn from all the peers."""
    if generator.random() < 0.5:
        other = generator.choice(peers)
        head, tail = (round(len(each) * generator.uniform(0.3, 0.7)) for each in (words, other))
        return " ".join(words[:head] + other[tail:])
    return " ".join(generator.choice(peer) for peer in generator.choices(peers, k=len(words)))


def _exchange(messages: list[Message]) -> _Exchange | None:
    """None unless there is one question, and one answer with no reasoning and at most one call."""
    if [turn["role"] for turn in messages[bool(messages and system_prompt(messages)) :]] != ["user", "assistant"]:
        return None
    question, answer = messages[-2]["content"], messages[-1]
    calls = [call["function"] for call in answer.get("tool_calls", [])]
    if len(calls) > 1 or answer.keys() - {"role", "content", "tool_calls"} or (calls and answer["content"]):
        return None
    fields = _fields(answer)
    copied = _copied(fields, question)
    rest = {key: value for key, value in fields.items() if key not in copied and value is not None}
    words, said = ([], rest) if fields or calls else (question.split(), answer["content"].strip())
    return _Exchange(words, copied, json.dumps([system_prompt(messages), [call["name"] for call in calls], said]))


def _copied(fields: dict[str, Any], question: str) -> dict[str, str]:
    """A value that stands twice in the question, or overlaps another, has no one place to be swapped in."""
    texts = {key: value for key, value in fields.items() if isinstance(value, str) and value.strip()}
    spans = {key: [found.span() for found in _whole_words(text).finditer(question)] for key, text in texts.items()}

    def is_alone(start: int, stop: int) -> bool:
        return sum(start < end and begin < stop for own in spans.values() for begin, end in own) == 1

    return {key: texts[key] for key, own in spans.items() if len(own) == 1 and is_alone(*own[0])}


def _whole_words(*texts: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![A-Za-z0-9])(?:{'|'.join(map(re.escape, texts))})(?![A-Za-z0-9])")


def _fields(answer: Message) -> dict[str, Any]:
    """A call's arguments, or a record's fields."""
    if "tool_calls" in answer:
        return answer["tool_calls"][0]["function"]["arguments"]
    with suppress(ValueError, RecursionError):
        return record if isinstance(record := json.loads(answer["content"]), dict) else {}
    return {}


def _with_fields(answer: Message, new: dict[str, str]) -> Message:
    fields, text = _fields(answer), answer["content"]
    if "tool_calls" in answer:
        [call] = answer["tool_calls"]
        return answer | {"tool_calls": [call | {"function": call["function"] | {"arguments": fields | new}}]}
    # The text is edited in place, since the model is to space and escape its records as the user does.
    swaps, escapes = {fields[key]: value for key, value in new.items()}, "\\u" in text

    def swapped(found: re.Match[str]) -> str:
        is_swapped = not found[2] and (old := json.loads(found[1])) in swaps
        return json.dumps(swaps[old], ensure_ascii=escapes) if is_swapped else found[0]

    return answer | {"content": _STRING.sub(swapped, text)}
