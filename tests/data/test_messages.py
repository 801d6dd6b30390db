import json
from contextlib import suppress
from functools import reduce

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tutelage.errors import UserError
from tutelage.text.messages import parse_messages, parse_tools

CALL = {"type": "function", "function": {"name": "book", "arguments": {"when": 12}}}


def calling(arguments):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": "book", "arguments": arguments}}]}]


@pytest.mark.parametrize(
    ("alias", "role"), [(" Human ", "user"), ("GPT", "assistant"), ("developer", "system"), ("observation", "tool")]
)
def test_roles_have_aliases(alias, role):
    assert parse_messages([{"from": alias, "value": "x", "extra": 1}]) == [{"role": role, "content": "x"}]


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "assistant", "function_call": {"name": "book", "arguments": '{"when": 12}'}},
        {"from": "function_call", "value": '{"name": "book", "arguments": {"when": 12}}'},
    ],
)
def test_every_spelling_of_a_call_ends_with_object_arguments(message):
    assert parse_messages([message]) == [{"role": "assistant", "content": "", "tool_calls": [CALL]}]


def test_optional_fields_are_kept_only_where_present():
    message = {"role": "tool", "content": "ok", "tool_call_id": "c1", "name": "book"}
    assert parse_messages([{**message, "weight": None, "tool_calls": []}]) == [message]


def test_bare_functions_are_wrapped_and_no_tools_is_none():
    assert parse_tools('[{"name": "book"}]') == [{"type": "function", "function": {"name": "book"}}]
    assert [parse_tools(raw) for raw in (None, [], "", "[]")] == [None] * 4


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        ("hello", "must be a list, not text"),
        ([], "empty"),
        ([{"role": "user"}], "message 1: content must be text, not null"),
        ([{"role": "user", "content": "\ud83d"}], "lone surrogate"),
        ([{"role": "assistant", "content": "x", "weight": 0.5}], "weight must be 0 or 1, not 0.5"),
        (calling('{"when": "\\ud83d"}'), "lone surrogate"),
        (calling("{when"), "not valid JSON"),
        (calling("[" * 100_000), "not valid JSON"),
        (calling("[1]"), "must be a JSON object"),
        (calling(reduce(lambda inner, _: {"a": inner}, range(70), {})), "more than 64 levels"),
    ],
)
def test_bad_messages_are_refused_with_the_reason(raw, reason):
    with pytest.raises(UserError, match=reason):
        parse_messages(raw, strict=True)


def test_keys_keep_the_order_that_stored_journals_hashed():
    [message] = parse_messages([{"weight": 1, "name": "n", **calling("{}")[0]}])
    assert list(message) == ["role", "content", "tool_calls", "weight", "name"]


def test_an_assistant_turn_may_have_null_content():
    assert parse_messages([{"role": "assistant", "content": None}]) == [{"role": "assistant", "content": ""}]


@pytest.mark.parametrize("arguments", ['{"when": "no', "[1]"])
def test_a_call_with_cut_off_arguments_is_context_in_a_request_and_refused_in_a_file(load, arguments):
    [message] = parse_messages([calling(arguments)[0] | {"weight": 1}])
    assert (message["weight"], message["tool_calls"][0]["function"]) == (0, {"name": "book", "arguments": {}})
    with pytest.raises(UserError, match="message 2: the arguments field of 'book'"):
        load("a.jsonl", [{"messages": [{"role": "user", "content": "Q"}, *calling(arguments)]}])


WORDS = st.sampled_from(
    ["role", "content", "type", "text", "function", "name", "arguments", "parameters", "id", "\ud83d"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "tool", "function_call"])},
    optional=dict.fromkeys(["content", "tool_calls", "weight", "name"], VALUES),
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(VALUES | MESSAGES)
def test_any_json_is_refused_or_parsed_into_something_stable_and_encodable(value):
    for parse in (parse_messages, parse_tools):
        parsed = None
        with suppress(UserError):
            parsed = parse([value])
        if parsed:
            assert parse(json.loads(json.dumps(parsed, ensure_ascii=False, allow_nan=False).encode())) == parsed
