"""Reads a call that was passed on, whole or streamed and in either API, as one chat completion with its request."""

import json
from collections.abc import Iterator

from tutelage.data.rows import Row
from tutelage.errors import UserError
from tutelage.server.errors import ApiError
from tutelage.server.exchange import Json
from tutelage.server.recent import ConversationCache
from tutelage.server.response_request import items_as_messages
from tutelage.text.messages import Message, check_json, without

RECORDED_ROUTES = "/v1/chat/completions", "/v1/responses"


def read_call(route: str, request_body: bytes, response_body: bytes) -> tuple[Json, Json] | None:
    """None if the answer was broken off, or either body is not what its API promises."""
    try:
        request = json.loads(request_body)
        parts = list(_events(response_body)) if request.get("stream") else [json.loads(response_body)]
        if route == "/v1/responses":
            request, completion = _as_chat(request, parts[-1].get("response", parts[-1]))
        else:
            completion = _joined(parts) if request.get("stream") else parts[0]
        check_json([request, completion], "the call")
        match request, completion:
            case {"messages": [*turns]}, {"id": str(), "model": str(), "choices": [{"message": {}} as first, *_]}:
                if first["finish_reason"] and all(isinstance(turn, dict) for turn in turns):
                    return request, completion
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, UserError, ApiError):
        pass
    return None


def _events(stream: bytes) -> Iterator[Json]:
    for line in stream.splitlines():
        if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()) != b"[DONE]":
            yield json.loads(data)


def _joined(chunks: list[Json]) -> Json:
    """The openai package can do this too, but it copies the whole answer for each chunk."""
    choices: dict[int, Json] = {}
    calls: dict[tuple[int, int], Json] = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        empty = {"index": choice["index"], "message": {"role": "assistant", "content": None}, "finish_reason": None}
        whole, delta = choices.setdefault(choice["index"], empty), choice.get("delta") or {}
        whole["finish_reason"] = choice.get("finish_reason") or whole["finish_reason"]
        message = whole["message"]
        for field in "content", "reasoning_content", "refusal":
            if delta.get(field) is not None:
                message[field] = (message.get(field) or "") + delta[field]
        for part in delta.get("tool_calls") or []:
            if (key := (choice["index"], part.get("index", len(calls)))) not in calls:  # Gemini sends no index
                calls[key] = {"id": part.get("id"), "type": "function", "function": {"name": "", "arguments": ""}}
                message.setdefault("tool_calls", []).append(calls[key])
            function, given = calls[key]["function"], part.get("function") or {}
            function["name"] = function["name"] or given.get("name") or ""
            function["arguments"] += given.get("arguments") or ""
    head = {name: chunks[-1].get(name) for name in ("id", "created", "model", "usage")}
    return head | {"object": "chat.completion", "choices": [choices[index] for index in sorted(choices)]}


def _as_chat(request: Json, response: Json) -> tuple[Json, Json]:
    if any(request.get(name) for name in ("previous_response_id", "conversation", "prompt")):
        raise UserError("A part of the conversation is at the provider.")
    system = [{"role": "system", "content": request["instructions"]}] if request.get("instructions") else []
    chat = {name: request.get(name) for name in ("model", "tools", "tool_choice", "temperature", "top_p", "metadata")}
    chat |= {"messages": system + _messages(request["input"]), "max_tokens": request.get("max_output_tokens")}
    chat["response_format"] = (request.get("text") or {}).get("format")
    [answer] = _messages(response["output"])
    finish = {"completed": "tool_calls" if "tool_calls" in answer else "stop", "incomplete": "length"}
    choice = {"index": 0, "message": without(answer, "weight"), "finish_reason": finish[response["status"]]}
    head = {"id": response["id"], "created": int(response["created_at"]), "model": response["model"]}
    return chat, head | {"object": "chat.completion", "choices": [choice]}


def _messages(items: str | list[Json]) -> list[Message]:
    """In the form of chat completions, in which a call's arguments are text."""
    return Row("", items_as_messages(items, ConversationCache(0)), None, None, {}).as_json()["messages"]
