"""The base class that formats one request's replies for its API, as one JSON body or as server-sent events."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from tutelage.engine.engine import Output
from tutelage.engine.llm import LLM
from tutelage.engine.reply import Delta, Reply
from tutelage.server.body import GenerationRequest
from tutelage.server.errors import ApiError
from tutelage.server.recent import Conversation

Json = dict[str, Any]

MIN_LOGPROB = -9999.0  # OpenAI's log-probability for a token that is all but impossible


def event(value: Json, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(value, separators=(',', ':'))}\n\n"


class Exchange(ABC):
    """A stream is `opening`, a `chunk` for each delta, and `closing`. Without streaming, `whole` is called."""

    chunk_kind = ""  # the `object` of each streamed event
    stored_request: Json | None = None  # the request, if it and its answer are to be kept on the disk

    def __init__(self, prefix: str, llm: LLM, request: GenerationRequest | None, replies: list[Reply]) -> None:
        """`request` is None for a route that never streams."""
        self.id, self.created = prefix + uuid.uuid4().hex, int(time.time())
        self.llm, self.replies, self.stream = llm, replies, bool(request and request.stream)
        self._with_usage = request and request.stream_options.get("include_usage")

    @abstractmethod
    def whole(self) -> Json: ...

    def next_round(self) -> bool:
        """Replace the finished `replies` with further ones, if `whole` needs any."""
        return False

    def chunk(self, index: int, delta: Delta) -> str:
        raise NotImplementedError

    def opening(self) -> str:
        return ""

    def closing(self) -> str:
        last = event(self.chunk_head | {"choices": [], "usage": self.usage()}) if self._with_usage else ""
        return last + "data: [DONE]\n\n"

    def failure(self, error: ApiError) -> str:
        return event(error.body)

    def conversation(self) -> Conversation | None:
        """The finished conversation, if it is to be kept in memory for a rating or a later turn."""
        return None

    def head(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.llm.name}

    @property
    def chunk_head(self) -> Json:
        return self.head(self.chunk_kind) | ({"usage": None} if self._with_usage else {})

    def usage(self) -> Json:
        """A prompt's tokens count once, however many choices share it."""
        firsts = {id(reply.request.prompt): reply.request for reply in reversed(self.replies)}.values()
        prompt_tokens, completion_tokens = sum(len(request.prompt) for request in firsts), self.completion_tokens()
        thought = {"reasoning_tokens": sum(reply.thought_tokens for reply in self.replies)}
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens for request in firsts)},
        } | ({"completion_tokens_details": thought} if self.llm.encoder.thought_format else {})

    def completion_tokens(self) -> int:
        return sum(reply.tokens for reply in self.replies)

    def logprobs(self, outputs: Iterable[Output]) -> list[Json]:
        """OpenAI's logprobs entry for each token except the end token."""
        return [
            self.token(output.token, output.logprob) | {"top_logprobs": [self.token(*p) for p in output.alternatives]}
            for output in outputs
            if output.finish != "stop"
        ]

    def token(self, token: int, logprob: float) -> Json:
        raw = self.llm.encoder.tokenizer.bytes_of(token)
        return {
            "token": raw.decode(errors="backslashreplace"),
            "logprob": max(MIN_LOGPROB, logprob),
            "bytes": list(raw),
        }
