"""Conversations and tools, from a data file or a request, checked and put into OpenAI's shape.

Whatever JSON comes in, the result is either safe to give to a chat template and a tokenizer, or a `UserError`.
"""

import json
import math
import reprlib
import unicodedata
from typing import Any

from tutelage.errors import UserError

Message = dict[str, Any]
Tool = dict[str, Any]

MAX_NESTING = 64  # templates walk schemas and arguments recursively

_ROLE_NAMES = {
    "system": "system developer 系统",
    "user": "user human prompter customer 用户 客户",
    "assistant": "assistant gpt chatgpt chatbot bot model ai agent function_call tool_call 助手 客服",
    "tool": "tool function observation function_response tool_response ipython",
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names.split()}
_CALLING_ROLES = ("function_call", "tool_call")  # ShareGPT turns whose text is the call itself
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false", int: "a number", float: "a number"}


def parse_messages(raw: object, *, strict: bool = False) -> list[Message]:
    """Return messages with a `role` of system, user, assistant or tool, and a string `content`.

    `weight`, `tool_calls`, `tool_call_id`, `name` and `reasoning_content` are kept where present, and so is a
    `finish_reason` of length. A call's arguments end as an object, because chat templates encode them.

    Clients send back calls whose arguments were cut off. Such a call loses its arguments and its turn gets weight 0,
    so that it is never trained. With `strict`, as for a data file, it is an error.
    """
    if not isinstance(raw, list):
        raise UserError(f"messages must be a list, not {kind_of(raw)}")
    if not raw:
        raise UserError("messages is an empty list")
    messages = []
    for number, item in enumerate(raw, 1):
        try:
            messages.append(_message(item, strict))
        except UserError as error:
            raise UserError(f"message {number}: {error}") from None
    return messages


def parse_tools(raw: object) -> list[Tool] | None:
    """Return `{"type": "function", "function": {...}}` entries, or None for no tools. Bare functions are wrapped."""
    tools = from_json(raw, "tools")
    if tools is None or tools == []:
        return None
    if not isinstance(tools, list):
        raise UserError(f"tools must be a list, not {kind_of(tools)}")
    return [_tool(item) for item in tools]


def role_of(client: str) -> str | None:
    """The role that a name such as "Customer:" or "Function Call" stands for."""
    return _ROLES.get(_alias(client))


def without(fields: dict[str, Any], *keys: str | None) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in keys}


def as_text(value: object, what: str) -> str:
    """Return a string as it is and a number as it was written."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            if 0 <= (byte := ord(value[error.start]) - 0xDC80) < 128:  # as "surrogateescape" keeps it
                raise UserError(f"{what} holds a byte in another encoding than the rest ({byte + 128:#x})") from None
            raise UserError(f"{what} holds half of a character (lone surrogate {value[error.start]!a})") from None
        return value
    if type(value) is int or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    raise UserError(f"{what} must be text, not {'NaN or infinity' if isinstance(value, float) else kind_of(value)}")


def from_json(value: object, what: str) -> object:
    """Decode a value that may have been stored as a JSON string. A blank string is None."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False) if value.strip() else None
    except (ValueError, RecursionError):
        raise UserError(f"{what} is not valid JSON: {reprlib.repr(value)}") from None


def to_json(value: object) -> str:
    """As a model reads and writes it: with no escapes for what is not ASCII."""
    return json.dumps(value, ensure_ascii=False)


def check_json(value: object, what: str, depth: int = 0) -> None:
    """Refuse a value that a template could not write as JSON, or a tokenizer could not take."""
    if depth > MAX_NESTING:
        raise UserError(f"{what} is nested more than {MAX_NESTING} levels deep")
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            check_json(item, what, depth + 1)
    elif value is not None and not isinstance(value, bool):
        as_text(value, f"a value in {what}")


def kind_of(value: object) -> str:
    """Name a value's type in the words of someone who wrote JSON."""
    return "null" if value is None else next((name for kind, name in _KINDS.items() if isinstance(value, kind)), "")


def _alias(client: str) -> str:
    if client in _ROLES:
        return client
    return "_".join(unicodedata.normalize("NFKC", client).lower().strip().rstrip(".:").split())


def _message(raw: object, strict: bool) -> Message:
    if not isinstance(raw, dict):
        raise UserError(f"must be an object with a role and content, not {kind_of(raw)}")
    if len(raw) == 2 and raw.get("role") in ("system", "user", "assistant") and isinstance(raw.get("content"), str):
        return {"role": raw["role"], "content": as_text(raw["content"], "content")}  # most messages, in half the time
    given = {str(key).strip().lower(): value for key, value in raw.items() if value is not None}
    client = as_text(given.get("role", given.get("from")), "role")
    if not (role := role_of(client)):
        raise UserError(f"unknown role {reprlib.repr(client)}; use system, user, assistant or tool")
    content = given.get("content", given.get("value", given.get("text")))
    calls = given.get("tool_calls") or given.get("function_call")
    if _alias(client) in _CALLING_ROLES:
        content, calls = None, content
    if calls and role != "assistant":
        raise UserError(f"a {role} message cannot have tool_calls")

    content, thought = _without_thought(content, given) if role == "assistant" else (content, "")
    # Stored journals hash a message's repr, so the order in which its keys are set is fixed.
    empty = content is None and role == "assistant"
    message: Message = {"role": role, "content": "" if empty else _content(content, role)}
    if calls:
        calls = from_json(calls, "the tool call")
        parsed = [_tool_call(call, strict) for call in (calls if isinstance(calls, list) else [calls])]
        message["tool_calls"] = [call for call, _ in parsed]
        if not all(intact for _, intact in parsed):
            given["weight"] = 0
    if "weight" in given:
        if given["weight"] not in (0, 1, "0", "1"):
            raise UserError(f"weight must be 0 or 1, not {reprlib.repr(given['weight'])}")
        message["weight"] = int(given["weight"])
    if given.get("finish_reason") == "length":
        message["finish_reason"] = "length"
    for key in ("tool_call_id", "name"):
        if key in given:
            message[key] = as_text(given[key], key)
    return message | {"reasoning_content": thought} if thought else message


def _without_thought(content: object, given: dict[str, Any]) -> tuple[object, str]:
    """An assistant's content, and its thought, which has several names and may be a part of the content."""
    thoughts = [given["reasoning_content"]] if "reasoning_content" in given else []
    thoughts += [given[key] for key in ("reasoning", "thinking") if isinstance(given.get(key), str)]
    if isinstance(content, list):
        parts = [part for part in content if isinstance(part, dict) and part.get("type") == "thinking"]
        thoughts += [_content([part.get("thinking") for part in parts], "assistant")]
        content = [part for part in content if part not in parts]
    return content, next(filter(str.strip, (as_text(thought, "reasoning_content") for thought in thoughts)), "")


def _content(content: object, role: str) -> str:
    if isinstance(content, list):
        return "\n".join(map(_part, content))
    if isinstance(content, dict) and role == "tool":
        check_json(content, "content")
        return to_json(content)
    return as_text(content, "content")


def _part(part: object) -> str:
    if not isinstance(part, dict):
        return as_text(part, "a content part")
    kind = as_text(part.get("type", "text"), "a content part's type")
    if kind not in _TEXT_PARTS:
        raise UserError(f"content of type {reprlib.repr(kind)} is not supported, only text")
    return as_text(part.get(_TEXT_PARTS[kind]), "a content part's text")


def _tool_call(raw: object, strict: bool) -> tuple[dict[str, Any], bool]:
    """The call, and whether its arguments could be read."""
    function = _function(raw, "a tool call")
    what = f"the arguments field of {reprlib.repr(function['name'])}"
    given, intact = function.get("arguments", function.get("parameters")), True
    try:
        if not isinstance(arguments := from_json(given, what), dict | None):
            raise UserError(f"{what} must be a JSON object, not {kind_of(arguments)}")
    except UserError:
        if strict or not isinstance(given, str):
            raise
        arguments, intact = None, False
    check_json(arguments, what)
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
    if isinstance(raw, dict) and raw.get("id") is not None:
        call = {"id": as_text(raw["id"], "a tool call's id"), **call}
    return call, intact


def _tool(raw: object) -> Tool:
    function = {key: value for key, value in _function(raw, "a tool").items() if key != "type" and value is not None}
    what = f"tool {reprlib.repr(function['name'])}"
    if "parameters" in function:
        function["parameters"] = from_json(function["parameters"], f"the parameters field of {what}")
        if not isinstance(function["parameters"], dict):
            raise UserError(f"the parameters of {what} must be an object, not {kind_of(function['parameters'])}")
    check_json(function, what)
    return {"type": "function", "function": function}


def _function(raw: object, what: str) -> dict[str, Any]:
    """Return the named function that a tool or a call wraps, or is."""
    if not isinstance(raw, dict):
        raise UserError(f"{what} must be an object, not {kind_of(raw)}")
    if raw.get("type") not in (None, "function"):
        raise UserError(f"{what} of type {reprlib.repr(raw['type'])} is not supported, only 'function'")
    function = raw.get("function", raw)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise UserError(f"{what} needs a function with a name")
    as_text(function["name"], f"the name of {what}")
    return function


def plain_text(messages: list[Message]) -> str:
    return "\n\n".join(message["content"] for message in messages)
