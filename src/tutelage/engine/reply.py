"""An answer as it is written: the engine's tokens become thought, text and tool calls."""

import threading
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tutelage.engine.engine import Finish, Output, Request
from tutelage.text.calls import CallPart, CallReader
from tutelage.text.stream import StreamDecoder
from tutelage.text.thoughts import with_thought


@dataclass(frozen=True)
class Delta:
    """One token's delta: the reasoning, text and tool-call fragments that it releases. Any may be empty."""

    text: str
    calls: list[CallPart]
    output: Output
    finish: Finish | None
    thought: str = ""
    thinking: bool = False  # whether the token belongs to the thought, or to the markers around it


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str = ""

    def as_json(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class Reply:
    """The engine thread appends to `pieces`, and the reader pops them. The other fields hold the answer so far."""

    def __init__(self, request: Request, decoder: StreamDecoder, reader: CallReader | None = None) -> None:
        self.request, self._decoder, self._reader = request, decoder, reader
        self.pieces: deque[Delta] = deque()
        self.scored: list[Output] = []  # the prompt's tokens, if the request scores them
        self.text = self.thought = ""
        self.tokens = self.thought_tokens = 0
        self.calls: list[ToolCall] = []
        self.ending: Callable[[str], str] | None = None  # what to add to a text that the model has ended itself
        self._finish: Finish | None = None
        self._lock = threading.Lock()

    @property
    def finish(self) -> Finish | None:
        """Why the answer ended. A reader on another thread sees this and the last piece appear together."""
        with self._lock:
            return self._finish

    def take(self, output: Output) -> None:
        request = self.request
        if request.score_from and request.score_from + len(self.scored) < len(request.prompt):
            self.scored.append(output)
            return
        text = "" if output.finish in ("stop", "error") else self._decoder.push(output.token)
        if output.finish:
            text += self._decoder.finish()
        if output.finish == "stop" and self.ending:
            text += self.ending(self.text + text)
        text, parts = self._reader.push(text, final=bool(output.finish)) if self._reader else (text, [])
        for part in parts:
            if part.name:
                self.calls.append(ToolCall(f"call_{uuid.uuid4().hex[-24:]}", part.name))
            self.calls[-1].arguments += part.arguments
        thought, thinking = self._decoder.thought[len(self.thought) :], self._decoder.thinking
        self.thought, self.thought_tokens = self._decoder.thought, self.thought_tokens + thinking
        self.text += text
        self.tokens += 1
        with self._lock:
            self._finish = "stop" if (self._reader or self._decoder).stopped else output.finish
            self.pieces.append(Delta(text, parts, output, self._finish, thought, thinking))

    def message(self) -> dict[str, Any]:
        """The answer as an assistant message in OpenAI's shape."""
        message = with_thought({"role": "assistant", "content": self.text}, self.thought)
        if not self.calls:
            return message
        return message | {"content": self.text or None, "tool_calls": [call.as_json() for call in self.calls]}
