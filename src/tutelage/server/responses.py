"""POST /v1/responses. The output is an optional reasoning item, an optional message, then the function calls."""

import itertools
from dataclasses import replace
from typing import Any

from tutelage.documents.index import Index
from tutelage.engine.llm import LLM
from tutelage.engine.reply import Delta
from tutelage.errors import UserError
from tutelage.server.errors import ApiError, as_bad_request
from tutelage.server.exchange import Exchange, Json, event
from tutelage.server.recent import Conversation, ConversationCache
from tutelage.server.response_request import ResponseRequest, items_as_messages
from tutelage.server.sources import Sources


class Response(Exchange):
    def __init__(
        self, llm: LLM, request: ResponseRequest, recent: ConversationCache, documents: Index | None = None
    ) -> None:
        self._request, self._tools, self._history = request, request.offered(), []
        if request.previous_response_id is not None:
            earlier = recent.response(request.previous_response_id, "previous_response_id")
            instructed = bool(earlier.response and earlier.response["instructions"])  # which are not inherited
            self._history = [*earlier.messages[instructed:], *earlier.answers]
        with as_bad_request("input"):
            system = [{"role": "system", "content": request.instructions}] if request.instructions else []
            if not (messages := system + self._history + items_as_messages(request.input, recent)):
                raise UserError("input is empty.")
            self._sources = Sources(documents, llm, messages)
            self._messages = request.fitted(llm, self._sources.messages, self._tools)
        top = (
            request.top_logprobs if request.top_logprobs or "message.output_text.logprobs" in request.include else None
        )
        params, limit = ("input", "text.format"), request.max_output_tokens
        replies = request.replies(llm, self._messages, params, request.text.get("format"), limit, top)
        self._sources.add_quotes(replies)
        super().__init__("resp_", llm, request, replies)
        self._sampling = request.sampling(llm)
        self._reply, self._sequence_numbers = replies[0], itertools.count()
        self._opened = 0  # items announced so far; the last is still being written
        self._logprobs: list[Json] = []

    def whole(self) -> Json:
        reply, usage = self._reply, self.usage()
        self._logprobs += [entry for delta in reply.pieces for entry in self._logprobs_of(delta)]
        reply.pieces.clear()
        return self._in_progress() | {
            **self._sources.of(reply),
            "status": self._status,
            "incomplete_details": {"reason": "max_output_tokens"} if reply.finish == "length" else None,
            "output": [self._item(index, done=True) for index in range(self._item_count)],
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": reply.thought_tokens},
                "total_tokens": usage["total_tokens"],
            },
        }

    def opening(self) -> str:
        return "".join(self._event(kind, response=self._in_progress()) for kind in ("created", "in_progress"))

    def chunk(self, index: int, delta: Delta) -> str:
        text, logprobs = "", self._logprobs_of(delta)
        if delta.thought:
            text += "" if self._opened else self._open_item()
            text += self._item_event("reasoning_text.delta", content_index=0, delta=delta.thought)
        if delta.text or (logprobs and self._has_message and self._opened == self._has_reasoning + 1):
            text += "" if self._opened > self._has_reasoning else self._open_item()
            text += self._item_event("output_text.delta", content_index=0, delta=delta.text, logprobs=logprobs)
        self._logprobs += logprobs
        for part in delta.calls:
            if part.name:
                text += self._open_item()
            else:
                text += self._item_event("function_call_arguments.delta", delta=part.arguments)
        return text

    def closing(self) -> str:
        text = "".join(self._open_item() for _ in range(self._opened, self._item_count))
        return text + self._close_item() + self._event(self._status, response=self.whole())

    def failure(self, error: ApiError) -> str:
        """The spec's flat error event, plus a nested `error` object, which makes the openai client raise."""
        return event(
            error.body["error"] | error.body | {"type": "error", "sequence_number": next(self._sequence_numbers)},
            "error",
        )

    def conversation(self) -> Conversation | None:
        if not self._request.store:
            return None
        kept = self._request.conversation(self.llm.name, self._messages, self.replies)
        return replace(kept, response=self.whole())

    @property
    def _status(self) -> str:
        return "incomplete" if self._reply.finish == "length" else "completed"

    @property
    def _has_reasoning(self) -> bool:
        return bool(self._reply.thought)

    @property
    def _has_message(self) -> bool:
        return bool(
            self._reply.text or not (self._reply.calls or (self._has_reasoning and self._status == "incomplete"))
        )

    @property
    def _item_count(self) -> int:
        return self._has_reasoning + self._has_message + len(self._reply.calls)

    def _in_progress(self) -> Json:
        echoed = "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id"
        settings = "store", "tool_choice", "tools", "top_logprobs", "truncation"
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.llm.name,
            "status": "in_progress",
            "text": {"format": {"type": "text"}} | self._request.text,
            "reasoning": {"effort": self._request.effort, "summary": None},
            "temperature": self._sampling.temperature,
            "top_p": self._sampling.top_p,
            "output": [],
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **{name: getattr(self._request, name) for name in echoed + settings},
        }

    def _item(self, index: int, done: bool) -> Json:
        status = "in_progress" if not done else self._status if index == self._item_count - 1 else "completed"
        content = [self._part(index, done)] if done else []
        if index < self._has_reasoning:
            return {"id": f"rs_{self.id[5:]}", "type": "reasoning", "status": status, "summary": [], "content": content}
        if index < self._has_reasoning + self._has_message:
            return {
                "id": f"msg_{self.id[5:]}",
                "type": "message",
                "role": "assistant",
                "status": status,
                "content": content,
            }
        call = self._reply.calls[index - self._has_reasoning - self._has_message]
        fields = {"call_id": call.id, "name": call.name, "arguments": call.arguments if done else ""}
        return {"id": f"fc_{self.id[5:]}_{index}", "type": "function_call", "status": status} | fields

    def _part(self, index: int, done: bool) -> Json:
        if index < self._has_reasoning:
            return {"type": "reasoning_text", "text": self._reply.thought if done else ""}
        text, logprobs = (self._reply.text, self._logprobs) if done else ("", [])
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _logprobs_of(self, delta: Delta) -> list[Json]:
        return [] if self._reply.request.top_logprobs is None or delta.thinking else self.logprobs([delta.output])

    def _open_item(self) -> str:
        """Close the current item and announce the next. Clients need that before any of its deltas."""
        text, index = self._close_item() if self._opened else "", self._opened
        self._opened += 1
        text += self._event("output_item.added", output_index=index, item=self._item(index, done=False))
        if index < self._has_reasoning + self._has_message:
            text += self._item_event("content_part.added", content_index=0, part=self._part(index, done=False))
        return text

    def _close_item(self) -> str:
        item = self._item(self._opened - 1, done=True)
        if item["type"] == "message":
            text = self._item_event("output_text.done", content_index=0, text=self._reply.text, logprobs=self._logprobs)
        elif item["type"] == "reasoning":
            text = self._item_event("reasoning_text.done", content_index=0, text=self._reply.thought)
        else:
            text = self._item_event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        for part in item.get("content", []):
            text += self._item_event("content_part.done", content_index=0, part=part)
        return text + self._event("output_item.done", output_index=self._opened - 1, item=item)

    def _item_event(self, kind: str, **fields: Any) -> str:
        index = self._opened - 1
        return self._event(kind, item_id=self._item(index, done=False)["id"], output_index=index, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        return event(
            {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers)} | fields, f"response.{kind}"
        )
