"""What every file format is read into, before any column has a meaning."""

import ast
import json
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, time, timedelta
from decimal import Decimal
from typing import Any

from tutelage.data.rows import Unusable
from tutelage.errors import UserError
from tutelage.text.messages import from_json, to_json

Record = dict[str, Any]

_NUMPY_ARRAY = re.compile(r"\barray\((?=\[)|(?<=\]),\s*dtype=\w+\)")  # what NumPy prints around a list


@dataclass
class Source:
    """One file's records, each with its place, and an account of all that did not become a record."""

    name: str
    format: str = ""
    records: list[tuple[str, Record]] = field(default_factory=list)
    unusable: list[Unusable] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)
    lines_before: int = 0  # if the records are those of a later part of the file

    def place(self, position: int | str) -> str:
        return f"{self.name}:{position + self.lines_before if isinstance(position, int) else position}"

    def add(self, position: int | str, record: Record) -> None:
        self.records.append((self.place(position), record))

    def refuse(self, position: int | str, reason: str) -> None:
        self.unusable.append(Unusable(self.place(position), reason))

    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for _, record in self.records for column in record))


class WrittenFloat(float):
    """A number that keeps its spelling in the file, such as 12.50 or 1e3."""

    text: str

    def __str__(self) -> str:
        return self.text


def parse_float(text: str) -> float:
    if repr(number := float(text)) != text:
        number = WrittenFloat(text)
        number.text = text
    return number


def json_as_written(value: object, scalar: Callable[[object], str] = to_json) -> str:
    """Like `to_json`, which would respell a `WrittenFloat`. `scalar` writes any other value that holds none."""
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{to_json(name)}: {json_as_written(item, scalar)}" for name, item in value.items()) + "}"
        )
    if isinstance(value, list):
        return f"[{', '.join(json_as_written(item, scalar) for item in value)}]"
    return str(value) if isinstance(value, WrittenFloat) else scalar(value)


def from_cell(value: object, column: str) -> object:
    """A list or an object that a table holds as text: JSON, or Python's spelling, which is how dataframes save it."""
    try:
        return from_json(value, column)
    except UserError as error:
        try:
            return json.loads(json.dumps(ast.literal_eval(_NUMPY_ARRAY.sub("", str(value)))))
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise error from None


def decoded(value: object) -> Any:
    """Like `from_cell`, for a value that may just as well be prose."""
    if isinstance(value, str) and value.startswith(("{", "[{")):
        with suppress(UserError):
            return from_cell(value, "")
    return value


def flattened(value: object) -> list[Any]:
    """A value, and every key and value inside it. Not recursive, since JSON may nest beyond Python's limit."""
    found = [value]
    for item in found:
        if isinstance(item, dict):
            found += [*item, *item.values()]
        elif isinstance(item, list):
            found += item
    return found


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def split_lines(text: str) -> list[str]:
    """Files that were joined end to end keep each one's byte-order mark, which is no part of its line."""
    return [line.lstrip("\ufeff") for line in text.split("\n")]


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def cell_text(value: object) -> str:
    """A cell as a person would have typed it: 42 rather than 42.0, a date without its midnight."""
    match value:
        case str():
            return unix_lines(value).strip()
        case bool():
            return str(value).upper()
        case float():
            return format(Decimal(f"{value:.15g}"), "f")  # Excel shows 15 digits, which hides binary rounding
        case datetime() if value.time() == time():
            return value.date().isoformat()
        case datetime() | time():
            return str(value).removesuffix(":00") if value.tzinfo is None else str(value)
        case timedelta():
            minutes, seconds = divmod(round(value.total_seconds()), 60)
            return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)
