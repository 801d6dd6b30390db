"""Logged API calls and batch files: a request's messages, and the answer inside the response's envelope."""

from typing import Any

from tutelage.data.names import PROMPT, RESPONSE, matching_columns
from tutelage.data.records import Record, Source, decoded
from tutelage.data.turns import is_message
from tutelage.errors import UserError
from tutelage.text.messages import without

REQUESTS = ("request", "request_body", "body", "params", "payload", "modelInput", "input")
_RESPONSES = ("response", "response_body", "result", "modelOutput", "output", "completion")
_TRUNCATED = ("length", "max_tokens", "MAX_TOKENS", "max_output_tokens")
_FILTERED = ("content_filter", "content_filtered", "guardrail_intervened", "SAFETY", "RECITATION")


def logged_call(record: Record) -> list[Record] | None:
    """A record for each of the response's choices, or one with only the request if no response is logged."""
    wrapper = next((name for name in REQUESTS if name in record and _request(record[name])), None)
    column = next((name for name in _RESPONSES if name in record), None)
    if answers := answers_in(record):  # a stored completion is the envelope itself
        rest = without(record, "choices", "candidates", "output", wrapper)
        request = _request(record[wrapper] if wrapper else rest)
    elif wrapper or "messages" in record or "contents" in record:
        rest = without(record, column, wrapper)
        request = None if matching_columns(rest, PROMPT) else _request(record[wrapper] if wrapper else rest)
        if request and column:
            answers = answers_in(record[column]) or _bare_answer(request, column, record[column])
            if not answers and wrapper not in (None, "input"):
                raise UserError(f"{column} holds no answer that can be read. The call may have failed")
        if not answers and (column or not wrapper):
            return None
    elif "custom_id" in record and column and not (matching_columns(record, PROMPT) or isinstance(record[column], str)):
        raise UserError("this is a batch's result, which holds no prompt. Name the batch's input file too")
    else:
        return None
    if not request:
        raise UserError("this is an API's response without its request, so it has no prompt")
    turns = "messages" if isinstance(request.get("messages"), list) else "contents"
    rest = without(rest, "input", "instructions", "prompt")
    return [rest | request | {turns: [*request[turns], *answer]} for answer in answers or [[]]]


def _bare_answer(request: Record, column: str, response: object) -> list[list[Any]]:
    """A response that was logged without its envelope, as a message or as text."""
    match request.get("messages", request.get("contents")):
        case [*_, {"role": "user" | "tool"}] if matching_columns([column], RESPONSE):
            if isinstance(response, str):
                return [[{"role": "assistant", "content": response}]]
            return [[response]] if is_message(response) else []
    return []


def answers_in(response: object) -> list[list[Any]]:
    """The turns of each choice in an API's response. Any other value has none."""
    match decoded(response):
        case {"choices": [{"message": {"role": _}} | {"text": _, "finish_reason": _}, *_] as choices}:  # OpenAI
            return [
                _finished(c.get("message") or {"role": "assistant", "content": c.get("text")}, c.get("finish_reason"))
                for c in choices
                if isinstance(c, dict)
            ]
        case {"candidates": [{"content": {"parts": _}}, *_] as choices}:  # Gemini
            return [_finished(c.get("content"), c.get("finishReason")) for c in choices if isinstance(c, dict)]
        case {"object": "response", "output": [*items, last]} as whole:  # OpenAI's Responses API
            details = whole.get("incomplete_details")
            return [items + _finished(last, details.get("reason") if isinstance(details, dict) else None)]
        case {"role": "assistant", "content": content, "stop_reason": reason}:  # Anthropic
            return [_finished({"role": "assistant", "content": content}, reason)]
        case {"output": {"message": turn}, "stopReason": reason} | {"message": turn, "done_reason": reason}:
            return [_finished(turn, reason)]  # Bedrock, Ollama
        case {"status_code": _, "body": dict(inner)} | {"type": "succeeded", "message": dict(inner)}:  # batch results
            return answers_in(inner)
    return []


def is_envelope(response: object) -> bool:
    """Whether a value is an API's response, if only an error or a piece of a stream."""
    match response:
        case {"error": {"message": _}} | {"object": "chat.completion" | "chat.completion.chunk" | "text_completion"}:
            return True
    return False


def join_batches(sources: list[Source]) -> list[Source]:
    """Move each result of a batch beside its request, by `custom_id`. Returns the sources that this emptied."""
    requests: dict[str, list[Record]] = {}
    for source in sources:
        for _, record in source.records:
            if "custom_id" in record and record.keys().isdisjoint(_RESPONSES):
                requests.setdefault(str(record["custom_id"]), []).append(record)
    emptied = []
    for source in sources if requests else []:
        left = []
        for place, record in source.records:
            matches = requests.get(str(record.get("custom_id")), [])
            if len(matches) == 1 and matches[0].keys().isdisjoint(_RESPONSES) and record.keys() & _RESPONSES:
                matches[0].update(record)
                source.notes["batch results joined to their requests"] += 1
            else:
                left.append((place, record))
        emptied += [source] if source.records and not left else []
        source.records = left
    return emptied


def _request(value: object) -> Record | None:
    match decoded(value):
        case ({"messages": list()} | {"contents": [{"parts": _}, *_]}) as request:
            return dict(request)
        case {"model": _, "input": str(asked) | list(asked), **rest} | {"model": _, "prompt": str(asked), **rest}:
            turns = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
            system = {"system": rest.pop("instructions")} if "instructions" in rest else {}
            return {str(name): item for name, item in (rest | system).items()} | {"messages": turns}
    return None


def _finished(turn: object, reason: object) -> list[Any]:
    if reason in _FILTERED:
        raise UserError(f"a content filter stopped the answer ({reason})")
    if isinstance(turn, dict) and "parts" in turn:
        turn = {"role": "model"} | turn
    return [turn | {"finish_reason": "length"} if isinstance(turn, dict) and reason in _TRUNCATED else turn]
