"""The syntaxes in which models write a call's arguments, and readers that convert them to JSON as they stream.

    json      {"city": "Oslo", "days": 2}
    tagged    <parameter=city>\\nOslo\\n</parameter>\\n<parameter=days>\\n2\\n</parameter>\\n</function>
    quoted    city:<|"|>Oslo<|"|>,days:2}
    python    city='Oslo', days=2)

A reader does not validate: it relies on the grammar under which the text was decoded.
"""

import json
import re
from collections.abc import Generator
from typing import Any, Literal

from tutelage.text.holdback import Holdback
from tutelage.text.messages import to_json
from tutelage.text.schemas import Members, Schema, Schemas, fits, is_text

Syntax = Literal["json", "tagged", "quoted", "python"]

QUOTE = '<|"|>'
KEY_OPENS, KEY_CLOSES, VALUE_CLOSES, TAGS_END = "<parameter=", ">\n", "\n</parameter>\n", "</function>"
PYTHONS = {"True": "true", "False": "false", "None": "null"}  # templates print Python's spellings, so models learn them

_Reading = Generator[None, None, str]  # yields whenever it needs more text


def samples(key: str, text: str) -> dict[Syntax, str]:
    """One argument, in each syntax."""
    return {
        "json": to_json({key: text}),
        "tagged": KEY_OPENS + key + KEY_CLOSES + text + VALUE_CLOSES + TAGS_END,
        "quoted": f"{key}:{QUOTE}{text}{QUOTE}}}",
        "python": f"{key}='{text}')",
    }


def keyword(key: str) -> str:
    """What precedes a value in the python syntax. A key that would be misread is quoted."""
    return f"{key}=" if re.fullmatch(r"""[^=)'" ][^=)'"]*""", key) else f"{to_json(key)}="


def as_keywords(arguments: dict[str, Any]) -> str:
    """Arguments in the python syntax."""
    values = (
        repr(value) if value is None or isinstance(value, bool) else to_json(value) for value in arguments.values()
    )
    return ", ".join(keyword(key) + value for key, value in zip(arguments, values, strict=True)) + ")"


class ArgumentReader:
    """Reads one call's arguments, which are JSON already."""

    def __init__(self, schema: Schema) -> None:
        self._schemas = Schemas(schema | {"type": "object"}, lenient=True)
        self._unread = self._json = ""
        self._reading = self._read()

    def push(self, text: str) -> tuple[str, str | None]:
        """More of the JSON and, once that is complete, the text that follows it."""
        self._unread, self._json = self._unread + text, ""
        done = next(self._reading, True)
        return self._json, self._unread if done else None

    def _read(self) -> Generator[None, None, None]:
        depth, quoted = 0, False
        while True:
            mark = yield from self._until(*('"\\' if quoted else '"{}'))
            self._json += mark
            if mark == "\\":
                escaped = yield from self._character()
                self._json += escaped
            quoted ^= mark == '"'
            depth += (mark == "{") - (mark == "}")
            if not depth:
                return

    def _character(self) -> _Reading:
        """Returns the next character, without emitting it."""
        while not self._unread:
            yield
        first, self._unread = self._unread[0], self._unread[1:]
        return first

    def _until(self, *marks: str, escaped: bool = False) -> _Reading:
        """Emits the text before the next of these marks, and returns that mark."""
        finder = Holdback(marks)
        while True:
            text, self._unread = finder.push(self._unread), ""
            self._json += to_json(text)[1:-1] if escaped else text
            if finder.found:
                self._unread = finder.held
                return finder.found
            yield

    def _string(self, end: str) -> Generator[None, None, None]:
        self._json += '"'
        yield from self._until(end, escaped=True)
        self._json += '"'

    def _whole(self, *marks: str) -> Generator[None, None, tuple[str, str]]:
        """Returns the text before the next of these marks, without emitting it, and that mark."""
        while not (found := [(at, mark) for mark in marks if (at := self._unread.find(mark)) >= 0]):
            yield
        at, mark = min(found)
        text, self._unread = self._unread[:at], self._unread[at + len(mark) :]
        return text, mark


class _Tagged(ArgumentReader):
    """Nothing marks a value as text, so the schema says which are."""

    def _read(self) -> Generator[None, None, None]:
        objects = [Members.of(branch) for branch in self._schemas.branches(self._schemas.root)]
        self._json, comma = "{", ""
        while (yield from self._whole(KEY_OPENS, TAGS_END))[1] == KEY_OPENS:
            key, _ = yield from self._whole(KEY_CLOSES)
            self._json, comma = f"{self._json}{comma}{to_json(key)}: ", ", "
            branches = [b for own in objects for b in self._schemas.branches(own.listed.get(key, own.others))]
            if all(map(is_text, branches)):
                yield from self._string(VALUE_CLOSES)
            else:
                text, _ = yield from self._whole(VALUE_CLOSES)
                self._json += _typed(text, branches)
        self._json += "}"


def _typed(text: str, branches: list[Schema]) -> str:
    """A value as JSON. It is text unless it reads as something else that the schema allows."""
    spelled = PYTHONS.get(text, text)
    if not any(map(is_text, branches)):
        return spelled
    try:
        value = json.loads(spelled)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return to_json(text)
    other = {"const": text} not in branches and any(fits(value, b) for b in branches if not is_text(b))
    return spelled if other else to_json(text)


class _Quoted(ArgumentReader):
    """Like JSON, but keys have no quotes and strings have no escapes. The opening { has already been read."""

    def _read(self) -> Generator[None, None, None]:
        self._json, inside, keyed = "{", ["{"], True
        while inside:
            word, mark = yield from self._whole(QUOTE, *(":}" if keyed else ",{}[]"))
            self._json += to_json(word) if keyed and word else PYTHONS.get(word, word)
            if mark == QUOTE:
                yield from self._string(QUOTE)
                continue
            self._json += mark + " " * (mark in ":,")
            inside = [*inside, mark] if mark in "{[" else inside[:-1] if mark in "}]" else inside
            keyed = mark in "{," and inside[-1] == "{"


class _Python(ArgumentReader):
    """Keyword arguments, with values spelled as in Python or as in JSON. The opening ( has already been read."""

    def _read(self) -> Generator[None, None, None]:
        self._json, depth, keyed = "{", 1, True
        while depth:
            word, mark = yield from self._whole(*"'\"", *("=)" if keyed else ",:{}[])"))
            word = word.lstrip(" ")
            self._json += to_json(word) if keyed and word else PYTHONS.get(word, word)
            if mark in "'\"":
                yield from self._literal(mark)
                continue
            self._json += {"=": ": ", ":": ": ", ",": ", ", ")": "}"}.get(mark, mark)
            depth += (mark in "{[") - (mark in "}])")
            keyed = mark == "," and depth == 1

    def _literal(self, quote: str) -> Generator[None, None, None]:
        self._json += '"'
        while (yield from self._until(quote, "\\", escaped=True)) != quote:
            escaped = yield from self._character()
            self._json += escaped if escaped == "'" else "\\" + escaped
        self._json += '"'


def reader_for(syntax: Syntax, schema: Schema) -> ArgumentReader:
    return {"json": ArgumentReader, "tagged": _Tagged, "quoted": _Quoted, "python": _Python}[syntax](schema)
