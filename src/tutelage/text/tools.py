"""Puts tools, calls and results in the form that a chat template takes, or as plain text if it takes none."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from tutelage.text.arguments import as_keywords
from tutelage.text.calls import CallFormat
from tutelage.text.messages import Message, Tool, to_json, without

CALL_ID = 9  # Mistral's templates refuse a tool call's id of any other length

_OFFER = """You can call these tools:
{}
To call one, write <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>

"""


def json_calls(opening: str, separator: str, closing: str) -> CallFormat:
    """The format in which each call is an object with a name and arguments."""
    return CallFormat(opening + '{"name": "', '", "arguments": ', "}" + separator + '{"name": "', "}" + closing)


SPELLED_OUT = json_calls("<tool_call>", "</tool_call>\n<tool_call>", "</tool_call>")


@dataclass(frozen=True)
class ToolUse:
    """How a template handles tools."""

    form: CallFormat = SPELLED_OUT
    offered: Literal["variable", "system"] | None = None  # where it reads `tools`: a variable, or the system message
    writes_calls: bool = False
    end: str | None = None  # the token that follows calls, if it is not the one that ends a turn
    words_last: bool = False  # it writes a calling turn's content after the tool results, and ends the turn there
    drops_words: bool = False  # it leaves out the content of a turn that has calls


def spell_out(messages: list[Message], tools: list[Tool] | None, alternate: bool) -> list[Message]:
    """The same turns with no `tool_calls` and no tool role. The tools open the first user turn.

    If roles must `alternate`, results share one user turn with each other, and with the user's words after them.
    """
    offer = _OFFER.format("\n".join(to_json(tool["function"]) for tool in tools)) if tools else ""
    messages = with_user_turn(messages, "") if tools else messages
    spelled: list[Message] = []
    for before, message in zip([{}, *messages], map(partial(with_calls_as_text, SPELLED_OUT), messages), strict=False):
        role, content = message["role"], message["content"]
        if role == "user":
            content, offer = offer + content, ""
        elif role == "tool":
            role, content = "user", result_as_text(content)
        if alternate and role == "user" and before.get("role") == "tool":
            content = f"{spelled.pop()['content']}\n{content}"
        spelled.append(message | {"role": role, "content": content})
    return spelled


def with_user_turn(messages: list[Message], content: str) -> list[Message]:
    """Gives a conversation that has no user message one, after its system prompt."""
    if any(message["role"] == "user" for message in messages):
        return messages
    at = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    return [*messages[:at], {"role": "user", "content": content}, *messages[at:]]


def result_as_text(content: str) -> str:
    return f"<tool_response>{content}</tool_response>"


def one_call_per_turn(messages: list[Message]) -> list[Message]:
    """Splits parallel calls into a turn each, followed by its result, which is found by id or else by order."""
    split: list[Message] = []
    waiting: list[Message] = []  # the turns of the calls that have no result yet
    for message in messages:
        if message["role"] != "tool":
            split += waiting
            first, *others = message.get("tool_calls") or [None]
            bare = {"role": "assistant", "content": "", "weight": message.get("weight", 1)}
            waiting = [message | {"tool_calls": [first]} if first else message]
            waiting += [bare | {"tool_calls": [call]} for call in others]
            continue
        ids = [turn.get("tool_calls", [{}])[0].get("id") for turn in waiting]
        at = ids.index(message.get("tool_call_id")) if message.get("tool_call_id") in ids else 0
        if at:  # the words stay in the first turn
            calls = [turn["tool_calls"] for turn in waiting]
            calls.insert(0, calls.pop(at))
            waiting = [turn | {"tool_calls": call} for turn, call in zip(waiting, calls, strict=True)]
        split += [*waiting[:1], message]
        del waiting[:1]
    return split + waiting


def with_calls_as_text(form: CallFormat, message: Message) -> Message:
    spell = as_keywords if form.syntax == "python" else to_json
    calls = [
        (to_json(c["function"]["name"])[1:-1], spell(c["function"]["arguments"])) for c in message.get("tool_calls", [])
    ]
    content = "\n".join(filter(None, [message["content"], form.written(calls) if calls else ""]))
    return without(message, "tool_calls") | {"content": content}


def offered_by_system(messages: list[Message], tools: list[Tool], default: str | None) -> list[Message]:
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": default or "You are a helpful assistant."}, *messages]
    return [messages[0] | {"tools": to_json([tool["function"] for tool in tools])}, *messages[1:]]


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Cuts or pads call ids to `CALL_ID` characters. Calls and results that have no ids are paired by order."""

    def shortened(holder: dict[str, Any], key: str, number: int) -> dict[str, Any]:
        return holder | {key: holder.get(key, str(number))[-CALL_ID:].rjust(CALL_ID, "0")}

    changed, results = [], 0
    for message in messages:
        if "tool_calls" in message:
            calls = [shortened(call, "id", number) for number, call in enumerate(message["tool_calls"])]
            message, results = message | {"tool_calls": calls}, 0
        elif message["role"] == "tool":
            message, results = shortened(message, "tool_call_id", results), results + 1
        changed.append(message)
    return changed
