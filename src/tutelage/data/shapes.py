"""One record, whose columns have their meanings, made into a row."""

import ast
import json
import re
from collections import Counter
from contextlib import suppress
from functools import partial

from tutelage.data.columns import Layout
from tutelage.data.feedback import as_ranking, as_thumb, read_transcript
from tutelage.data.records import Record, is_blank
from tutelage.data.rows import Row, cut_off, thoughts_of
from tutelage.errors import UserError
from tutelage.text.messages import Message, Tool, as_text, check_json, from_json, parse_messages, parse_tools, to_json
from tutelage.text.thoughts import answer_of, with_thought

_messages = partial(parse_messages, strict=True)
_LISTED_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']""")


def make_row(place: str, record: Record, layout: Layout, notes: Counter[str], for_prompts: bool) -> Row:
    """Raise a `UserError` if the record is unusable. Whatever is trimmed from a usable one is counted in `notes`.

    With `for_prompts`, a row of any kind gives its prompt.
    """
    if layout.text:
        text = _filled(record, layout.text)
        return (
            Row(place, [{"role": "user", "content": text}], None, None, record)
            if for_prompts
            else Row(place, [], None, text, record)
        )
    messages, tools = _opening(record, layout)
    ranked: tuple[str, ...] = ()
    if candidates := _candidates(record, layout):
        messages, ranked = as_ranking(messages, candidates)
    elif layout.response and (_joined(record, layout.response) or not for_prompts):
        messages += _turns(record, layout.response, "assistant")
    if (thought := _joined(record, layout.reasoning)) and messages and messages[-1]["role"] == "assistant":
        messages[-1] = with_thought(messages[-1], thought)
    if system := _joined(record, layout.system):
        messages = _with_system(messages, system)
    if ranked and not for_prompts:
        last = [turns[-1] for turns in candidates]
        return Row(place, messages, tools, None, record, ranked, unfinished=cut_off(*last), thoughts=thoughts_of(*last))

    if for_prompts or all(message["role"] != "assistant" for message in messages):
        expected = None
        while messages and messages[-1]["role"] == "assistant":
            expected = answer_of(messages.pop()["content"]).strip()
        if not any(message["role"] == "user" and not is_blank(message["content"]) for message in messages):
            raise UserError("no user turn has any text")
        return Row(place, messages, tools, None, record, expected=None if layout.label else expected)

    _check_trainable(messages)
    if messages[-1]["role"] != "assistant":
        notes["conversations cut back to their last assistant turn"] += 1
        while messages[-1]["role"] != "assistant":
            messages.pop()
    return Row(
        place,
        messages,
        tools,
        None,
        record,
        label=as_thumb(record, layout.label[0], messages[-1]) if layout.label else None,
        unfinished=cut_off(messages[-1]),
    )


def _opening(record: Record, layout: Layout) -> tuple[list[Message], list[Tool] | None]:
    """The turns before the response column's, and the tools."""
    messages = [turn for column in layout.history for turn in _history(record.get(column), column)]
    tools = [tool for column in layout.tools for tool in parse_tools(_from_cell(record.get(column), column)) or []]
    for column in layout.messages:
        given = _from_cell(record.get(column), column)
        messages += [] if given == [] and (layout.chosen or layout.ranked) else _messages(given)
    if layout.prompt:
        request = record.get(layout.prompt[0])
        if isinstance(request, dict) and "messages" in request:  # OpenAI's preference format
            return messages + _messages(request["messages"]), parse_tools(request.get("tools"))
        messages += _turns(record, layout.prompt, "user")
    return messages, tools or None


def _candidates(record: Record, layout: Layout) -> list[list[Message]]:
    """The turns of each answer that a row compares, best first."""
    if layout.chosen:
        return [_turns(record, columns, "assistant", compared=True) for columns in (layout.chosen, layout.rejected)]
    if len(layout.ranked) > 1:
        return [_turns(record, (column,), "assistant") for column in layout.ranked if not is_blank(record.get(column))]
    for column in layout.ranked or layout.response[:1]:
        items = _from_cell(record.get(column), column) if layout.ranked else record.get(column)
        kinds = str | list if layout.ranked else str  # a ranked answer may be a list of its turns
        if isinstance(items, list) and len(items) > 1 and all(isinstance(item, kinds) for item in items):
            return [_turns({column: item}, (column,), "assistant") for item in items]
        if layout.ranked:
            raise UserError(f"{column} must be a list of two or more answers, best first")
    return []


def _check_trainable(messages: list[Message]) -> None:
    asked = answered = trained = False
    for number, message in enumerate(messages, 1):
        filled = "tool_calls" in message or not is_blank(message["content"])
        if message["role"] == "user":
            asked = asked or filled
        elif message["role"] == "assistant" and asked:
            answered = True
            if message.get("weight", 1):
                trained = True
                if not filled:
                    raise UserError(f"message {number}: the assistant's turn is empty")
    if not asked:
        raise UserError("no user turn has any text")
    if not trained:
        raise UserError("every answer has weight 0" if answered else "no assistant turn answers the user")


def _turns(record: Record, columns: tuple[str, ...], role: str, compared: bool = False) -> list[Message]:
    """Messages already, or the text of one turn. A prompt, or an answer that is compared, may be a transcript."""
    value = record.get(columns[0])
    if len(columns) == 1 and isinstance(value, str) and _LISTED_MESSAGES.match(value):
        with suppress(UserError):  # an answer that only writes a conversation out stays text
            turns = _messages(_from_cell(value, columns[0]))
            if turns[-1]["role"] == role and (role == "user" or compared or turns[0]["role"] == role):
                return turns
    if len(columns) == 1 and isinstance(value, list | dict) and value:
        items = value if isinstance(value, list) else [value]
        if _is_message(items[0]):
            return _messages(items)
        if role == "assistant" and len(items) == 1 and isinstance(items[0], str):
            return _messages([{"role": role, "content": items[0]}])
    text = _filled(record, columns)
    turns = read_transcript(text) if role == "user" or compared else []
    return turns if turns and turns[-1]["role"] == role else [{"role": role, "content": text}]


def _history(value: object, column: str) -> list[Message]:
    """Alpaca's earlier turns: [prompt, response] pairs, or messages."""
    history = _from_cell(value, column)
    if not history:
        return []
    if isinstance(history, list) and _is_message(history[0]):
        return _messages(history)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError(f"{column} must be a list of [prompt, response] pairs")
    return [
        {"role": role, "content": as_text(content, f"a turn in {column}")}
        for pair in history
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _with_system(messages: list[Message], system: str) -> list[Message]:
    """Many templates take only one system turn, so a second one is joined to the first."""
    if messages and messages[0]["role"] == "system":
        first, *messages = messages
        if first["content"] != system:
            system = f"{system}\n\n{first['content']}"
    return [{"role": "system", "content": system}, *messages]


def _from_cell(value: object, column: str) -> object:
    """A list that a table holds as text: JSON, or Python's spelling, which is how dataframes save it."""
    try:
        return from_json(value, column)
    except UserError as error:
        try:
            return json.loads(json.dumps(ast.literal_eval(str(value))))
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise error from None


def _is_message(value: object) -> bool:
    keys = {name.strip().lower() for name in value} if isinstance(value, dict) else set()
    return keys >= {"from", "value"} or ("role" in keys and not keys.isdisjoint(("content", "tool_calls")))


def _filled(record: Record, columns: tuple[str, ...]) -> str:
    if text := _joined(record, columns):
        return text
    raise UserError(f"{' + '.join(columns)} is empty")


def _joined(record: Record, columns: tuple[str, ...]) -> str:
    if not columns:  # as most parts of most layouts have
        return ""
    return "\n\n".join([_text(record[column], column) for column in columns if not is_blank(record.get(column))])


def _text(value: object, column: str) -> str:
    """A structured value is trained as its JSON, which is what someone who extracts fields wants back."""
    if isinstance(value, dict | list | bool):
        check_json(value, column)
        return to_json(value)
    return as_text(value, column)
