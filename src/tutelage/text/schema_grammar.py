"""Compiles a JSON schema to llguidance's Lark rules, in each of the syntaxes of `text.arguments`.

llguidance's own `%json` forces an object's keys into the schema's order, but a tuned model writes them in the order of
its training data. So objects and arrays are compiled here, and `%json` is left the values inside them.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import batched
from typing import Any

from tutelage.errors import SchemaError
from tutelage.text.arguments import KEY_CLOSES, KEY_OPENS, PYTHONS, QUOTE, TAGS_END, VALUE_CLOSES, Syntax, keyword
from tutelage.text.messages import to_json
from tutelage.text.quotes import QUOTES, substrings
from tutelage.text.schemas import Members, Schema, Schemas, is_text, pointer

ANY_TEXT = "/(?s:.*)/"
# One optional space after a comma or a colon, and no other whitespace, so that a model cannot write it for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Like ANY_TEXT, but llguidance sees at once that its complement is empty, and does not search up to maxLength.
ANY_BYTES = r"(~/[^\s\S]/)"
_BARE_KEY = "/[A-Za-z0-9_.-]+/"
JSON_KEY = r'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"/'  # one spelling for each key, so that none can pose as another
_PYTHON_KEY = r"/'[^'\\\x00-\x1f\x7f]*'/"
_PARAMETER_BITS = 64  # the width of a Lark rule's parameter in llguidance
_NUMERIC = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"
_SCALAR = "type", *_NUMERIC, "minLength", "maxLength", "pattern", "format"

_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_FORMATS = {
    "date": f"[0-9]{{4}}-({_DAY})",
    "time": _TIME,
    "date-time": f"[0-9]{{4}}-({_DAY})T{_TIME}",
    "email": r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


literal = to_json  # Lark spells a string as JSON does


def json_rule(schema: Schema, lenient: bool) -> str:
    """llguidance's own rule for a schema. Compiling it also checks that the schema can be enforced."""
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING | {"lenient": lenient}})


def json_quote(text: str) -> str:
    """A terminal for a JSON string that quotes `text`, with or without escapes for what is not ASCII."""
    return rf'"\"" {_quote(text, lambda piece: to_json(piece)[1:-1], lambda piece: json.dumps(piece)[1:-1])} "\""'


def schema_rules(name: str, syntax: Syntax, schema: Schema, lenient: bool) -> dict[str, str]:
    """The rule `name`, and those that it refers to. The schema's `json_rule` must be known to compile."""
    compiler = {"json": _Json, "tagged": _Tagged, "quoted": _Quoted, "python": _Python}[syntax](
        name, schema, lenient, {}
    )
    try:
        return {name: compiler.root()} | compiler.rules
    except RecursionError:
        raise SchemaError("The schema cannot be enforced: its references are circular or too deep.") from None
    except (LookupError, TypeError, ValueError, AttributeError):
        if syntax == "json":
            return {name: json_rule(schema, lenient)}
        raise SchemaError("The schema cannot be enforced: it is malformed, or a reference leads nowhere.") from None


class _Compiler:
    """Adds the rules for one schema to `rules`, under names that start with `name`."""

    comma, end = '","', '"}"'  # between an object's members, and after them

    def __init__(self, name: str, schema: Schema, lenient: bool, rules: dict[str, str]) -> None:
        self._name, self._schemas, self._lenient, self.rules = name, Schemas(schema, lenient), lenient, rules
        self._values: dict[str, str] = {}

    def root(self) -> str:
        return _either([self._object(branch) for branch in self._schemas.branches(self._schemas.root)])

    def _key(self, branch: Schema, key: str | None) -> str:
        """What comes before a member's value. None stands for the keys that the object does not list."""
        raise NotImplementedError

    def _branch(self, branch: Schema) -> str:
        raise NotImplementedError

    def _rule(self, body: str, *, lexeme: bool = False) -> str:
        """Equal lexemes get one name, since llguidance limits their total size and a quote's is large."""
        if lexeme and (known := [name for name, own in self.rules.items() if own == body and name.isupper()]):
            return known[0]
        name = f"{self._name}_{len(self.rules)}"
        self.rules[name := name.upper() if lexeme else name] = body
        return name

    def _value(self, schema: Schema | bool) -> str:
        """The rule is named before its body is compiled, since a schema may be recursive."""
        if (key := json.dumps(schema)) not in self._values:
            self._values[key] = name = self._rule("")
            self.rules[name] = self._alternatives(schema)
        return self._values[key]

    def _alternatives(self, schema: Schema | bool) -> str:
        return _either([self._branch(branch) for branch in self._schemas.branches(schema)])

    def _object(self, branch: Schema) -> str:
        """An object's members in any order, and then its closing mark.

        A rule's parameter has one bit for each listed key, which is set once that key is written. If there are more
        keys than bits, they are split into groups that follow each other, with any order inside a group.
        """
        for unknown in branch.keys() & {"patternProperties", "minProperties", "maxProperties"}:
            self._schemas.give_up(unknown)
        listed, required, others = Members.of(branch)
        keys = [key for key in listed if key in required or self._schemas.branches(listed[key])]
        extra = "" if others is False else f"{self._key(branch, None)} {self._value(others)}"
        if not keys:
            return f"({extra} ({self.comma} {extra})*)? {self.end}" if extra else self.end
        next_group, may_end = "", True
        for group in list(batched(keys, _PARAMETER_BITS))[::-1]:
            needed = sum(key in required for key in group)  # the required keys take the lowest bits
            if_complete = f" %if is_ones([0:{needed}])" if needed else ""
            member = self._rule("") + "_member"
            rest = member + "_rest"
            members = [
                f"{self._key(branch, key)} {self._value(listed[key])} {rest}::set_bit({bit}) %if bit_clear({bit})"
                for bit, key in enumerate(sorted(group, key=lambda key: key not in required))
            ]
            members += [f"{extra} {rest}::_"] if extra else []
            members += [f"{next_group}{if_complete}"] if next_group else []
            if_any_left = "" if extra or next_group else f" %if not(is_ones([0:{len(group)}]))"
            endings = [f"{self.comma} {member}::_{if_any_left}", *[f"{self.end}{if_complete}"] * may_end]
            self.rules |= {f"{member}::_": " | ".join(members), f"{rest}::_": " | ".join(endings)}
            next_group, may_end = f"{member}::0", may_end and not needed
        return f"({next_group} | {self.end})" if may_end else next_group

    def _unlisted_key(self, branch: Schema, pattern: str, spell: Callable[[str], str] = str) -> str:
        """A terminal for any key of this pattern that the object does not list."""
        excluded = "".join(f" & ~{literal(spell(key))}" for key in Members.of(branch).listed if spell(key))
        return self._rule(pattern + excluded, lexeme=True)

    def _items(self, branch: Schema) -> str:
        each, least, most = branch.get("items", True), int(branch.get("minItems", 0)), branch.get("maxItems")
        fixed = each if isinstance(each, list) else branch.get("prefixItems", [])
        each = branch.get("additionalItems", True) if isinstance(each, list) else each
        first, text = (fixed or [each] * (each is not False))[:most], ""
        if each is not False and (most is None or most > len(first)):
            repeats = f"{max(0, least - len(first))},{most - len(first) if most else ''}"
            text = f"({self.comma} {self._value(each)}){{{repeats}}}"
        for at, item in list(enumerate(first))[::-1]:
            text = self._rule(f"({self.comma * bool(at)} {self._value(item)} {text}){'?' * (at >= least)}")
        return text

    def _scalar(self, branch: Schema) -> str:
        """A number or a string, in JSON."""
        return self._rule(json_rule({key: branch[key] for key in _SCALAR if key in branch}, self._lenient))

    def _forms(self, branch: Schema) -> list[str]:
        """The regexes that a string's schema asks it to match."""
        if _is_quoting(branch):
            return [_quote(branch[QUOTES], str)]
        forms = [_searched(branch["pattern"])] if "pattern" in branch else []
        if branch.get("format") in _FORMATS:
            forms.append(f"/{_FORMATS[branch['format']]}/")
        elif "format" in branch:
            self._schemas.give_up(f"the format {branch['format']}")
        return forms

    def _text(self, branch: Schema, after: str) -> str:
        """A string with no escapes. The first `after` ends it, so that may come only once the string is valid."""
        least, forms = int(branch.get("minLength", 0)), self._forms(branch)
        if forms or least:  # with only a minimum length, checking the first characters is enough, and far cheaper
            early = ANY_TEXT if forms else f"/(?s:.{{0,{least - 1}}})/"
            forms.append(f"~({early} {literal(after.rstrip())} {ANY_BYTES})")
        length = f"/(?s:.{_length(branch)})/"
        lexeme = self._rule(f"({' & '.join([length, *forms])}) {literal(after)}", lexeme=True)
        self.rules[f"{lexeme.lower()}[lazy]"] = lexeme
        return lexeme.lower()


class _Json(_Compiler):
    """A value that cannot be taken apart exactly, such as an object with patternProperties, is left to llguidance."""

    comma = "/, ?/"

    def __init__(self, name: str, schema: Schema, lenient: bool, rules: dict[str, str]) -> None:
        super().__init__(name, schema, lenient, rules)
        self._schemas = Schemas(schema, lenient=False)

    def root(self) -> str:
        return self._value(self._schemas.root)

    def _alternatives(self, schema: Schema | bool) -> str:
        if re.search(rf'"(properties|required|\$ref|{QUOTES})"', json.dumps(schema)):
            with suppress(SchemaError):
                branches = self._schemas.branches(schema)
                if any(branch.get("type") in ("object", "array") or _is_quoting(branch) for branch in branches):
                    return super()._alternatives(schema)
        return self._delegated(schema)

    def _branch(self, branch: Schema) -> str:
        if branch.get("type") == "array":
            return f'"[" {self._items(branch)} "]"'
        if _is_quoting(branch):
            return self._rule(json_quote(branch[QUOTES]), lexeme=True)
        if branch.get("type") != "object":
            return self._rule(self._delegated(branch))
        if branch.get("properties") == {} and branch != self._schemas.root:  # how many tools declare a free-form dict
            branch = {"additionalProperties": True} | branch
        return f'"{{" {self._object(branch)}'

    def _key(self, branch: Schema, key: str | None) -> str:
        return f"{self._unlisted_key(branch, JSON_KEY, to_json) if key is None else literal(to_json(key))} /: ?/"

    def _delegated(self, schema: Schema | bool) -> str:
        whole = _rerooted(schema) if isinstance(schema, dict) else {"allOf": [schema]}
        whole.pop("$defs", None)
        root = {"$defs": {"root": _rerooted(self._schemas.root)}} if '"$ref"' in json.dumps(whole) else {}
        return json_rule(whole | root, self._lenient)


class _Tagged(_Compiler):
    """Strings are written bare, and any other value as JSON."""

    comma, end = "", literal(TAGS_END)

    def __init__(self, name: str, schema: Schema, lenient: bool, rules: dict[str, str]) -> None:
        super().__init__(name, schema, lenient, rules)
        self._json = _Json(name, schema, lenient, rules)

    def _key(self, branch: Schema, key: str | None) -> str:
        if key is not None:
            return literal(KEY_OPENS + key + KEY_CLOSES)
        unlisted = self._unlisted_key(branch, _BARE_KEY)
        return self._rule(f"{literal(KEY_OPENS)} {unlisted} {literal(KEY_CLOSES)}", lexeme=True)

    def _branch(self, branch: Schema) -> str:
        if is_text(branch):
            return literal(branch["const"] + VALUE_CLOSES) if "const" in branch else self._text(branch, VALUE_CLOSES)
        if words := _keywords(branch):
            return _either([literal(word + VALUE_CLOSES) for word in words])
        return f"{self._json._value(branch)} {literal(VALUE_CLOSES)}"


class _Bracketed(_Compiler):
    """A syntax with JSON's brackets, and its own way to write strings and constants."""

    def _constant(self, value: object) -> str:
        raise NotImplementedError

    def _string(self, branch: Schema) -> str:
        raise NotImplementedError

    def _branch(self, branch: Schema) -> str:
        if words := _keywords(branch):
            return _either(list(map(literal, words)))
        match branch:
            case {"const": value}:
                return self._constant(value)
            case {"type": "string"}:
                return self._string(branch)
            case {"type": "object"}:
                return f'"{{" {self._object(branch)}'
            case {"type": "array"}:
                return f'"[" {self._items(branch)} "]"'
        return self._scalar(branch)


class _Quoted(_Bracketed):
    def _key(self, branch: Schema, key: str | None) -> str:
        if key is not None:
            return literal(_quoted_key(key))
        return self._rule(f'{self._unlisted_key(branch, _BARE_KEY)} ":"', lexeme=True)

    def _constant(self, value: object) -> str:
        return literal(_quoted(value))

    def _string(self, branch: Schema) -> str:
        return f"{literal(QUOTE)} {self._text(branch, QUOTE)}"


class _Literal(_Bracketed):
    """A value as Python or JSON spells it. Templates write both, and models mix them."""

    comma = "/, ?/"

    def _key(self, branch: Schema, key: str | None) -> str:
        if key is not None:
            return f"{_either_quote(key)} /: ?/"
        double, single = self._unlisted_key(branch, JSON_KEY, to_json), self._unlisted_key(branch, _PYTHON_KEY, _single)
        return f"({double} | {single}) /: ?/"

    def _constant(self, value: object) -> str:
        return _either_quote(value) if isinstance(value, str) else literal(to_json(value))

    def _string(self, branch: Schema) -> str:
        if _is_quoting(branch):
            single = _quote(branch[QUOTES], lambda piece: _single(piece)[1:-1])
            return self._rule(f"/'/ {single} /'/ | {json_quote(branch[QUOTES])}", lexeme=True)
        forms = self._forms(branch)  # they apply to the text itself, so they leave no room for escapes
        character = r"[^'\\]" if forms else r"""([^'\\]|\\['"\\nrt])"""
        inside = " & ".join([f"/{character}{_length(branch)}/", *forms])
        single = self._rule(f"/'/ ({inside}) /'/", lexeme=True)
        return f"({single} | {self._scalar(branch)})"


class _Python(_Compiler):
    """Keyword arguments."""

    comma, end = "/, ?/", '")"'

    def __init__(self, name: str, schema: Schema, lenient: bool, rules: dict[str, str]) -> None:
        super().__init__(name, schema, lenient, rules)
        self._literal = _Literal(name, schema, lenient, rules)

    def _key(self, branch: Schema, key: str | None) -> str:
        if key is not None:
            return literal(keyword(key))
        return self._rule(f'{self._unlisted_key(branch, _BARE_KEY)} "="', lexeme=True)

    def _branch(self, branch: Schema) -> str:
        return self._literal._branch(branch)


def _is_quoting(branch: Schema) -> bool:
    """A string with a pattern, a format or a length is not held to a quote, since none might fit."""
    return QUOTES in branch and branch["type"] == "string" and not branch.keys() & _SCALAR[1:]


def _quote(text: str, *spellings: Callable[[str], str]) -> str:
    """A regex for a quote from `text` in any of these spellings. It starts with no space."""
    options = list(dict.fromkeys(substrings(text, spell) for spell in spellings))
    return f'({_either(options)} & ~(" " {ANY_BYTES}))'


def _single(text: str) -> str:
    """A Python string in single quotes."""
    return "'" + text.translate({ord("\\"): "\\\\", ord("'"): "\\'", ord("\n"): "\\n", ord("\r"): "\\r"}) + "'"


def _either_quote(text: str) -> str:
    return _either([literal(_single(text)), literal(to_json(text))])


def _length(branch: Schema) -> str:
    """A string's bounds, as a regex's count of repeats."""
    most = branch.get("maxLength")
    return f"{{{int(branch.get('minLength', 0))},{'' if most is None else int(most)}}}"


def _either(options: list[str]) -> str:
    if not options:
        raise SchemaError("The schema cannot be enforced: no value fits one of its parts.")
    return f"({' | '.join(options)})"


def _keywords(branch: Schema) -> list[str]:
    """The Python and JSON spellings of a boolean or null branch. Empty for any other branch."""
    kinds: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    values = kinds.get(branch.get("type", ""), [branch.get("const", 0)])
    spelled = [repr(value) for value in values if value is None or isinstance(value, bool)]
    return spelled + [PYTHONS[word] for word in spelled]


def _searched(pattern: str) -> str:
    """Converts a schema's `pattern`, which may match anywhere in a string, to a regex for the whole string."""
    pieces = re.findall(r"\\.|\[(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL)
    inner = "".join(piece for piece in pieces if piece not in ("^", "$"))
    inner = re.sub(r"\\.|[/\n]", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), inner)
    # An anchor in one alternative binds them all, which is only stricter.
    before, after = ("" if anchor in pieces else "(?s:.*)" for anchor in "^$")
    return f"/{before}(?:{inner}){after}/"


def _rerooted(value: Any) -> Any:
    """A copy of a schema whose references point into `#/$defs/root`, where the caller puts the root schema."""
    if isinstance(value, list):
        return list(map(_rerooted, value))
    if not isinstance(value, dict):
        return value
    moved = {"$ref": "#/$defs/root" + pointer(value["$ref"])} if isinstance(value.get("$ref"), str) else {}
    return {key: _rerooted(item) for key, item in value.items() if key != "$id" or not isinstance(item, str)} | moved


def _quoted_key(key: str) -> str:
    return f"{key}:" if re.fullmatch(r"[^:}<]+", key) else f"{_quoted(key)}:"


def _quoted(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(_quoted_key(key) + _quoted(value[key]) for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_quoted, value)) + "]"
    if isinstance(value, str) and QUOTE in value:
        raise SchemaError(f"The schema cannot be enforced: this model cannot write {QUOTE} in a text.")
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)
