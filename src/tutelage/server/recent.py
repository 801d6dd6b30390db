"""Finished conversations, kept in bounded memory, and never on disk, until someone rates or continues them."""

import json
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from tutelage.engine.reply import Reply
from tutelage.server.errors import ApiError
from tutelage.text.messages import Message, Tool, parse_messages

_OVERHEAD = 256  # bytes that Python spends on an entry


@dataclass(frozen=True)
class Conversation:
    model: str
    messages: list[Message]
    tools: list[Tool] | None
    answers: list[Message]  # one for each choice
    response: dict[str, Any] | None = None  # as the Responses API gave it

    @classmethod
    def of(cls, model: str, messages: list[Message], tools: list[Tool] | None, replies: list[Reply]) -> "Conversation":
        answers = []
        for reply in replies:
            cut = bool(reply.calls) and reply.finish == "length"  # its last call is dropped, and it is never trained on
            calls = [call.as_json() for call in (reply.calls[:-1] if cut else reply.calls)]
            answer = reply.message() | {"content": reply.text, "tool_calls": calls, "finish_reason": reply.finish}
            answers.append(answer | {"weight": 0} if cut else answer)
        return cls(model, messages, tools, parse_messages(answers))


class ConversationCache:
    """An LRU cache. Conversations are held as JSON, so that their size is known."""

    def __init__(self, limit: int) -> None:
        self._entries: OrderedDict[str, str] = OrderedDict()
        self._limit, self._size, self._lock = limit, 0, threading.Lock()

    def add(self, key: str, conversation: Conversation) -> None:
        text = json.dumps(vars(conversation))
        with self._lock:
            self._entries[key] = text
            self._size += len(text) + _OVERHEAD
            while self._size > self._limit:
                self._size -= len(self._entries.popitem(last=False)[1]) + _OVERHEAD

    def get(self, key: str) -> Conversation | None:
        with self._lock:
            if text := self._entries.get(key):
                self._entries.move_to_end(key)
        return Conversation(**json.loads(text)) if text else None

    def response(self, key: str, param: str | None = None) -> Conversation:
        if (found := self.get(key)) and found.response:
            return found
        message = f"There is no response {key!r}: responses are kept in memory only. Send the conversation as input."
        raise ApiError(404, message, param, "previous_response_not_found" if param else None)

    def remove(self, key: str) -> None:
        with self._lock:
            if text := self._entries.pop(key, None):
                self._size -= len(text) + _OVERHEAD

    def remove_answer(self, messages: list[Message], answer: Message) -> None:
        """Remove the conversations in which these messages got this answer."""
        with self._lock:
            kept = list(self._entries.items())
        quoted = json.dumps(answer["content"])
        for key, text in kept:
            found = quoted in text and Conversation(**json.loads(text))
            if found and found.messages == messages and answer["content"] in (a["content"] for a in found.answers):
                self.remove(key)
