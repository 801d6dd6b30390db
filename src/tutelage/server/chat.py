"""POST /v1/chat/completions."""

from collections.abc import Iterable
from typing import Any

from pydantic import Field

from tutelage.documents.index import Index
from tutelage.engine.llm import LLM
from tutelage.engine.reply import Delta, Reply
from tutelage.server.body import BOOKKEEPING, OTHER_SAMPLERS, TokenLimit
from tutelage.server.errors import ApiError, as_bad_request
from tutelage.server.exchange import Exchange, Json, event
from tutelage.server.recent import Conversation
from tutelage.server.sources import Sources
from tutelage.server.turns import TurnRequest
from tutelage.text.calls import CallPart
from tutelage.text.messages import parse_messages


class ChatRequest(TurnRequest):
    ignored = BOOKKEEPING - {"store", "metadata"} | {"prediction", "verbosity"}
    unsupported = OTHER_SAMPLERS | {
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "audio": [],
        "web_search_options": [],
        "moderation": [],
    }
    aliases = TurnRequest.aliases | {"n_predict": "max_tokens", "num_predict": "max_tokens"}

    messages: Any
    n: int = Field(1, ge=1, le=128)
    max_completion_tokens: TokenLimit = None
    max_tokens: TokenLimit = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    response_format: Any = None
    reasoning_effort: str | None = None
    store: bool = False
    metadata: dict[str, Any] = {}

    @property
    def effort(self) -> str | None:
        return self.reasoning_effort


class Chat(Exchange):
    chunk_kind = "chat.completion.chunk"

    def __init__(self, llm: LLM, request: ChatRequest, documents: Index | None = None) -> None:
        if request.top_logprobs and not request.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        self._request, self._tools = request, request.offered()
        with as_bad_request("messages"):
            self._sources = Sources(documents, llm, parse_messages(request.messages))
        self._messages = self._sources.messages
        limit = request.max_completion_tokens or request.max_tokens
        self._top = request.top_logprobs if request.logprobs else None
        params = "messages", "response_format"
        replies = request.replies(llm, self._messages, params, request.response_format, limit, self._top, request.n)
        self._sources.add_quotes(replies)
        super().__init__("chatcmpl-", llm, request, replies)
        if request.store:
            self.stored_request = request.model_dump(mode="json", exclude_unset=True)

    def whole(self) -> Json:
        choices = [
            {
                "index": index,
                "message": reply.message() | {"refusal": None} | self._sources.of(reply),
                "logprobs": self._logprobs(reply.pieces),
                "finish_reason": _finish_reason(reply),
            }
            for index, reply in enumerate(self.replies)
        ]
        return self.head("chat.completion") | {"choices": choices, "usage": self.usage()}

    def opening(self) -> str:
        """With tools, content starts as null, so that the deltas of a calls-only answer add up to its message."""
        fields = {"role": "assistant", "content": None if self._tools else ""}
        return "".join(self._event(index, fields) for index in range(len(self.replies)))

    def chunk(self, index: int, delta: Delta) -> str:
        reply, logprobs = self.replies[index], self._logprobs([delta])
        fields: Json = {"content": delta.text} if delta.text else {}
        if delta.finish and self._tools and not (reply.text or reply.calls):
            fields = {"content": ""}
        text = self._event(index, {"reasoning_content": delta.thought}) if delta.thought else ""
        text += self._event(index, fields, logprobs) if fields or (logprobs and logprobs["content"]) else ""
        for part in delta.calls:
            text += self._event(index, {"tool_calls": [_call_delta(reply, part)]})
        if delta.finish:
            text += self._event(index, self._sources.of(reply), finish=_finish_reason(reply))
        return text

    def conversation(self) -> Conversation:
        return self._request.conversation(self.llm.name, self._messages, self.replies)

    def _event(self, index: int, delta: Json, logprobs: Json | None = None, finish: str | None = None) -> str:
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}
        return event(self.chunk_head | {"choices": [choice]})

    def _logprobs(self, deltas: Iterable[Delta]) -> Json | None:
        if self._top is None:
            return None
        return {"content": self.logprobs(delta.output for delta in deltas if not delta.thinking), "refusal": None}


def _finish_reason(reply: Reply) -> str | None:
    return "tool_calls" if reply.calls and reply.finish == "stop" else reply.finish


def _call_delta(reply: Reply, part: CallPart) -> Json:
    """A call's id and name are sent once, because clients concatenate repeated strings."""
    if part.name is None:
        return {"index": part.number, "function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"index": part.number, "id": reply.calls[part.number].id, "type": "function", "function": function}
