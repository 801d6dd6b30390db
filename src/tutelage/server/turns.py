"""What chat completions and responses share: the next turn of a conversation, with its tools and its format."""

import re
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, StrictBool

from tutelage.engine.grammar import OutputSpec
from tutelage.engine.llm import LLM
from tutelage.engine.reply import Reply
from tutelage.engine.sampling import Sampler
from tutelage.errors import UserError
from tutelage.server.body import GenerationRequest
from tutelage.server.errors import ApiError, as_bad_request
from tutelage.server.recent import Conversation
from tutelage.text.chat import ChatEncoder
from tutelage.text.messages import Message, Tool, parse_tools
from tutelage.text.schemas import Schema

MAX_TOOLS = 128


class TemplateSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    enable_thinking: StrictBool | None = None


class TurnRequest(GenerationRequest):
    """Chat completions nest a tool's or a format's fields under its type, and responses do not. Both forms are read."""

    tools: list[Any] = []
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateSettings = TemplateSettings()
    continue_final_message: bool = False
    add_generation_prompt: bool = True  # vLLM's clients turn it off in order to continue

    @property
    def effort(self) -> str | None:
        raise NotImplementedError

    def encoder(self, llm: LLM) -> ChatEncoder:
        """Templates only turn thinking on or off, so any reasoning effort above minimal turns it on."""
        thinking = self.chat_template_kwargs.enable_thinking
        if thinking is None and self.effort is not None:
            thinking = self.effort not in ("none", "minimal")
        return llm.encoder.with_thinking(thinking)

    def offered(self) -> list[Tool] | None:
        """The tools for the prompt. With tool_choice none they are left out, or the model would write calls as text."""
        with as_bad_request("tools"):
            tools = parse_tools(self.tools) or []
            names = [tool["function"]["name"] for tool in tools]
            if len(set(names)) < len(names) or len(names) > MAX_TOOLS:
                raise UserError(f"There may be up to {MAX_TOOLS} tools, each with a name of its own.")
            if not all(re.fullmatch(r"[\w.-]{1,128}", name) for name in names):
                raise UserError("A tool's name has up to 128 letters, digits, dots, hyphens and underscores.")
        return tools if tools and self.tool_choice != "none" else None

    def replies(
        self,
        llm: LLM,
        messages: list[Message],
        params: tuple[str, str],
        answer_format: Any,
        limit: int | None,
        top_logprobs: int | None,
        n: int = 1,
    ) -> list[Reply]:
        """`params` are the names of the messages field and the format field, for error messages."""
        encoder, tools, continued = self.encoder(llm), self.offered(), self.continue_final_message
        if not (continued or self.add_generation_prompt):
            raise ApiError(400, "add_generation_prompt: false needs continue_final_message.", "add_generation_prompt")
        with as_bad_request(params[0]):
            llm.check_size(text := encoder.prompt_text(messages, tools, continue_final_message=continued))
            prompt = encoder.tokenizer.ids(text)
            thought = None if continued else encoder.thought_after(messages, prompt)
        with as_bad_request("tool_choice"):
            spec = replace(self._tool_spec(), thought=thought)
        with as_bad_request(params[1]):
            if (schema := _schema(answer_format)) is not None and continued:
                raise UserError(
                    "A JSON format applies to a whole answer. Leave out continue_final_message or the format."
                )
            constraint = None if schema is None else llm.grammars.compile(OutputSpec(schema, thought=thought))
        spec = replace(spec, schema=schema)
        if spec.tools:
            with as_bad_request("tools"):
                constraint = llm.call_constraint(spec, messages)
        sampling = self.sampling(llm)
        samplers = (Sampler(sampling, choice, constraint and constraint.copy()) for choice in range(n))
        with as_bad_request(params[0]):
            return [
                llm.reply(messages, prompt, each, limit, self.stop, top_logprobs, spec, continued) for each in samplers
            ]

    def conversation(self, model: str, messages: list[Message], replies: list[Reply]) -> Conversation:
        """The finished conversation. A message that was continued is the start of each answer."""
        kept = Conversation.of(model, messages, self.offered(), replies)
        if not self.continue_final_message:
            return kept
        *before, start = messages
        begun = {key: value for key, value in start.items() if key != "finish_reason"}
        answers = [begun | answer | {"content": start["content"] + answer["content"]} for answer in kept.answers]
        return replace(kept, messages=before, answers=answers)

    def _tool_spec(self) -> OutputSpec:
        tools = {tool["function"]["name"]: tool for tool in self.offered() or []}
        choice, names, parallel = self.tool_choice, list(tools), self.parallel_tool_calls
        if isinstance(choice, str):
            must_call = choice == "required"
        elif choice.get("type") == "allowed_tools":
            must_call, names = _fields(choice).get("mode") == "required", _names(_fields(choice).get("tools"))
        else:
            must_call, names, parallel = True, _names([choice]), False
        if unknown := [name for name in names if name not in tools]:
            raise ApiError(400, f"tool_choice names {unknown[0]!r}, which is not in tools.", "tool_choice")
        if must_call and not names:
            raise UserError("tool_choice asks for a call, but there are no tools.")
        return OutputSpec.calling((tools[name] for name in names), must_call, parallel)


def _fields(typed: dict[str, Any]) -> dict[str, Any]:
    inner = typed.get(typed["type"])
    return inner if isinstance(inner, dict) else typed


def _names(tools: object) -> list[str]:
    return [tool["function"]["name"] for tool in parse_tools(tools) or []]


def _schema(answer_format: Any) -> Schema | None:
    match answer_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema"} if isinstance(schema := _fields(answer_format).get("schema"), dict):
            return schema
    raise UserError("The format's type must be text, json_object, or json_schema with a schema that is an object.")
