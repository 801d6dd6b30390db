"""The grammar of a JSON record in which some fields may only quote the prompt.

A word has other tokens after a quotation mark than after a space, so a small model has to respell what it copies, and
often gets a rare name wrong.
"""

import json
import re
from collections.abc import Sequence

from tutelage.text.messages import to_json
from tutelage.text.schema_grammar import ANY_BYTES, JSON_KEY, json_rule, literal

MAX_QUOTED = 16_000  # characters of a prompt. A few times as many would exceed llguidance's limits.
_PIECES = re.compile(r"[A-Za-z0-9]+|.", re.DOTALL)  # a quote starts and ends between two of these


def is_quote(value: str, text: str) -> bool:
    """Whether the grammar lets a field of a record about `text` have this value."""
    own, whole = ("\0".join(["", *_PIECES.findall(each), ""]) for each in (value, text))
    return not value.startswith(" ") and (not value or own in whole)


def record_rules(quoting: Sequence[str], text: str) -> dict[str, str]:
    """Lark rules for any object whose `quoting` fields, where it has them, are null or a quote from `text`."""
    keys = sorted({literal(json.dumps(key, ensure_ascii=escaped)) for key in quoting for escaped in (False, True)})
    pieces = _PIECES.findall(text)
    plain, escaped = ([spell(piece)[1:-1] for piece in pieces] for spell in (to_json, json.dumps))
    return {
        "start": '"{" (member (/, ?/ member)*)? "}"',
        "member": 'QUOTING /: ?/ (QUOTE | "null") | OTHER /: ?/ value',
        "QUOTING": " | ".join(keys),
        "OTHER": f"{JSON_KEY} & ~QUOTING",
        "QUOTE": rf'("\"" (PLAIN | ESCAPED) "\"") & ~("\" " {ANY_BYTES})',  # which starts with no space
        "PLAIN": "%regex " + json.dumps({"substring_chunks": plain}),
        "ESCAPED": "PLAIN" if escaped == plain else "%regex " + json.dumps({"substring_chunks": escaped}),
        "value": json_rule({}, lenient=False),
    }
