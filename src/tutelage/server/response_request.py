"""The body of POST /v1/responses, and its items as a conversation."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, Field

from tutelage.engine.llm import LLM
from tutelage.errors import UserError
from tutelage.server.body import BOOKKEEPING, OTHER_SAMPLERS, TokenLimit
from tutelage.server.errors import ApiError
from tutelage.server.recent import ConversationCache
from tutelage.server.turns import TurnRequest
from tutelage.text.messages import Message, Tool, parse_messages


class Reasoning(BaseModel):
    effort: str | None = None  # the other fields are hints


class ResponseRequest(TurnRequest):
    ignored = BOOKKEEPING - {"metadata", "store"} | {"max_tool_calls", "storage_routing"}
    unsupported = OTHER_SAMPLERS | {
        "background": [False],
        "context_management": [[]],
        "conversation": [],
        "prompt": [],
        "moderation": [],
    }

    input: str | list[Any] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: TokenLimit = None
    top_logprobs: int = Field(0, ge=0, le=20)
    include: list[str] = []
    text: dict[str, Any] = {}
    truncation: Literal["auto", "disabled"] = "disabled"
    store: bool = True
    metadata: dict[str, Any] = {}
    reasoning: Reasoning = Reasoning()

    @property
    def effort(self) -> str | None:
        return self.reasoning.effort

    def fitted(self, llm: LLM, messages: list[Message], tools: list[Tool] | None) -> list[Message]:
        """With truncation `auto`, drop the oldest user turns and their answers until the rest fits."""
        if self.truncation == "disabled" or llm.engine.shifts_context:
            return messages
        rounds = [index for index, message in enumerate(messages) if message["role"] == "user"] or [0]
        room = llm.engine.max_seq_len - (max(0, self.max_output_tokens or 0) or llm.engine.max_seq_len // 8)

        def starting_at(index: int) -> list[Message]:
            return messages[: rounds[0]] + messages[index:]

        def fits(at: int) -> bool:
            text = encoder.prompt_text(starting_at(at), tools)
            return not encoder.tokenizer.far_exceeds(text, room) and len(encoder.tokenizer.ids(text)) <= room

        encoder = self.encoder(llm)
        first = bisect_left(rounds, True, key=fits)
        return starting_at(rounds[min(first, len(rounds) - 1)])


def items_as_messages(given: str | list[Any], recent: ConversationCache) -> list[Message]:
    """Items as chat messages: reasoning and function_call items are merged into the assistant's message."""
    turns: list[Any] = []
    thought = ""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    for item in _resolved(items, recent):
        match item.get("type", "message") if isinstance(item, dict) else None:
            case "message":
                turns.append({key: item.get(key) for key in ("role", "content")})
            case "function_call":
                if not (turns and turns[-1]["role"] == "assistant"):
                    turns.append({"role": "assistant"})
                call = {"id": item.get("call_id"), "name": item.get("name"), "arguments": item.get("arguments")}
                turns[-1].setdefault("tool_calls", []).append(call)
            case "function_call_output":
                turns.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
            case "reasoning":
                thought = _thought_in(item)
                continue
            case other:
                kinds = "message, function_call, function_call_output, reasoning or item_reference"
                raise UserError(f"An item's type must be {kinds}, not {other!r}.")
        if thought and turns[-1]["role"] == "assistant":
            turns[-1]["reasoning_content"] = thought
        thought = ""
    return parse_messages(turns) if turns else []


def _resolved(items: list[Any], recent: ConversationCache) -> Iterator[Any]:
    """The items, with each `item_reference` replaced by the output item that it names."""
    seen = set()
    for item in items:
        match item:
            case {"id": str(item_id), **rest} if rest in ({"type": "item_reference"}, {"type": None}, {}):
                if item_id in seen:  # or a small request could expand into gigabytes
                    raise UserError(f"The item {item_id!r} is given twice.")
                seen.add(item_id)
                yield _stored_item(item_id, recent)
            case _:
                yield item


def _stored_item(item_id: str, recent: ConversationCache) -> Any:
    """An item's id contains its response's 122 random bits, so only the caller who was given it can name it."""
    kept = recent.get("resp_" + item_id.partition("_")[2].partition("_")[0])
    for item in kept.response["output"] if kept and kept.response else []:
        if item["id"] == item_id:
            return item
    cure = "Responses are kept in memory only. Send the item itself, as clients do when store is false."
    raise ApiError(404, f"There is no item {item_id!r}. {cure}", "input")


def _thought_in(item: dict[str, Any]) -> str:
    """A reasoning item's text. Summaries and encrypted content come from other models, and are left out."""
    parts = item["content"] if isinstance(item.get("content"), list) else []
    return "\n".join(part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str))
