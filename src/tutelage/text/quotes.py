"""Values that may only quote the prompt: a record's fields and a call's arguments.

A word has other tokens after a quotation mark than after a space, so a small model has to respell what it copies, and
often gets a rare name wrong.
"""

import json
import re
from collections.abc import Callable, Sequence

from tutelage.text.schemas import Schema

MAX_QUOTED = 16_000  # characters to quote from, in one grammar. A few times as many would exceed llguidance's limits.
QUOTES = "x-quotes"  # a keyword of our own in a string's schema: the text that the string must be a quote from
_PIECES = re.compile(r"[A-Za-z0-9]+|.", re.DOTALL)  # a quote starts and ends between two of these


def is_quote(value: str, text: str) -> bool:
    """Whether a grammar allows this value as a quote from `text`."""
    own, whole = ("\0".join(["", *_PIECES.findall(each), ""]) for each in (value, text))
    return not value.startswith(" ") and (not value or own in whole)


def substrings(text: str, spell: Callable[[str], str]) -> str:
    """llguidance's regex for any run of whole pieces of `text`, each as `spell` writes it."""
    return "%regex " + json.dumps({"substring_chunks": list(map(spell, _PIECES.findall(text)))})


def with_quoting(schema: Schema, keys: Sequence[str], text: str) -> Schema:
    """An object's schema in which these of its listed properties quote `text`."""
    listed = schema.get("properties", {})
    marked = {key: listed[key] | {QUOTES: text} for key in keys if isinstance(listed.get(key), dict)}
    return schema | {"properties": listed | marked} if marked else schema
