"""Arguments in each syntax: whatever the grammar allows is read as valid JSON, and the reverse."""

import datetime
import json
from functools import cache
from itertools import product
from typing import Literal

import jsonschema
import numpy as np
import pytest
from dialects import encoder_of
from pydantic import BaseModel, Field
from tiny import chat

from tutelage.engine.grammar import Grammars, OutputSpec
from tutelage.errors import SchemaError
from tutelage.text.calls import CallReader
from tutelage.text.messages import parse_messages
from tutelage.text.quotes import MAX_QUOTED

pytestmark = pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4", "lfm2"])


class Part(BaseModel):
    colour: Literal["red", "绿色", 3, None]
    inside: list["Part"] = Field([], max_length=1)


class Order(BaseModel):
    note: str | None = Field(max_length=4)
    Parts: list[Part] = Field(min_length=1, max_length=2)
    gears: int = Field(5, ge=1, le=21)
    code: str = Field("a/1", pattern=r"^[a-c^]/[0-9]$")
    size: tuple[bool, Literal["1"] | Literal[2]]
    day: datetime.date


def allowed(constraint, encoder):
    return np.unpackbits(constraint.bitmask(encoder.tokenizer.size), bitorder="little")


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


BIT = {"enum": [0, 1]}
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "unit": {"enum": ["C", "F"]}, "days": {"type": "integer"}},
    "required": ["city"],
}


@pytest.fixture(scope="module")
def speakers(tmp_path_factory):
    @cache
    def load(name):
        encoder = encoder_of(name, tmp_path_factory.mktemp("encoder")).with_thinking(False)
        return encoder, Grammars(encoder, encoder.tokenizer.size)

    return load


def arguments_in(encoder, schema, text):
    reader = CallReader(encoder.call_format, {"f": schema}, [])
    arguments = "".join(part.arguments for letter in text for part in reader.push(letter)[1])
    return json.loads(arguments, object_pairs_hook=without_repeats)


def without_repeats(pairs):
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


class Pairs(list):
    """An object as its (key, value) pairs, which may repeat a key."""


def spelled(value, syntax):
    """Arguments in the order given. Gemma's template cannot serve for this, since it sorts them."""
    if syntax == "tagged":
        values = [(key, item if isinstance(item, str) else spelled(item, "json")) for key, item in value]
        return "".join(f"<parameter={key}>\n{item}\n</parameter>\n" for key, item in values) + "</function>"
    if syntax == "python":
        return ",".join(f"{key}={spelled(item, 'json')}" for key, item in value) + ")"
    quote = '"' if syntax == "json" else '<|"|>'
    if isinstance(value, Pairs):
        key_quote = quote * (syntax == "json")
        return "{" + ",".join(f"{key_quote}{key}{key_quote}:{spelled(item, syntax)}" for key, item in value) + "}"
    if isinstance(value, list):
        return "[" + ",".join(spelled(item, syntax) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else json.dumps(value)


def acceptors(client, schema, **spec):
    """Functions that tell whether the grammar allows a value: as a call's arguments, and as a response_format."""
    encoder, grammars = client
    form = encoder.call_format

    def accepts(compiled, text):
        constraint = compiled.copy()
        for token in [*encoder.tokenizer.ids(text), encoder.end_of_text]:
            if not allowed(constraint, encoder)[token]:
                return False
            constraint.take(token)
        return True

    def as_call(value):
        arguments = spelled(value, form.syntax)
        return accepts(call, form.written([("f", arguments[1:] if form.syntax == "quoted" else arguments)]))

    call = grammars.compile(OutputSpec(tools={"f": schema}, must_call=True, parallel=False, **spec))
    answer = grammars.compile(OutputSpec(schema))
    return as_call, lambda value: accepts(answer, spelled(value, "json"))


@pytest.mark.parametrize(
    ("schema", "wrap"),
    [
        (WEATHER, lambda value: value),
        (holding(v=WEATHER), lambda value: Pairs([("v", value)])),
        (
            holding(v={"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/w"}}, {"type": "null"}]})
            | {"$defs": {"w": WEATHER}},
            lambda value: Pairs([("v", [value, value])]),
        ),
        (
            holding(v={"type": "object", "additionalProperties": WEATHER}),
            lambda value: Pairs([("v", Pairs([("any", value)]))]),
        ),
        (
            {"allOf": [{"$ref": "#/$defs/w"}, {"$ref": "#/$defs/o"}], "$defs": {"w": WEATHER, "o": {"type": "object"}}},
            lambda value: value,
        ),
    ],
    ids=["flat", "nested", "in a list", "in a map", "inherited"],
)
def test_keys_come_in_any_order_each_once_and_the_required_ones_always(speakers, name, schema, wrap):
    members = [("city", "Oslo"), ("unit", "C"), ("days", 2)]
    for accepts in acceptors(speakers(name), schema):
        for chosen in (chosen for size in range(4) for chosen in product(members, repeat=size)):
            valid = members[0] in chosen and len(set(chosen)) == len(chosen)
            assert accepts(wrap(Pairs(chosen))) == valid, chosen


def test_a_key_that_is_not_listed_comes_anywhere_but_only_if_the_schema_asks(speakers, name):
    value = Pairs([("days", 2), ("other", 1), ("city", "Oslo")])
    assert not any(accepts(value) for accepts in acceptors(speakers(name), WEATHER))
    for accepts in acceptors(speakers(name), WEATHER | {"additionalProperties": BIT}):
        assert accepts(value)
        assert not accepts(Pairs([*value, ("days", 1)]))


def test_values_may_be_spelled_as_python_prints_them_only_in_its_syntax(speakers, name):
    (encoder, grammars), value = speakers(name), [{"city": "a\\b\n", "unit": "C"}, {"x": None}, "it's", True]
    schema = holding(v={"type": "array", "prefixItems": [WEATHER]})
    constraint = grammars.compile(OutputSpec(tools={"f": schema}, must_call=True))
    text = encoder.call_format.written([("f", f"v={value!r})")])
    for token in encoder.tokenizer.ids(text):
        if not (accepted := allowed(constraint, encoder)[token]):
            break
        constraint.take(token)
    assert accepted == (name == "lfm2")
    assert not accepted or arguments_in(encoder, schema, text) == {"v": value}


def test_a_large_object_takes_any_order_within_each_64_keys(speakers, name):
    keys = [f"k{n}" for n in range(150)]
    shuffled = Pairs((key, 1) for group in (keys[:64], keys[64:128], keys[128:]) for key in group[::-1])
    for accepts in acceptors(speakers(name), holding(**dict.fromkeys(keys, BIT))):
        assert accepts(shuffled)
        assert not accepts(Pairs(shuffled[1:]))
        assert not accepts(Pairs(shuffled[:128]))


def test_what_only_llguidance_understands_is_still_enforced_in_json(speakers, name):
    patterned = {"type": "object", "properties": {"a": BIT}, "patternProperties": {"^x": BIT}}
    anchored = holding(v={"$ref": "#bit"}) | {"$defs": {"bit": BIT | {"$anchor": "bit"}}}
    _, accepts = acceptors(speakers("qwen3"), holding(v=patterned, w=BIT))
    assert [accepts(Pairs([("w", 0), ("v", Pairs([("x", n)]))])) for n in (1, 2)] == [True, False]
    _, accepts = acceptors(speakers("qwen3"), anchored)
    assert [accepts(Pairs([("v", n)])) for n in (1, 2)] == [True, False]


@pytest.mark.parametrize(
    "schema",
    [
        Order.model_json_schema(),
        holding(
            **{
                "a:b c": {"const": {"x:": [1, "y", None]}},
                "n": {"type": ["integer", "null"], "maximum": 0, "minimum": -9},
            }
        ),
        {"anyOf": [holding(a={"enum": ["1", 2]}), holding(b={"allOf": [{"type": "string"}, {"maxLength": 2}]})]},
        {"properties": {}},
        {"allOf": [holding(a=BIT) | {"additionalProperties": False}, {"properties": {"b": BIT}}]},
        holding(v={"type": "array", "prefixItems": [holding(a=BIT, b=BIT), BIT], "items": False, "minItems": 1}),
        {"properties": {f"k{n}": BIT for n in range(67)}, "required": ["k3", "k65"]},
    ],
    ids=["pydantic", "odd keys", "either", "none", "closed part", "tuple", "many keys"],
)
def test_whatever_the_grammar_allows_is_valid(speakers, name, schema):
    (encoder, grammars), random = speakers(name), np.random.default_rng(0)
    compiled = grammars.compile(OutputSpec(tools={"f": schema}, must_call=True, parallel=False))
    for _ in range(10):
        constraint, tokens = compiled.copy(), []
        while (token := int(random.choice(np.flatnonzero(allowed(constraint, encoder))))) not in encoder.stop_ids:
            constraint.take(token)
            tokens.append(token)
        jsonschema.validate(arguments_in(encoder, schema, encoder.tokenizer.decode(tokens)), schema)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string"}, ' 12\n"a" \\ </parameter <|" 猫\n'),
        ({"type": "string"}, ""),
        ({"type": "string", "maxLength": 9}, "it's\t(a=)"),
        ({"type": "string"}, "True"),
        ({"type": "string", "minLength": 1, "maxLength": 20_000}, "<b>"),
        ({"type": "string", "pattern": "o+", "maxLength": 900}, "a fox"),
        ({"type": ["string", "null"]}, None),
        ({"type": ["string", "null"]}, "12"),
        ({"type": ["string", "number"]}, "NaN"),
        ({"type": "number"}, -1.5),
        ({"type": "boolean"}, False),
        ({"type": "array"}, []),
        ({"type": "object"}, {"a": {}, "b": [[1, 2], {"c": "}"}, True]}),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, {"a": 1, "b": 2}),
        ({}, "words"),
    ],
    ids=str,
)
def test_what_the_template_writes_is_allowed_and_read_back(speakers, name, schema, value):
    (encoder, grammars), schema = speakers(name), holding(v=schema, w={"type": "integer"})
    turn = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"v": value, "w": 1}}]}
    example = encoder.example(parse_messages([*chat("Hi"), turn]))
    constraint, tokens = (
        grammars.compile(OutputSpec(tools={"f": schema})),
        [example.tokens[at] for at in example.targets],
    )
    for token in tokens:
        assert allowed(constraint, encoder)[token], encoder.tokenizer.spelling(token)
        constraint.take(token)
    assert arguments_in(encoder, schema, encoder.tokenizer.decode(tokens[:-1])) == {"v": value, "w": 1}


@pytest.mark.parametrize("limit", [{"minLength": 5}, {"pattern": "fox"}], ids=str)
def test_a_text_cannot_end_before_it_is_valid(speakers, name, limit):
    encoder, grammars = speakers(name)
    turn = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"v": "cat"}}]}
    example = encoder.example(parse_messages([*chat("Hi"), turn]))
    constraint, written = grammars.compile(OutputSpec(tools={"f": holding(v={"type": "string"} | limit)})), []
    for token in (example.tokens[at] for at in example.targets):
        if not allowed(constraint, encoder)[token]:
            break
        constraint.take(token)
        written.append(token)
    assert encoder.tokenizer.decode(written).partition("cat")[1:] in (("cat", ""), ("cat", "\n</parameter"))


@pytest.mark.parametrize("schema", [{"type": "string", "format": "colour"}, {"type": "array", "uniqueItems": True}])
def test_what_cannot_be_enforced_is_refused_unless_the_tool_is_lenient(speakers, name, schema):
    tools = {"f": holding(v=schema)}
    assert speakers(name)[1].compile(OutputSpec(tools=tools, lenient=frozenset("f")))
    with pytest.raises(SchemaError, match=r"colour|uniqueItems"):
        speakers(name)[1].compile(OutputSpec(tools=tools))


@pytest.mark.parametrize("schema", [{"$ref": "#/nowhere"}, {"$ref": "#/properties/v"}, {"type": "text"}, 3], ids=str)
def test_a_malformed_schema_is_refused(speakers, name, schema):
    with pytest.raises(SchemaError):
        speakers(name)[1].compile(OutputSpec(tools={"f": holding(v=schema)}, lenient=frozenset("f")))


@pytest.mark.parametrize(
    "city", [{"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}]}, {"$ref": "#/$defs/text"}, {}]
)
def test_a_quoting_argument_takes_only_whole_words_of_the_prompt(speakers, name, city):
    schema = holding(city=city, note={"type": "string"}, unit={"enum": ["C"]}, code={"type": "string", "minLength": 3})
    schema["$defs"], text = {"text": {"type": "string"}}, "From Minnesota to São Paulo's docks"
    as_call, _ = acceptors(speakers(name), schema, quoting={"f": ["city", "unit", "code", "gone"]}, text=text)

    def allows(value):
        return as_call(Pairs([("city", value), ("note", "anything"), ("unit", "C"), ("code", "xyz")]))

    assert all(map(allows, ["Minnesota", "São Paulo's", ""]))
    assert not any(map(allows, ["Minnissa", "Minne", " Minnesota", "Minnesota São"]))


def longest_quoted(name):
    return MAX_QUOTED // 2 if name == "lfm2" else MAX_QUOTED


def test_a_prompt_too_long_to_quote_from_leaves_the_arguments_free(speakers, name):
    numbers = " ".join(map(str, range(MAX_QUOTED)))
    for length, is_free in (longest_quoted(name), False), (longest_quoted(name) + 1, True):
        as_call, _ = acceptors(speakers(name), WEATHER, quoting={"f": ["city"]}, text=numbers[:length])
        assert as_call(Pairs([("city", "1001 1002")]))
        assert as_call(Pairs([("city", "Oslo")])) == is_free


def test_many_arguments_can_quote_the_longest_prompt(speakers, name):
    properties = {f"k{at}": {"type": "string", "description": f"Number {at}."} for at in range(16)}
    text = " ".join(f"é{at}" for at in range(MAX_QUOTED))[: longest_quoted(name)]
    as_call, _ = acceptors(speakers(name), {"properties": properties}, quoting={"f": list(properties)}, text=text)
    assert as_call(Pairs([("k3", "é1001 é1002")]))
    assert not as_call(Pairs([("k3", "é1001 é1003")]))
