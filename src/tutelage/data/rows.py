"""What the reader makes of a user's files."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tutelage.errors import UserError
from tutelage.text.messages import Message, Tool, to_json
from tutelage.text.thoughts import with_thought

Kind = Literal["text", "answer", "ranking", "thumb", "prompt"]


@dataclass(frozen=True)
class Row:
    """One of five kinds.

    - text: `text`, and no messages.
    - answer: a conversation that ends on the assistant, and trains at least one of its turns.
    - thumb: the same, with a `label` on its last answer.
    - ranking: answers to the messages, in `ranked`. With no messages, they are plain texts.
    - prompt: messages that wait for an answer. `expected` is the right one, if the file gives it.
    """

    place: str  # such as "train.csv:12", the line where the row starts
    messages: list[Message]
    tools: list[Tool] | None
    text: str | None
    record: dict[str, Any]  # the user's own fields, for reward functions and for writing answers beside them
    ranked: tuple[str, ...] = ()  # best first
    label: bool | None = None
    expected: str | None = None
    unfinished: frozenset[str] = frozenset()  # final answers that a token limit cut off: they get no end token
    # The reasoning behind each answer in `ranked`. Stored runs of `improve` hash the repr, so it stays out of that.
    thoughts: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def kind(self) -> Kind:
        if self.text is not None:
            return "text"
        if self.ranked:
            return "ranking"
        if self.label is not None:
            return "thumb"
        return "answer" if self.messages[-1]["role"] == "assistant" else "prompt"

    @property
    def prompt(self) -> list[Message]:
        """The messages before the last answer."""
        return self.messages[:-1] if self.kind in ("answer", "thumb") else self.messages

    @property
    def answers(self) -> tuple[str, ...]:
        """The answers that people judged."""
        return self.ranked or (self.messages[-1]["content"],)

    def thought(self, answer: str) -> str | None:
        """What the model thought before one of `answers`."""
        return self.thoughts.get(answer) if self.ranked else self.messages[-1].get("reasoning_content")

    def turn(self, answer: str) -> Message:
        """One of `answers`, as a message."""
        return with_thought({"role": "assistant", "content": answer}, self.thought(answer))

    def answered(self) -> "Row":
        """A prompt that has an expected answer, as an example."""
        if self.kind != "prompt":
            return self
        if not self.expected:
            raise UserError(f"{self.place} has no answer, so it cannot be an example. Name a file with --shots-from.")
        return replace(self, messages=[*self.messages, {"role": "assistant", "content": self.expected}])

    def as_json(self) -> dict[str, Any]:
        """The row as a line of JSONL in OpenAI's shape, which reads back as the same row."""
        if self.text is not None:
            return {"text": self.text}
        fields: dict[str, Any] = {"messages": list(map(_with_encoded_arguments, self.messages))}
        if self.tools:
            fields["tools"] = self.tools
        if ranked := [[self.turn(answer)] if self.thoughts else answer for answer in self.ranked]:
            fields |= {"chosen": ranked[0], "rejected": ranked[-1]}
        if len(ranked) > 2:
            fields["ranked"] = ranked
        return fields if self.label is None else fields | {"label": self.label}


def cut_off(*answers: Message) -> frozenset[str]:
    return frozenset(answer["content"] for answer in answers if "finish_reason" in answer)


def thoughts_of(*answers: Message) -> dict[str, str]:
    return {answer["content"]: answer["reasoning_content"] for answer in answers[::-1] if "reasoning_content" in answer}


@dataclass(frozen=True)
class Unusable:
    """A row that was left out, and why."""

    place: str
    reason: str
    record: dict[str, Any] | None = field(default=None, compare=False)  # if it could be read at all


@dataclass(frozen=True)
class Dataset:
    """Every row of some files, each either in `rows` or in `unusable`."""

    rows: list[Row]
    unusable: list[Unusable]
    understood: list[str]  # for the user: how each file was read, and counts of what was trimmed or skipped
    hashes: dict[str, str]  # absolute path -> SHA-256


def _with_encoded_arguments(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = to_json(call["function"]["arguments"])
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls}
