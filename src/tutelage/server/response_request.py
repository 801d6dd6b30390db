"""The body of POST /v1/responses, and its items as a conversation."""

from bisect import bisect_left
from typing import Any, Literal

from pydantic import BaseModel, Field

from tutelage.engine.assistant import Assistant
from tutelage.errors import UserError
from tutelage.server.body import BOOKKEEPING
from tutelage.server.turns import TurnRequest
from tutelage.text.messages import Message, Tool, parse_messages


class Reasoning(BaseModel):
    effort: str | None = None  # the other fields are hints


class ResponseRequest(TurnRequest):
    ignored = BOOKKEEPING - {"metadata", "store"} | {"max_tool_calls", "storage_routing"}
    unsupported = {
        "background": [False],
        "context_management": [[]],
        "conversation": [],
        "prompt": [],
        "moderation": [],
    }

    input: str | list[Any] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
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

    def messages(self) -> list[Message]:
        """Thoughts and calls are items of their own here, and parts of the assistant's message in a template."""
        turns: list[Any] = []
        thought = ""
        for item in [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input:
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
                    raise UserError(
                        f"An item's type must be message, function_call or function_call_output, not {other!r}."
                    )
            if thought and turns[-1]["role"] == "assistant":
                turns[-1]["reasoning_content"] = thought
            thought = ""
        return parse_messages(turns) if turns else []

    def fitted(self, assistant: Assistant, messages: list[Message], tools: list[Tool] | None) -> list[Message]:
        """With truncation `auto`, the oldest rounds go until the rest fits. The system prompt stays."""
        if self.truncation == "disabled" or assistant.engine.slides:
            return messages
        rounds = [index for index, message in enumerate(messages) if message["role"] == "user"] or [0]
        room = assistant.engine.context - (self.max_output_tokens or assistant.engine.context // 8)

        def starting_at(index: int) -> list[Message]:
            return messages[: rounds[0]] + messages[index:]

        def fits(at: int) -> bool:
            text = encoder.prompt_text(starting_at(at), tools)
            return not encoder.tokenizer.far_exceeds(text, room) and len(encoder.tokenizer.ids(text)) <= room

        encoder = self.encoder(assistant)
        first = bisect_left(rounds, True, key=fits)
        return starting_at(rounds[min(first, len(rounds) - 1)])


def _thought_in(item: dict[str, Any]) -> str:
    """A summary, or what is encrypted, is another model's, which only it could read."""
    parts = item["content"] if isinstance(item.get("content"), list) else []
    return "\n".join(part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str))
