"""Resolves a JSON schema's references, `allOf` and `anyOf` into a flat list of alternatives."""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple
from urllib.parse import unquote

from tutelage.errors import SchemaError

Schema = dict[str, Any]

MAX_STEPS = 2000  # for one value's schema, since references can make a short schema expand exponentially
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "number": (int, float),
    "integer": (int,),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
_ANNOTATIONS = "title", "description", "default", "examples", "$defs", "definitions", "$id", "$schema"


class Members(NamedTuple):
    """An object's listed keys, in order. `others` is the schema of any further ones, or False."""

    listed: dict[str, Schema | bool]
    required: list[str]
    others: Schema | bool

    @classmethod
    def of(cls, branch: Schema) -> "Members":
        """An object that lists its properties gets no others unless it asks for them: small models invent keys."""
        listed, required = branch.get("properties", {}), branch.get("required", [])
        unlisted = {key: branch.get("additionalProperties", True) for key in required if key not in listed}
        return cls(listed | unlisted, required, branch.get("additionalProperties", "properties" not in branch))


class Schemas:
    """The schemas inside `root`. If `lenient`, what cannot be enforced is passed over."""

    def __init__(self, root: Schema, lenient: bool) -> None:
        self.root, self._lenient = root, lenient

    def branches(self, schema: Schema | bool) -> list[Schema]:
        """The alternatives that a schema allows, each with one `type` or a `const`, and no reference of its own."""
        return list(self._branches(schema, count()))

    def give_up(self, what: str) -> None:
        if not self._lenient:
            raise SchemaError(f"The schema cannot be enforced in this model's form of tool call: {what}")

    def _branches(self, schema: Schema | bool, steps: Iterator[int]) -> Iterator[Schema]:
        _count_step(steps)
        if schema is False:
            return
        schema = {} if schema is True else dict(schema)
        kinds = schema.get("type", [kind for kind in _TYPES if kind != "integer"])
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if "$ref" in schema or "allOf" in schema:
            yield from self._branches(self._merged(*self._conjuncts(schema, steps)), steps)
        elif "anyOf" in schema or "oneOf" in schema:
            for option in schema.pop("anyOf" if "anyOf" in schema else "oneOf"):
                yield from self._branches(self._merged(schema, *self._conjuncts(option, steps)), steps)
        elif "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            yield from ({"const": value} for value in values if any(type(value) in _TYPES[kind] for kind in kinds))
        else:
            yield from (schema | {"type": kind} for kind in kinds)

    def _conjuncts(self, schema: Schema | bool, steps: Iterator[int]) -> Iterator[Schema | bool]:
        """The schemas that a value must all satisfy: this one, and those that its `$ref` and `allOf` lead to."""
        _count_step(steps)
        if isinstance(schema, bool):
            yield schema
            return
        yield {key: value for key, value in schema.items() if key not in ("$ref", "allOf")}
        for part in [*([self._target(schema["$ref"])] if "$ref" in schema else []), *schema.get("allOf", [])]:
            yield from self._conjuncts(part, steps)

    def _target(self, reference: str) -> Schema | bool:
        found: Any = self.root
        for step in unquote(pointer(reference)).split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        return found

    def _merged(self, *parts: Schema | bool) -> Schema | bool:
        if any(part is False for part in parts):
            return False
        merged: Schema = {}
        for key, value in (item for part in parts if isinstance(part, dict) for item in part.items()):
            old: Any = merged.setdefault(key, value)
            if old == value or key in _ANNOTATIONS:
                continue
            if key == "required":
                merged[key] = list(dict.fromkeys(old + value))
            elif key == "properties":
                merged[key] = old | {k: {"allOf": [old[k], own]} if k in old else own for k, own in value.items()}
            elif key == "type":
                ours, theirs = ([kinds] if isinstance(kinds, str) else kinds for kinds in (old, value))
                merged[key] = [k for k, kinds in _TYPES.items() if _covers(ours, kinds) and _covers(theirs, kinds)]
            else:
                self.give_up(f"it gives one value two of {key}")
        for part in parts:  # a part's additionalProperties also binds the keys that only other parts list
            if isinstance(part, dict) and "additionalProperties" in part and "properties" in merged:
                merged["properties"] = {
                    key: own if key in part.get("properties", {}) else {"allOf": [own, part["additionalProperties"]]}
                    for key, own in merged["properties"].items()
                }
        return merged


def pointer(reference: str) -> str:
    """The JSON pointer of a `$ref` into the same document. Anchors and URLs are not supported."""
    if reference != "#" and not reference.startswith("#/"):
        raise LookupError(reference)
    return reference[1:]


def _count_step(steps: Iterator[int]) -> None:
    if next(steps) > MAX_STEPS:
        raise SchemaError("The schema cannot be enforced: it has too many alternatives.")


def fits(value: object, branch: Schema) -> bool:
    """Whether a value is of a branch's type, or is its constant."""
    if "const" in branch:
        return value == branch["const"] and isinstance(value, bool) == isinstance(branch["const"], bool)
    return type(value) in _TYPES[branch["type"]]


def is_text(branch: Schema) -> bool:
    return isinstance(branch["const"], str) if "const" in branch else branch["type"] == "string"


def _covers(names: list[str], kinds: tuple[type, ...]) -> bool:
    return set(kinds) <= {kind for name in names for kind in _TYPES[name]}
