"""Tool calls in a model's text: the form that a template gives them, and a reader that takes them out of a stream."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from tutelage.text.arguments import ArgumentReader, Syntax, reader_for
from tutelage.text.holdback import Holdback
from tutelage.text.schemas import Schema

MARKER = r"<[^<>\s]+>|\[[^\[\]\s{]+\]"  # as templates spell them, whether or not they are tokens


@dataclass(frozen=True)
class CallFormat:
    """Two calls are written as: opening, name, middle, arguments, separator, name, middle, arguments, closing.

    `separator` is None for a template that takes one call in a turn.
    """

    opening: str
    middle: str
    separator: str | None
    closing: str
    syntax: Syntax = "json"  # of the arguments

    @classmethod
    def seen_in(cls, text: str, name: str, arguments: str, syntax: Syntax) -> "CallFormat | None":
        """Infers the format from a rendered turn of one call or two, each with this name and these arguments."""
        around = re.split(f"{re.escape(name)}|{re.escape(arguments)}", text)
        if len(around) not in (3, 5) or not around[0] or not text.startswith(around[0] + name + around[1] + arguments):
            return None
        return cls(around[0], around[1], around[2] if len(around) == 5 else None, around[-1], syntax)

    def start(self, name: str) -> str:
        """All that comes before a first call's arguments."""
        return self.opening + name + self.middle

    def trigger(self, name: str) -> str:
        """The text that commits a model to a call: a marker such as <tool_call> or, with none, the whole start."""
        words = re.split(r"\[?\{", self.opening)[0].strip()
        return marker[0] if (marker := re.match(MARKER, words)) else words or self.start(name)

    def written(self, calls: Sequence[tuple[str, str]]) -> str:
        """Calls, each a name and its arguments."""
        return self.opening + (self.separator or "").join(self.middle.join(call) for call in calls) + self.closing


class CallPart(NamedTuple):
    """A streamed piece of a call's JSON arguments. Only a call's first piece has its name."""

    number: int
    name: str | None
    arguments: str


def whole_calls(parts: Sequence[CallPart]) -> list[dict[str, Any]]:
    """Each call's name and the text of its arguments, which is empty if it was cut off after its name."""
    by_call = (list(group) for _, group in groupby(parts, lambda part: part.number))
    return [{"name": own[0].name, "arguments": "".join(part.arguments for part in own)} for own in by_call]


class CallReader:
    """Divides text that follows the grammar of `engine.grammar` into words and calls. Stop strings end only words."""

    def __init__(self, form: CallFormat, tools: Mapping[str, Schema], stops: Sequence[str]) -> None:
        self._syntax, self._tools = form.syntax, tools
        self._first = {gap + form.start(name): name for name in tools for gap in ("", "\n", "\n\n")}
        self._later = {(form.separator or "") + name + form.middle: name for name in tools}
        self._outside = Holdback([*stops, *self._first])
        self._inside: ArgumentReader | None = None
        self._calls, self.stopped = 0, False

    def push(self, text: str, *, final: bool = False) -> tuple[str, list[CallPart]]:
        words, parts = "", []
        while not self.stopped:
            if not self._inside:
                settled = self._outside.push(text, final=final)
                words += "" if self._calls else settled
                if self._outside.found is None:
                    self.stopped = bool(self._calls and settled and not final)  # no further call follows
                    break
                if name := (self._later if self._calls else self._first).get(self._outside.found):
                    parts.append(CallPart(self._calls, name, ""))
                    text, self._calls = self._outside.held, self._calls + 1
                    self._inside = reader_for(self._syntax, self._tools[name])
                else:
                    self.stopped = True
            else:
                arguments, rest = self._inside.push(text)
                if arguments:
                    parts.append(CallPart(self._calls - 1, None, arguments))
                if rest is None:
                    break
                text, self._inside, self._outside = rest, None, Holdback(self._later)
        return words, parts
