"""Clients that answer many prompts, as a teacher or a judge: a local model, or an OpenAI-compatible endpoint."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

from tutelage.console import SILENT, Reporter
from tutelage.data.rows import Row
from tutelage.engine.llm import LLM
from tutelage.engine.sampling import Sampler, SamplingParams
from tutelage.errors import UserError
from tutelage.text.messages import Message, parse_messages
from tutelage.text.thoughts import THOUGHT_TOKENS, with_thought
from tutelage.text.tools import with_short_ids

KEY_VARIABLE = "TUTELAGE_ENDPOINT_KEY"  # not OPENAI_API_KEY, which must not go to whatever address is named
CONCURRENT_REQUESTS, MAX_RETRIES = 8, 6
CHUNK = 512  # prompts given to a local engine at once
_FILTERED = "the endpoint's content filter withheld the answer"


class Answer(NamedTuple):
    text: str
    ending: str  # "stop" or "length", or else why there is no answer
    thought: str = ""
    calls: Sequence[dict[str, Any]] = ()  # tool calls, as `parse_messages` gives them

    def message(self) -> Message:
        """The answer as an assistant's turn."""
        message = with_thought({"role": "assistant", "content": self.text}, self.thought)
        message |= {"tool_calls": list(self.calls)} if self.calls else {}
        return message | {"finish_reason": "length"} if self.ending == "length" else message


class Client(Protocol):
    name: str

    def answer(
        self, rows: Sequence[Row], max_tokens: int, temperature: float, seeds: Sequence[int]
    ) -> Iterator[Answer]:
        """The answers to the rows' prompts, in order."""


def is_endpoint(name: object) -> bool:
    found = isinstance(name, str) and name.lower().startswith(("http://", "https://"))
    if found and set("@?") & set(str(name)):
        raise UserError(f"Give the endpoint's address alone, since it is written down. Its key goes in {KEY_VARIABLE}.")
    return found


class LocalClient:
    def __init__(self, llm: LLM) -> None:
        self.llm, self.name = llm, llm.name

    def answer(
        self, rows: Sequence[Row], max_tokens: int, temperature: float, seeds: Sequence[int]
    ) -> Iterator[Answer]:
        llm = self.llm
        for start in range(0, len(rows), CHUNK):
            replies: list[Any] = []
            for row, seed in zip(rows[start : start + CHUNK], seeds[start:], strict=False):
                try:
                    prompt = llm.encoder.prompt(row.prompt, row.tools)
                    room = max_tokens if llm.engine.shifts_context else max(1, llm.engine.max_seq_len - len(prompt))
                    replies.append(
                        llm.reply(prompt, Sampler(SamplingParams(temperature, seed=seed)), min(max_tokens, room))
                    )
                except UserError as error:
                    replies.append(Answer("", str(error)))
            texts = llm.answers([reply for reply in replies if not isinstance(reply, Answer)])
            yield from (
                reply if isinstance(reply, Answer) else Answer(next(texts), reply.finish, reply.thought)
                for reply in replies
            )


class EndpointClient:
    """The `openai` client retries dropped connections, 429s and server errors, and obeys Retry-After."""

    def __init__(self, url: str, model: str | None, flag: str, reporter: Reporter = SILENT) -> None:
        """With no `model`, the endpoint must have only one. `flag` is the option that names it."""
        import openai

        self._url = url.rstrip("/").removesuffix("/chat/completions")
        try:
            http = openai.DefaultHttpxClient(follow_redirects=False)
            self._client = openai.OpenAI(base_url=self._url, api_key="-", max_retries=MAX_RETRIES, http_client=http)
        except Exception as error:  # a malformed address, for which the client has no error of its own
            raise UserError(f"Cannot reach {self._url}: {error}") from None
        # The client makes headers of the user's OPENAI_* variables, none of which is meant for this address.
        key, plain = os.environ.get(KEY_VARIABLE), ("Accept", "Content-Type", "User-Agent")
        self._headers: dict[str, Any] = {
            name: openai.omit for name in self._client.default_headers if name not in plain
        }
        self._headers["Authorization"] = f"Bearer {key}" if key else openai.omit
        self._reporter = reporter
        self._rejected: set[str] = set()  # request fields that this endpoint has refused
        self._reasoning_room = 0  # tokens added to each limit, once the model turns out to reason unseen

        names = [model] if model else _read(self._send(self._client.models.with_raw_response.list), _model_names)
        if len(names) != 1:
            raise UserError(f"{url} has {len(names)} models. Name one with {flag}.")
        self.name = names[0]

    def answer(
        self, rows: Sequence[Row], max_tokens: int, temperature: float, seeds: Sequence[int]
    ) -> Iterator[Answer]:
        pool = ThreadPoolExecutor(CONCURRENT_REQUESTS)
        try:
            yield from pool.map(lambda row, seed: self._ask(row, max_tokens, temperature, seed), rows, seeds)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _ask(self, row: Row, max_tokens: int, temperature: float, seed: int) -> Answer:
        """Endpoints differ in the fields that they take, and say so in a 400. Ask again without what one names."""
        body = {"model": self.name, "messages": _messages(row)} | ({"tools": row.tools} if row.tools else {})
        while True:
            room = self._reasoning_room
            wanted = {"max_tokens": max_tokens + room, "temperature": temperature} | (
                {"seed": seed} if temperature else {}
            )
            fields = {name: value for name, value in wanted.items() if name not in self._rejected}
            if "max_tokens" not in fields:  # the older name is tried first, since some servers ignore the newer
                fields["max_completion_tokens"] = max_tokens + room
            response = self._send(self._client.chat.completions.with_raw_response.create, **body, **fields)
            complaint = response.text if response.status_code in (400, 422) else ""
            if "content_filter" in complaint:
                return Answer("", _FILTERED)
            if "context" in complaint:
                return Answer("", "the prompt is too long for the endpoint's model")
            if named := [word for word in re.findall(r"\w+", complaint) if word in wanted and word in fields]:
                if named[0] == "temperature" and named[0] not in self._rejected:
                    self._reporter.say(f"{self.name} takes no temperature, so its answers are sampled as it chooses.")
                self._rejected.add(named[0])
                continue
            # OpenAI answers with this error when reasoning alone uses up the limit.
            exhausted = "output limit was reached" in complaint
            answer, reasoned = (Answer("", "length"), True) if exhausted else _read(response, _answer_in)
            if room or not (answer.ending == "length" and reasoned and not answer.thought):
                return answer
            self._reasoning_room = THOUGHT_TOKENS

    def _send(self, method: Callable[..., Any], **fields: Any) -> Any:
        """The HTTP response, whatever its status."""
        import openai

        try:
            return method(extra_headers=self._headers, **fields).http_response
        except openai.APIStatusError as error:
            return error.response
        except openai.APIConnectionError as error:
            raise UserError(f"Cannot reach {self._url}: {error.__cause__ or error}") from None


def _messages(row: Row) -> list[Message]:
    """A row's prompt as the API takes it: calls and their results have ids, and our own keys are left out."""
    turns = with_short_ids(row.as_json()["messages"][: len(row.prompt)])
    return [{key: value for key, value in turn.items() if key not in ("weight", "finish_reason")} for turn in turns]


def _read(response: Any, parse: Callable[[Any], Any]) -> Any:
    try:
        return parse(response.json())
    except (ValueError, LookupError, TypeError, AttributeError):
        status = response.status_code
        cure = "Its address usually ends in /v1." if status < 400 or status in (404, 405) else ""
        cure = f"Set {KEY_VARIABLE}." if status in (401, 403) else cure
        raise UserError(f"{response.url} answered {status}: {response.text[:200]}\n{cure}".strip()) from None


def _model_names(listing: Any) -> list[str]:
    return [model["id"] for model in listing["data"]]


def _answer_in(completion: Any) -> tuple[Answer, bool]:
    """A completion's answer, and whether reasoning may have used up tokens of its limit."""
    choice = completion["choices"][0]
    reason = choice.get("finish_reason") or "stop"
    if reason.startswith("content_filter"):  # Gemini adds the category
        return Answer("", _FILTERED), False
    if reason in ("error", "abort", "insufficient_system_resource"):
        return Answer("", f"the endpoint broke off its answer ({reason})"), False
    message, ending = choice["message"], "length" if reason in ("length", "model_length") else "stop"
    turn = {key: message.get(key) for key in ("content", "reasoning_content", "reasoning", "tool_calls")}
    try:
        [turn] = parse_messages([turn | {"role": "assistant"}], strict=True)
    except UserError:
        return Answer("", "the answer or its tool call is cut off or malformed"), False
    answer = Answer(turn["content"], ending, turn.get("reasoning_content", ""), turn.get("tool_calls", ()))
    details = (completion.get("usage") or {}).get("completion_tokens_details") or {}
    return answer, bool(details.get("reasoning_tokens")) or not (answer.text or answer.calls)
