"""Replaces e-mail addresses, phone numbers and card numbers with [EMAIL], [PHONE] and [CREDIT_CARD]."""

import json
from contextlib import suppress
from typing import Any

from datafog_core import scan, transform

from tutelage.text.messages import to_json

_ENTITIES = "EMAIL", "PHONE", "CREDIT_CARD"


def masked(value: Any) -> Any:
    """Any JSON value. Text that is itself JSON stays valid, and stays as it is written if it has nothing to mask."""
    match value:
        case dict():
            return {masked(key): masked(item) for key, item in value.items()}
        case list():
            return list(map(masked, value))
        case int() if (text := _masked_text(str(value))) != str(value):
            return text
        case str():
            with suppress(ValueError, RecursionError):
                if isinstance(record := json.loads(value), dict | list):
                    return value if (safe := masked(record)) == record else to_json(safe)
            return _masked_text(value)
    return value


def _masked_text(text: str) -> str:
    return transform(text, scan(text, {"entities": _ENTITIES}), {"default": {"strategy": "redact"}}).text
