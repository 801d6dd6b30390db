"""What a model writes before its answer: the form of its thoughts, and a reader that takes them out of a stream."""

import re
from dataclasses import dataclass
from typing import Literal

from tutelage.text.holdback import Holdback
from tutelage.text.messages import Message, without

THOUGHT_TOKENS = 2048  # added to a default token limit when the model thinks

Thought = Literal["opened", "optional"]  # whether the prompt has begun the thought, or the model may


@dataclass(frozen=True)
class ThoughtFormat:
    """A turn is written as: start, lead, the thought, tail, end, gap, the answer. Its markers are start and end."""

    start: str
    lead: str
    tail: str
    end: str
    gap: str
    in_parts: bool = False  # the template takes a thought as a part of the content
    switch: str = ""  # appended to a prompt to prevent a thought, if the template ignores `enable_thinking`
    prefills: bool = False  # `enable_thinking=False` works by writing an empty thought

    @property
    def opening(self) -> str:
        return self.start + self.lead

    @property
    def closing(self) -> str:
        return self.tail + self.end + self.gap

    def is_opened(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening.rstrip())

    def is_closed(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.end)


THINK_TAGS = ThoughtFormat("<think>", "\n", "\n", "</think>", "\n\n")  # also how data sets write a thought in a text


def separated(message: Message, form: ThoughtFormat = THINK_TAGS) -> Message:
    """An assistant's message, with a thought that opens its text moved to `reasoning_content`."""
    for each in (form, THINK_TAGS) if message["role"] == "assistant" else ():
        pattern = rf"\s*{re.escape(each.opening.rstrip())}(.*?){re.escape(each.end)}\s*"
        if found := re.match(pattern, message["content"], re.DOTALL):
            thought = message.get("reasoning_content") or found[1].strip()
            return with_thought(message | {"content": message["content"][found.end() :]}, thought)
    return message


def with_thought(message: Message, thought: str | None) -> Message:
    """The message with this thought, or with none."""
    return without(message, "reasoning_content") | ({"reasoning_content": thought} if thought else {})


def answer_of(text: str) -> str:
    return separated({"role": "assistant", "content": text})["content"]


class ThoughtReader:
    """Splits a streamed reply: the opening thought collects, stripped, in `text`, and `push` returns the answer.

    Markers that are tokens are passed to `mark`, so a thought that only spells one out as text does not end there.
    """

    def __init__(self, form: ThoughtFormat, *, opened: bool, by_token: bool) -> None:
        self._form, self._spelled = form, None if by_token else Holdback([form.end])
        self._state = "inside" if opened else "before"
        self._label = "" if opened else form.lead.strip()  # such as the name of a channel
        self.text = self._held = ""

    @property
    def thinking(self) -> bool:
        """Whether a thought has begun, and the answer has not."""
        return self._state in ("inside", "after")

    def awaits(self, spelling: str) -> bool:
        return not self._spelled and self._state != "answer" and spelling in (self._form.start, self._form.end)

    def mark(self, spelling: str) -> None:
        if spelling == self._form.end and self._state != "answer":
            self._keep("", last=True)
            self._state = "after"
        elif self._state == "before":
            self._state, self._held = "inside", ""

    def push(self, new: str, *, final: bool = False) -> str:
        """The part of this text that belongs to the answer."""
        if self._state == "before":
            new, self._held = self._held + new, ""
            begun, start = new.lstrip(), self._form.start if self._spelled else ""
            if start and begun.startswith(start):
                self._state, new = "inside", begun.removeprefix(start)
            elif start.startswith(begun) and not final:
                new, self._held = "", new
            else:
                self._state = "answer"
        if self._state == "inside":
            self._keep(self._spelled.push(new, final=final) if self._spelled else new, last=final)
            if not (self._spelled and self._spelled.found):
                return ""
            self.mark(self._form.end)
            new = self._spelled.held
        if self._state == "after" and (new := new.lstrip("\n")):
            self._state = "answer"
        return new

    def _keep(self, new: str, *, last: bool) -> None:
        text = self._held + new
        if self._label.startswith(text) and text != self._label and not last:
            self._held = text
            return
        text, self._label = text.removeprefix(self._label), ""
        text = text if self.text else text.lstrip()
        settled = text.rstrip()
        self.text, self._held = self.text + settled, text[len(settled) :]
