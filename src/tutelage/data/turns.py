"""A data file's messages and tools, in any vendor's or trainer's spelling, converted to OpenAI's."""

import re
import reprlib
from collections import Counter
from typing import Any

from tutelage.data.records import flattened
from tutelage.errors import UserError
from tutelage.text.messages import (
    Message,
    Tool,
    as_text,
    check_json,
    from_json,
    parse_messages,
    parse_tools,
    role_of,
    to_json,
)

_ALIASES = {"from": "role", "author": "role", "speaker": "role", "value": "content", "text": "content"}
_ALIASES |= {"parts": "content", "message": "content"}
_MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "function_call", "tool_call_id", "finish_reason", "type"}
_MESSAGE_KEYS |= {"reasoning_content", "reasoning", "thinking"}

# Keys that say whether a turn is trained, and the value that means it is.
_LOSS_FLAGS = dict.fromkeys(["weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"], True)
_LOSS_FLAGS |= {"train": True, "training": True, "trainable": True, "mask": False, "masked": False}
_FLAG_VALUES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_MAY_AFFECT_LOSS = re.compile("loss|train|mask|weight|learn|ignore|skip")
_MAY_MARK_TARGETS = re.compile("target|label|supervis")  # with any value but false, these only describe a turn

# One object may hold a whole exchange, as in Firefly's {"human": ..., "assistant": ...} and XTuner's input and output.
_EXCHANGE_KEYS = {
    "system": {"system"},
    "user": {"human", "user", "input", "instruction", "prompt", "query", "question"},
    "assistant": {"assistant", "gpt", "bot", "output", "response", "completion", "answer"},
}


def read_messages(raw: object, notes: Counter[str]) -> list[Message]:
    """Keys that are not used are counted in `notes`. One that might decide what is trained is an error."""
    if not isinstance(raw, list) or all(map(_is_plain, raw)):
        return parse_messages(raw)  # which says what is wrong with any other type
    turns: list[Any] = []
    for number, item in enumerate(raw, 1):
        try:
            converted = _converted(item, notes)
        except UserError as error:
            raise UserError(f"message {number}: {error}") from None
        match turns[-1:], item:
            case [{"role": "assistant"} as last], {"type": "function_call"}:  # the Responses API lists calls apart
                last["tool_calls"] = [*last.get("tool_calls", []), *converted[0].get("tool_calls", [])]
            case _:
                turns += converted
    return parse_messages(turns, strict=True)


def read_tools(raw: object) -> list[Tool]:
    return parse_tools([each for tool in raw for each in _functions(tool)] if isinstance(raw, list) else raw) or []


def is_message(value: object) -> bool:
    keys = {name.strip().lower() for name in value} if isinstance(value, dict) else set()
    return keys >= {"from", "value"} or ("role" in keys and not keys.isdisjoint(("content", "tool_calls", "parts")))


def roles_inside(value: object) -> set[str]:
    """The roles of the messages that are nested anywhere in a value."""
    said = ("content", "text", "value", "parts", "tool_calls")
    messages = [item for item in flattened(value) if isinstance(item, dict) and not item.keys().isdisjoint(said)]
    return {role for item in messages if (role := role_of(str(item.get("role", item.get("from")))))}


def _is_plain(item: object) -> bool:
    return isinstance(item, dict) and len(item) == 2 and "role" in item and isinstance(item.get("content"), str)


def _converted(item: Any, notes: Counter[str]) -> list[Any]:
    match item:
        case [question, reply]:
            return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        case {"type": "function_call" | "function_call_output"} if "role" not in item:
            return _with_parts({"role": "assistant"}, [item], notes)
        case {"type": "reasoning"} if "role" not in item:
            notes["reasoning items of the Responses API left out"] += 1
            return []
        case dict():
            given = {str(name).strip().lower(): value for name, value in item.items() if value is not None}
        case _:
            return [item]

    for alias, name in _ALIASES.items():
        if alias in given and name not in given:
            given[name] = given.pop(alias)
    if "role" not in given and "parts" in item:  # Gemini's default
        given["role"] = "user"
    turns = [] if "role" in given else _exchange(given)
    turns = turns or [{name: given.pop(name) for name in _MESSAGE_KEYS & given.keys()}]
    answer = turns[-1] if role_of(str(turns[-1].get("role"))) == "assistant" else {}
    for name in [name for name in given if name in _LOSS_FLAGS]:
        value = given.pop(name)
        if answer:
            answer["weight"] = min(answer.get("weight", 1), _weight(name, value))
    _note_unused(given, notes)
    return [
        each
        for turn in turns
        for each in (_with_parts(turn, turn["content"], notes) if isinstance(turn.get("content"), list) else [turn])
    ]


def _exchange(given: dict[str, Any]) -> list[dict[str, Any]]:
    """Moves the turns out of `given`. Two keys for one role would leave a choice, so they give no turns."""
    found = {role: [name for name in given if name in names] for role, names in _EXCHANGE_KEYS.items()}
    if len(found["user"]) != 1 or len(found["assistant"]) > 1:
        return []
    turns = [{"role": role, "content": given.pop(name)} for role, names in found.items() for name in names]
    return [turn for turn in turns if turn["content"] != "" or turn["role"] != "system"]


def _weight(name: str, value: object) -> int:
    flag = _FLAG_VALUES.get(str(value).lower())
    if flag is None:
        raise UserError(f"{name} must be 0 or 1, not {reprlib.repr(value)}")
    if name == "mask" and str(value)[0].isdigit():
        raise UserError("mask: 1 hides a turn in some tools and trains it in others. Write weight: 0 to hide a turn")
    return int(flag == _LOSS_FLAGS[name])


def _note_unused(keys: dict[str, Any], notes: Counter[str]) -> None:
    for name, value in keys.items():
        if value not in (None, "", [], {}):
            flags = [key for key in value if key in _LOSS_FLAGS] if isinstance(value, dict) else []
            if flags or _MAY_AFFECT_LOSS.search(name) or (value is False and _MAY_MARK_TARGETS.search(name)):
                raise UserError(f"{name!r} may say what is trained, but is not understood. Use weight: 0 on a turn")
            notes[f"unused key in messages, {reprlib.repr(name)}"] += 1


def _with_parts(turn: dict[str, Any], parts: list[Any], notes: Counter[str]) -> list[dict[str, Any]]:
    """Anthropic, Bedrock and Gemini put calls and their results among a turn's parts. Each result becomes a turn."""
    content: list[object] = []
    calls: list[object] = []
    results: list[dict[str, Any]] = []
    for part in parts:
        match part:
            case {"type": "tool_use", "name": name, "input": arguments} | {
                "type": "function_call",
                "name": name,
                "arguments": arguments,
            }:
                calls.append({"id": part.get("call_id", part.get("id")), "name": name, "arguments": arguments})
            case {"toolUse": dict(call)} | {"functionCall": dict(call)} | {"function_call": dict(call)}:
                arguments = call.get("input", call.get("args"))
                calls.append({"id": call.get("toolUseId"), "name": call.get("name"), "arguments": arguments})
            case {"type": "tool_call", "value": str(call)}:
                calls.append(from_json(call, "the tool call"))
            case (
                {"type": "tool_result", "tool_use_id": call_id, "content": result}
                | {"type": "function_call_output", "call_id": call_id, "output": result}
                | {"toolResult": {"toolUseId": call_id, "content": result}}
            ):
                result = [_text_part(each, notes) for each in result] if isinstance(result, list) else result
                results.append({"role": "tool", "tool_call_id": call_id, "content": result})
            case {"functionResponse": dict(result)} | {"function_response": dict(result)}:
                results.append({"role": "tool", "name": result.get("name"), "content": result.get("response")})
            case {"cachePoint": _}:
                pass
            case _:
                content.append(_text_part(part, notes))
    turn = turn | {"content": content} | ({"tool_calls": calls} if calls else {})
    return [*results, turn] if content or calls or not results else results


def _text_part(part: Any, notes: Counter[str]) -> object:
    match part:
        case (
            {"thought": True, "text": thought}
            | {"type": "reasoning", "value": thought}
            | {"reasoningContent": {"reasoningText": {"text": thought}}}
        ):
            return {"type": "thinking", "thinking": thought}
        case {"json": value}:
            check_json(value, "content")
            return to_json(value)
        case {"text": text} | {"value": text} if str(part.get("type", "text")).endswith("text"):
            _note_unused({name: value for name, value in part.items() if name not in ("type", "text", "value")}, notes)
            return as_text(text, "a content part's text")
        case dict() if part and "type" not in part:
            return {"type": next(iter(part))}  # such as Gemini's fileData, which is then refused by that name
    return part


def _functions(tool: object) -> list[Any]:
    match tool:
        case {"functionDeclarations": list(functions)} | {"function_declarations": list(functions)}:  # Gemini
            return functions
        case {"toolSpec": {"inputSchema": {"json": schema}, **rest}} | {"input_schema": schema, **rest}:
            return [{"name": rest.get("name"), "description": rest.get("description"), "parameters": schema}]
    return [tool]
