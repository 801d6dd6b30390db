"""Clients that answer many prompts, as a teacher or a judge: a local model, or an OpenAI-compatible endpoint."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import batched
from typing import Any, NamedTuple

from tutelage.console import SILENT, Reporter
from tutelage.data.rows import Row
from tutelage.engine.classifier import Probabilities
from tutelage.engine.generate import Completion, generate
from tutelage.engine.grammar import OutputSpec
from tutelage.engine.llm import LLM
from tutelage.engine.sampling import SamplingParams
from tutelage.errors import UserError
from tutelage.text.calls import CallReader, whole_calls
from tutelage.text.messages import Message, parse_messages
from tutelage.text.thoughts import THOUGHT_TOKENS, with_thought
from tutelage.text.tools import with_short_ids

KEY_VARIABLE = "TUTELAGE_ENDPOINT_KEY"  # not OPENAI_API_KEY, which must not go to whatever address is named
CONCURRENT_REQUESTS, MAX_RETRIES = 8, 6
CHUNK = 512  # prompts given to a local engine at once
_FILTERED = "the endpoint's content filter withheld the answer"
MALFORMED = "the answer or its tool call is cut off or malformed"

Seeds = Sequence[int]  # one for each row
Usage = tuple[int, int]  # tokens read and written


class Answer(NamedTuple):
    text: str
    ending: str  # "stop" or "length", or else why there is no answer
    thought: str = ""
    calls: Sequence[dict[str, Any]] = ()  # tool calls, as `parse_messages` gives them
    probabilities: Probabilities | None = None  # of a label model's labels
    sources: str = ""  # the documents that it rests on, a line for each

    def message(self) -> Message:
        """The answer as an assistant's turn."""
        message = with_thought({"role": "assistant", "content": self.text}, self.thought)
        message |= {"tool_calls": list(self.calls)} if self.calls else {}
        return message | {"finish_reason": "length"} if self.ending == "length" else message


def is_endpoint(name: object) -> bool:
    found = isinstance(name, str) and name.lower().startswith(("http://", "https://"))
    if found and set("@?") & set(str(name)):
        raise UserError(f"Give the endpoint's address alone, since it is written down. Its key goes in {KEY_VARIABLE}.")
    return found


def concurrently[T](request: Callable[..., T], *arguments: Iterable[Any]) -> Iterator[T]:
    """`map`, a few requests at a time. Closing it drops those that have not begun, and waits for none."""
    pool = ThreadPoolExecutor(CONCURRENT_REQUESTS)
    try:
        yield from pool.map(request, *arguments)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class LocalClient:
    """With `reads_calls`, tool calls follow the server's grammar and are parsed. Otherwise they stay in the text."""

    def __init__(self, llm: LLM, *, reads_calls: bool = False) -> None:
        self.llm, self.name, self._reads_calls = llm, llm.name, reads_calls
        self.usage: list[Usage] = []

    def answer(self, rows: Sequence[Row], max_tokens: int, temperature: float, seeds: Seeds) -> Iterator[Answer]:
        """The answers to the rows' prompts, in order."""
        engine, encoder = self.llm.engine, self.llm.encoder
        for chunk in batched(range(len(rows)), CHUNK):
            prompts, answers, grammars = dict[int, list[int]](), {}, {}
            for i in chunk:
                try:
                    engine.check_fits(len(prompt := encoder.prompt(rows[i].prompt, rows[i].tools)), 1)
                    if self._reads_calls and (tools := rows[i].tools):
                        spec = replace(OutputSpec.calling(tools), thought=encoder.thought_after(rows[i].prompt, prompt))
                        grammars[len(prompts)] = self.llm.call_constraint(spec, rows[i].prompt)
                    prompts[i] = prompt
                except UserError as error:
                    answers[i] = Answer("", str(error))
            sampling = [SamplingParams(temperature, seed=seeds[i]) for i in prompts]
            asked = list(prompts.values())
            constraints = None if encoder.thinks else [self.llm.constraint_for(rows[i].prompt) for i in prompts]
            completions = generate(
                engine, encoder, asked, max_tokens, sampling, call_grammars=grammars, constraints=constraints
            )
            self.usage.append((sum(map(len, asked)), sum(len(own.tokens) for own in completions)))
            answers |= {i: self._parsed(own, rows[i]) for i, own in zip(prompts, completions, strict=True)}
            yield from (answers[i] for i in chunk)

    def _parsed(self, completion: Completion, row: Row) -> Answer:
        text, ending, thought = completion.text, str(completion.finish), completion.decoder.thought
        if not (self._reads_calls and row.tools):
            return Answer(text, ending, thought)
        schemas = OutputSpec.calling(row.tools).tools
        text, parts = CallReader(self.llm.encoder.call_format, schemas, []).push(text, final=True)
        calls = whole_calls(parts)
        if not all(call["arguments"] for call in calls):  # cut off right after its name
            return Answer("", MALFORMED)
        return _checked({"content": text, "reasoning_content": thought, "tool_calls": calls or None}, ending)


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
        key, plain = os.environ.get(KEY_VARIABLE), {"Accept", "Content-Type", "User-Agent"}
        self._headers: dict[str, Any] = dict.fromkeys(self._client.default_headers.keys() - plain, openai.omit)
        self._headers["Authorization"] = f"Bearer {key}" if key else openai.omit
        self._reporter = reporter
        self.usage: list[Usage] = []
        self._rejected: set[str] = set()  # request fields that this endpoint has refused
        self._reasoning_room = 0  # tokens added to each limit, once the model turns out to reason unseen

        names = [model] if model else _read(self._send(self._client.models.with_raw_response.list), _model_names)
        if len(names) != 1:
            raise UserError(f"{url} has {len(names)} models. Name one with {flag}.")
        self.name = names[0]

    def answer(self, rows: Sequence[Row], max_tokens: int, temperature: float, seeds: Seeds) -> Iterator[Answer]:
        return concurrently(lambda row, seed: self.ask(row, max_tokens, temperature, seed), rows, seeds)

    def ask(self, row: Row, max_tokens: int, temperature: float, seed: int, usage: list[Usage] | None = None) -> Answer:
        """One answer. The tokens that the endpoint reports are added to `usage`, or else to the client's own.

        Endpoints differ in the fields that they take, and say so in a 400. It asks again without what one names.
        """
        body = {"model": self.name, "messages": _messages(row)} | ({"tools": row.tools} if row.tools else {})
        while True:
            room = self._reasoning_room
            wanted = {"max_tokens": max_tokens + room, "temperature": temperature}
            wanted |= {"seed": seed} if temperature else {}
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
            (self.usage if usage is None else usage).extend([] if exhausted else _read(response, _usage_in))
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


Client = LocalClient | EndpointClient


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


def _usage_in(completion: Any) -> list[Usage]:
    usage = completion.get("usage") or {}
    return [(usage["prompt_tokens"], usage.get("completion_tokens") or 0)] if usage.get("prompt_tokens") else []


def _answer_in(completion: Any) -> tuple[Answer, bool]:
    """A completion's answer, and whether reasoning may have used up tokens of its limit."""
    choice = completion["choices"][0]
    reason = choice.get("finish_reason") or "stop"
    if reason.startswith("content_filter"):  # Gemini adds the category
        return Answer("", _FILTERED), False
    if reason in ("error", "abort", "insufficient_system_resource"):
        return Answer("", f"the endpoint broke off its answer ({reason})"), False
    message, ending = choice["message"], "length" if reason in ("length", "model_length") else "stop"
    keys = "content", "reasoning_content", "reasoning", "tool_calls"
    answer = _checked({key: message.get(key) for key in keys}, ending)
    details = (completion.get("usage") or {}).get("completion_tokens_details") or {}
    return answer, bool(details.get("reasoning_tokens")) or not (answer.text or answer.calls)


def _checked(turn: Message, ending: str) -> Answer:
    try:
        [turn] = parse_messages([turn | {"role": "assistant"}], strict=True)
    except UserError:
        return Answer("", MALFORMED)
    return Answer(turn["content"], ending, turn.get("reasoning_content", ""), turn.get("tool_calls", ()))
