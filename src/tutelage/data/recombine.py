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
MIXED = 0.0


class _Exchange(NamedTuple):
    question: str
    copied: dict[str, str]  # the fields of a record or a call whose values stand in the question
    outcome: str  # all the rest of the answer, and the system prompt. Only rows that agree on it trade parts.


class Recombiner:
    def __init__(self, rows: Sequence[Row]) -> None:
        self._questions: dict[str, list[list[str]]] = defaultdict(list)
        self._values: dict[tuple[str, str], list[str]] = defaultdict(list)
        for question, copied, outcome in filter(None, (_exchange(row.messages) for row in rows)):
            for key, value in copied.items():
                self._values[outcome, key].append(value)
            if not copied and len(words := question.split()) in QUESTION_WORDS:
                self._questions[outcome].append(words)

    def __call__(self, messages: list[Message], generator: random.Random) -> list[Message]:
        """A new exchange, or the same list if this one cannot be recombined."""
        if not (exchange := _exchange(messages)):
            return messages
        question, copied, outcome = exchange
        if copied:
            new = {key: generator.choice(self._values.get((outcome, key), [value])) for key, value in copied.items()}
            for key in new:
                if generator.random() < MIXED and len(new[key].split()) > 1:
                    new[key] = _mixed(new[key].split(), [v.split() for v in self._values[outcome, key]], generator)
            swaps = {copied[key]: value for key, value in new.items()}
            question = _whole_words(*swaps).sub(lambda found: swaps[found[0]], question)
            return [*messages[:-2], messages[-2] | {"content": question}, _with_fields(messages[-1], new)]
        if len(peers := self._questions.get(outcome, [])) < 2 or len(words := question.split()) not in QUESTION_WORDS:
            return messages
        return [*messages[:-2], messages[-2] | {"content": _mixed(words, peers, generator)}, messages[-1]]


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
    texts = [value for value in fields.values() if isinstance(value, str) and value.strip()]
    # A value that stands twice, or within another, has no one place to be swapped in.
    alone = {text for text in texts if sum(text in other for other in texts) == 1 == question.count(text)}
    copied = {key: text for key, text in fields.items() if text in texts and text in alone}
    copied = {key: text for key, text in copied.items() if _whole_words(text).search(question)}
    rest = {key: value for key, value in fields.items() if key not in copied and value is not None}
    outcome = [call["name"] for call in calls], rest if fields or calls else answer["content"].strip()
    return _Exchange(question, copied, json.dumps([system_prompt(messages), outcome]))


def _whole_words(*texts: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![A-Za-z0-9])(?:{'|'.join(map(re.escape, texts))})(?![A-Za-z0-9])")


def _fields(answer: Message) -> dict[str, Any]:
    """A call's arguments, or a record's fields."""
    given = answer["tool_calls"][0]["function"]["arguments"] if "tool_calls" in answer else answer["content"]
    with suppress(ValueError, RecursionError):
        given = json.loads(given) if isinstance(given, str) else given
    return given if isinstance(given, dict) else {}


def _with_fields(answer: Message, new: dict[str, str]) -> Message:
    fields = _fields(answer)
    if "tool_calls" in answer:
        [call] = answer["tool_calls"]
        return answer | {"tool_calls": [call | {"function": call["function"] | {"arguments": fields | new}}]}
    # The text is edited in place, since the model is to write its records as the user spaces and escapes them.
    text, is_ascii = answer["content"], answer["content"].isascii() and not all(map(_is_ascii, fields.values()))
    swaps = {json.dumps(fields[key], ensure_ascii=is_ascii): json.dumps(new[key], ensure_ascii=is_ascii) for key in new}
    values = re.compile(rf"(?:{'|'.join(map(re.escape, swaps))})(?=\s*[,}}])")
    return answer | {"content": values.sub(lambda found: swaps[found[0]], text)}


def _is_ascii(value: object) -> bool:
    return str(value).isascii()
