"""Makes a row from a record, once its columns have their meanings."""

import re
import shlex
import statistics
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from tutelage.data import names
from tutelage.data.api_logs import answers_in, is_envelope
from tutelage.data.columns import Layout
from tutelage.data.nested import as_reference, lookup, reference_column
from tutelage.data.preferences import as_ranking, as_thumb
from tutelage.data.records import Record, decoded, from_cell, is_blank, json_as_written
from tutelage.data.rows import Kind, Row, cut_off, thoughts_of
from tutelage.data.stages import TEXTS, columns_option
from tutelage.data.transcripts import read_transcript, shared_ending, special_tokens, unknown_marker, without_end_marker
from tutelage.data.turns import is_message, read_messages, read_tools, roles_inside
from tutelage.errors import UserError
from tutelage.text.messages import Message, Tool, as_text, check_json, kind_of
from tutelage.text.thoughts import answer_of, with_thought

_LISTED_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']""")
_MAX_TAG_LENGTH = 30  # characters


class RowMaker:
    """Makes the rows of the `records` that share a layout. Whatever it trims or converts is counted in `notes`.

    `named` holds the parts of a row that `--columns` names. They are trusted where another would be refused as a guess.
    """

    def __init__(
        self,
        layout: Layout,
        records: list[Record],
        kinds: tuple[Kind, ...],
        named: Collection[str],
        notes: Counter[str],
    ) -> None:
        self.layout, self.named, self.notes = layout, named, notes
        self.for_prompts = "prompt" in kinds  # then a row of any kind gives its prompt
        self.keeps_text = kinds == TEXTS

        def values(columns: tuple[str, ...], kind: type) -> list[Any]:
            return [value for column in columns[-1:] for r in records if isinstance(value := r.get(column), kind)]

        legacy = layout.response == ("completion",)
        self.endings = {
            "user": shared_ending(values(layout.prompt, str), legacy),
            "assistant": shared_ending(values(layout.response or layout.chosen, str), legacy),
        }
        lists = [items for items in values(layout.response, list) if all(isinstance(item, str) for item in items)]
        is_clear = "response" in named or bool(names.matching_columns(layout.response, names.LABEL))
        self.lists_are_answers = _are_answers(lists, "ranking" in kinds, is_clear)

    def __call__(self, place: str, record: Record) -> Row:
        """Raise a `UserError` if the record is unusable."""
        layout = self.layout
        tools: list[Tool] | None = None
        if layout.text:
            text = self._filled(record, layout.text, "text")
            if not (messages := self._rendered(text)):
                text = self._unmarked(text)
                if not self.for_prompts:
                    return Row(place, [], None, text, record)
                messages = [{"role": "user", "content": text}]
        else:
            messages, tools = self._opening(record)
        ranked: tuple[str, ...] = ()
        if candidates := self._candidates(record):
            messages, ranked = as_ranking(messages, candidates)
        elif layout.response and not (self.for_prompts and all(is_blank(record.get(c)) for c in layout.response)):
            messages += self._turns(record, layout.response, "assistant")
        elif layout.record and not (self.for_prompts and all(is_blank(record.get(c)) for c in layout.record)):
            messages.append({"role": "assistant", "content": self._as_json_object(record)})
        thought = self._joined(record, layout.reasoning, "reasoning")
        if thought and messages and messages[-1]["role"] == "assistant":
            messages[-1] = with_thought(messages[-1], thought)
        if system := self._joined(record, layout.system, "system"):
            messages = _with_system(messages, system)
        if ranked and not self.for_prompts:
            last = [turns[-1] for turns in candidates]
            unfinished, thoughts = cut_off(*last), thoughts_of(*last)
            return Row(place, messages, tools, None, record, ranked, unfinished=unfinished, thoughts=thoughts)

        if self.for_prompts or all(message["role"] != "assistant" for message in messages):
            expected = None
            while messages and messages[-1]["role"] == "assistant":
                expected = answer_of(messages.pop()["content"]).strip()
            if not any(message["role"] == "user" and not is_blank(message["content"]) for message in messages):
                raise UserError("no user turn has any text")
            expected = None if layout.label else expected
            if expected is None and (column := reference_column(record)):
                expected = as_reference(lookup(record, column))
                self.notes[f"right answers taken from {column}"] += expected is not None
            return Row(place, messages, tools, None, record, expected=expected)

        _check_trainable(messages)
        if messages[-1]["role"] != "assistant":
            self.notes["conversations cut back to their last assistant turn"] += 1
            while messages[-1]["role"] != "assistant":
                messages.pop()
        label = as_thumb(record, layout.label[0], messages[-1]) if layout.label else None
        return Row(place, messages, tools, None, record, label=label, unfinished=cut_off(messages[-1]))

    def _as_json_object(self, record: Record) -> str:
        """Every row gets every key, in one order. A table's cell stays text, since 02134 or 1E5 may be no number."""
        fields = {column: None if is_blank(value := record.get(column)) else value for column in self.layout.record}
        check_json(fields, " + ".join(fields))
        self.notes["records whose fields are all empty"] += all(value is None for value in fields.values())
        return json_as_written(fields)

    def _rendered(self, text: str) -> list[Message]:
        """The turns of a text column that went through a chat template. Plain text has none."""
        if self.keeps_text:
            return []
        if turns := read_transcript(text, whole=True):
            self.notes["texts in a chat template, read as conversations"] += 1
            return self._messages(turns)
        if "text" not in self.named and (marker := unknown_marker(text)):
            raise UserError(
                f"{marker} suggests a chat template that is not known. Give the turns as messages, "
                f"or train it as plain text with {columns_option(self.layout)}"
            )
        return []

    def _opening(self, record: Record) -> tuple[list[Message], list[Tool] | None]:
        """The turns before the response column's, and the tools."""
        layout, messages = self.layout, []
        for column in layout.history:
            if history := from_cell(record.get(column), column):
                if not isinstance(history, list) or not all(_is_exchange(item) for item in history):
                    raise UserError(f"{column} must be a list of [prompt, response] pairs")
                messages += self._messages(history)
        tools = [tool for column in layout.tools for tool in read_tools(from_cell(record.get(column), column))]
        for column in layout.messages:
            given = from_cell(record.get(column), column)
            messages += [] if given == [] and (layout.chosen or layout.ranked) else self._messages(given)
        if layout.prompt:
            request = record.get(layout.prompt[0])
            if isinstance(request, dict) and "messages" in request:  # OpenAI's preference format
                return messages + self._messages(request["messages"]), read_tools(request.get("tools")) or None
            messages += self._turns(record, layout.prompt, "user")
        return messages, tools or None

    def _candidates(self, record: Record) -> list[list[Message]]:
        """The turns of each answer that a row compares, best first."""
        layout = self.layout
        if layout.chosen:
            return [self._turns(record, side, "assistant", compared=True) for side in (layout.chosen, layout.rejected)]
        if len(layout.ranked) > 1:
            return [self._turns(record, (c,), "assistant") for c in layout.ranked if not is_blank(record.get(c))]
        for column in layout.ranked or (() if self.lists_are_answers else layout.response[:1]):
            items = from_cell(record.get(column), column) if layout.ranked else record.get(column)
            kinds = str | list if layout.ranked else str  # a ranked answer may be a list of its turns
            if isinstance(items, list) and len(items) > 1 and all(isinstance(item, kinds) for item in items):
                return [self._turns({column: item}, (column,), "assistant") for item in items]
            if layout.ranked:
                raise UserError(f"{column} must be a list of two or more answers, best first")
        return []

    def _turns(self, record: Record, columns: tuple[str, ...], role: str, compared: bool = False) -> list[Message]:
        """The columns' messages, or their text as one turn. A prompt or a compared answer may be a transcript."""
        value = record.get(columns[0]) if len(columns) == 1 else None
        if role == "assistant" and (answers := answers_in(value)):
            self.notes["answers taken out of an API's response"] += 1
            return self._messages(answers[0])
        if isinstance(value, str) and _LISTED_MESSAGES.match(value):
            with suppress(UserError):  # an answer that only writes a conversation out stays text
                turns = self._messages(from_cell(value, columns[0]))
                if turns[-1]["role"] == role and (role == "user" or compared or turns[0]["role"] == role):
                    return turns
        if isinstance(value, list | dict) and value:
            items = value if isinstance(value, list) else [value]
            if is_message(items[0]):
                return self._messages(items)
            if role == "assistant" and len(items) == 1 and isinstance(items[0], str) and not self.lists_are_answers:
                return self._messages([{"role": role, "content": items[0]}])
        text = self._filled(record, columns, "prompt" if role == "user" else "response")
        whole = self.for_prompts and not self.layout.response and bool(names.matching_columns(columns, names.TEXT))
        turns = read_transcript(text, whole) if role == "user" or compared else []
        if turns and (whole or turns[-1]["role"] == role):
            self.notes["texts in a chat template, read as conversations"] += 1
            return self._messages(turns)
        if role == "assistant" or self.endings[role]:
            text = self._unmarked(text, self.endings[role])
        elif tokens := special_tokens(text):
            self.notes[f"special tokens kept as text, {tokens[0]!r}"] += 1
        return [{"role": role, "content": text}]

    def _messages(self, raw: object) -> list[Message]:
        return [
            turn | {"content": self._unmarked(turn["content"])} if turn["role"] == "assistant" else turn
            for turn in read_messages(raw, self.notes)
        ]

    def _unmarked(self, text: str, ending: re.Pattern[str] | None = None) -> str:
        if (kept := without_end_marker(text, ending)) != text:
            self.notes[f"end markers removed, {text[text.find(kept) + len(kept) :].strip()[:30]!r}"] += 1
        if tokens := special_tokens(kept):
            self.notes[f"special tokens kept as text, {tokens[0]!r}"] += 1
        return kept

    def _filled(self, record: Record, columns: tuple[str, ...], part: str) -> str:
        if text := self._joined(record, columns, part):
            return text
        raise UserError(f"{' + '.join(columns)} is empty")

    def _joined(self, record: Record, columns: tuple[str, ...], part: str) -> str:
        if not columns:
            return ""
        return "\n\n".join([self._text(record[c], c, part) for c in columns if not is_blank(record.get(c))])

    def _text(self, value: object, column: str, part: str) -> str:
        """A structured prompt or response becomes its JSON, which is what someone who extracts fields wants."""
        if part != "prompt" and part not in self.named and (inner := decoded(value)) is not value:
            match part, inner:
                case "system", [{"text": _}, *_]:
                    value = inner
                case "response", _ if is_envelope(inner):
                    value = inner
        if not isinstance(value, dict | list | bool):
            return as_text(value, column)
        check_json(value, column)
        match part, value:
            case (_, {"parts": [{"text": _}, *_] as parts} | ([{"type": "text", "text": _}, *_] as parts)) | (
                "system",
                list(parts) | {"content": parts} | {"text": parts} | {"parts": parts},
            ):
                return str(read_messages([{"role": "system", "content": parts}], self.notes)[0]["content"])
        if part not in self.named and not isinstance(value, bool):
            roles = roles_inside(value)
            if part == "response" and is_envelope(value):
                raise UserError(
                    f"{column} holds an API's response with no answer. The call may have failed. "
                    f"To train on its JSON, pass {columns_option(self.layout)}"
                )
            wraps = roles == {"assistant"} if part == "response" else roles and column not in self.layout.prompt[1:]
            if wraps or part not in ("prompt", "response"):
                what = "messages in a format that is not known" if roles else f"{kind_of(value)}, not text"
                raise UserError(
                    f"{column} holds {what}. Name the value inside it, as in --columns "
                    f"{shlex.quote(f'{part}={column}.KEY')}, or train on its JSON with {columns_option(self.layout)}"
                )
        self.notes[f"values of {names.format_names([column])} used as JSON text"] += 1
        return json_as_written(value)


def _are_answers(lists: list[list[str]], ranking_stage: bool, is_clear: bool) -> bool:
    """Whether each of a response column's lists is one answer, such as a row's tags, and not a ranking of answers."""
    if all(len(items) == 1 for items in lists):  # a text that is only wrapped in a list
        return False
    if 20 * sum(len(items) < 2 for items in lists) >= len(lists):  # too many have nothing to rank
        return True
    if ranking_stage or is_clear:
        return not ranking_stage
    items = [item for each in lists for item in set(each)]
    is_short = statistics.median(map(len, items)) <= _MAX_TAG_LENGTH
    return is_short and (len(set(map(len, lists))) > 1 or len(set(items)) < len(items))


def _is_exchange(item: object) -> bool:
    return isinstance(item, dict) or (isinstance(item, list) and len(item) == 2)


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


def _with_system(messages: list[Message], system: str) -> list[Message]:
    """Many templates take only one system turn, so a second one is joined to the first."""
    if messages and messages[0]["role"] == "system":
        first, *messages = messages
        if first["content"] != system:
            system = f"{system}\n\n{first['content']}"
    return [{"role": "system", "content": system}, *messages]
