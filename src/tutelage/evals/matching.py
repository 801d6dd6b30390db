"""Compares a written answer with a row's: as text, as a JSON record, or as tool calls."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

from tutelage.data.task_kind import TaskKind
from tutelage.text.messages import Message

# Short answers are free text that still has one right form, such as a name or a sum.
type AnswerKind = TaskKind | Literal["short answers"]

CLOSED_SETS = "labels", "stock replies"


def calls(message: Message) -> list[tuple[str, Any]]:
    """The name and the arguments of each tool call, in an order that does not depend on the message's."""
    found = ((call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ()))
    return sorted(found, key=lambda call: json.dumps(call, sort_keys=True))


def as_text(message: Message) -> str:
    written = [f"{name}({json.dumps(arguments, ensure_ascii=False)})" for name, arguments in calls(message)]
    return "\n".join(written) or message["content"].strip()


def record(message: Message) -> dict[str, Any] | list[Any] | None:
    """The JSON object or array that the whole answer is, if it is one."""
    try:
        value = json.loads(message["content"], parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def fields(message: Message) -> Counter[tuple[str, str]]:
    """The (path, value) pairs of a record, or of calls' arguments, whose paths start with the tool's name."""
    return Counter(pair for name, value in calls(message) or [("", record(message))] for pair in _leaves(value, name))


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """A list's items share a path. An empty field is no field, or a model would be paid for saying nothing."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, f"{path}[]")
    elif value not in (None, ""):
        yield path, json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)


def is_right(kind: AnswerKind | None, expected: Message, written: Message) -> bool:
    """Where a row of tool calls has none, any answer that calls no tool is right."""
    same_fields = fields(written) == fields(expected)  # since True == 1 in Python
    if kind == "tool calls":
        return calls(written) == calls(expected) and (same_fields or not calls(expected))
    if kind == "JSON records" and record(expected) is not None:
        return record(written) == record(expected) and same_fields
    return as_text(written) == as_text(expected)
