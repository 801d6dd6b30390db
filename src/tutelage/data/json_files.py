"""JSON and JSONL, told apart by what the file holds, since each is often given the other's name."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from tutelage.data.foreign import is_foreign
from tutelage.data.names import RANKED, matching_columns
from tutelage.data.records import Record, Source, parse_float, split_lines
from tutelage.errors import UserError
from tutelage.text.messages import kind_of

# Dataframes write a missing value as NaN, and people type line breaks and tabs straight into strings.
_DECODER = json.JSONDecoder(strict=False, parse_float=parse_float, parse_constant=lambda _: None)
_GAP = re.compile(r"(?:[\s,]|//.*|```.*)*+")  # between rows: commas, comments, the code fence of a pasted answer
_OBJECT_START = re.compile(r'[\s\[]*\{\s*"')


def looks_like_json(text: str) -> bool:
    return _OBJECT_START.match(text) is not None


def read_json(source: Source, text: str, known: Collection[str], by_line: bool = False) -> None:
    by_line = by_line or _has_a_row_a_line(text)
    source.format = "JSONL" if by_line else "JSON"
    values: list[tuple[int | str, object]] = list(_lines(source, text) if by_line else _document(source, text))
    if len(values) == 1 and isinstance(whole := values[0][1], dict) and (inside := _rows_inside(whole, known)):
        source.format = f"JSON, {inside[0]}"
        values = [(f"item {number}", item) for number, item in enumerate(inside[1], 1)]
    for position, value in values:
        if isinstance(value, dict | list):
            source.add(position, value if isinstance(value, dict) else {"messages": value})
        else:
            source.refuse(position, f"a row must be an object, not {kind_of(value)}")


def _rows_inside(whole: Record, known: Collection[str]) -> tuple[str, list[Any]] | None:
    """For a file that is one object: a description of how it holds its rows, and the rows. None if it is one row."""
    if is_foreign(whole):
        return None
    parts = list(whole.values())
    objects = bool(parts) and all(part and isinstance(part, dict) for part in parts)
    if objects and all(part.keys() == parts[0].keys() for part in parts) and all(map(str.isdecimal, parts[0])):
        return "by column", [{name: part[index] for name, part in whole.items()} for index in parts[0]]  # from pandas
    if len(parts) > 1 and not matching_columns(whole, RANKED) and all(_is_column(part, parts[0]) for part in parts):
        return "by column", [dict(zip(whole, cells, strict=True)) for cells in zip(*parts, strict=True)]
    if matching_columns(whole, known):
        return None
    lists = [name for name, part in whole.items() if part and isinstance(part, list)]
    if len(lists) == 1:  # {"version": 2, "data": [...]}
        return f"the list under {lists[0]}", whole[lists[0]]
    return ("a row under each key", parts) if objects and all(matching_columns(part, known) for part in parts) else None


def _is_column(part: object, first: Any) -> bool:
    """A list of objects is not a column: it is a conversation, or the rows themselves."""
    return isinstance(part, list) and len(part) == len(first) and not any(isinstance(cell, dict) for cell in part)


def _has_a_row_a_line(text: str) -> bool:
    """Several lines are tried, so that a broken first row costs only that row."""
    lines = [line[0] for line in islice(re.finditer(r"\S.*", text), 4)]
    if len(lines) < 2 or lines[0].strip() in ("[", "{") or (lines[0].startswith("[") and "]" not in lines[0][-3:]):
        return False
    for line in lines:
        try:
            if isinstance(_DECODER.decode(line.rstrip(", ")), dict | list):
                return True
        except (ValueError, RecursionError):
            continue
    return False


def _lines(source: Source, text: str) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(split_lines(text), 1):
        if _GAP.fullmatch(line):
            continue
        try:
            yield number, _DECODER.decode(line.rstrip(", "))
        except (ValueError, RecursionError) as error:
            source.refuse(number, _syntax(error))


def _document(source: Source, text: str) -> Iterator[tuple[int, object]]:
    """Yield the items of arrays and the values outside them, decoded one by one so that each has its line."""
    line, counted, in_array = 1, 0, False
    position = _past_gap(text, 0)
    while position < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if text[position] == ("]" if in_array else "["):
            in_array, position = not in_array, position + 1
        else:
            try:
                value, position = _DECODER.raw_decode(text, position)
            except (ValueError, RecursionError) as error:
                place = source.place(error.lineno if isinstance(error, json.JSONDecodeError) else line)
                raise UserError(f"{place}: {_syntax(error)}. Mend it there, or export the file again.") from None
            yield line, value
        position = _past_gap(text, position)
    if in_array:
        raise UserError(f"{source.name}: the file ends before its closing ]. It may be cut off; export it again.")


def _past_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _syntax(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "the JSON is nested too deeply" if isinstance(error, RecursionError) else "a JSON number is too long"
