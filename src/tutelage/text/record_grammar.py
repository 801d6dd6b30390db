"""The grammar of a JSON record in which some fields may only quote the prompt."""

import json
from collections.abc import Sequence

from tutelage.text.schema_grammar import JSON_KEY, json_quote, json_rule, literal


def record_rules(quoting: Sequence[str], text: str) -> dict[str, str]:
    """Lark rules for any object whose `quoting` fields, where it has them, are null or a quote from `text`."""
    keys = sorted({literal(json.dumps(key, ensure_ascii=escaped)) for key in quoting for escaped in (False, True)})
    return {
        "start": '"{" (member (/, ?/ member)*)? "}"',
        "member": 'QUOTING /: ?/ (QUOTE | "null") | OTHER /: ?/ value',
        "QUOTING": " | ".join(keys),
        "OTHER": f"{JSON_KEY} & ~QUOTING",
        "QUOTE": json_quote(text),
        "value": json_rule({}, lenient=False),
    }
