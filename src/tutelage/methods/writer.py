"""A teacher that writes rows: it is loaded only if there is something left to ask, and its tokens are counted."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from tutelage.console import Reporter, count
from tutelage.data.rows import Row
from tutelage.engine.clients import Answer, Client, EndpointClient, LocalClient, Seeds, is_endpoint
from tutelage.engine.llm import LLM
from tutelage.errors import UserError
from tutelage.formats.hub import locate
from tutelage.methods.journal import answer_all
from tutelage.options import GenerateOptions, LoadOptions, SftOptions
from tutelage.text.messages import Message

TEMPERATURE = 0.7
BATCH = 32  # prompts for a local teacher at once, and so the most that a stop loses


class Writer:
    def __init__(self, options: GenerateOptions | SftOptions, journal: Path, reporter: Reporter) -> None:
        assert options.teacher
        self._options, self._journal, self._reporter = options, journal, reporter
        self._local = None if is_endpoint(options.teacher) else locate(options.teacher)
        self.name = self._local.short_name if self._local else options.teacher_model or options.teacher

    def write(self, chats: Sequence[Sequence[str]], max_tokens: int) -> list[list[str]]:
        """The whole lines of each answer. A chat is a system prompt, and then turns that start with the user's."""
        rows = [Row("a prompt", _messages(*chat), None, None, {}) for chat in chats]
        identity = self._local.identity() if self._local else self._options.teacher
        settings = max_tokens, TEMPERATURE, self._options.seed, identity
        answers = answer_all(self, rows, self._journal, *settings, self._reporter, note=self._tokens)
        if tokens := self._tokens():
            self._reporter.say(f"The teacher's tokens: {tokens}.")
        vars(self).pop("_client", None)  # a student may need the memory
        if failures := [answer.ending for answer in answers if answer.ending not in ("stop", "length")]:
            self._reporter.say(f"The teacher did not answer {count(len(failures), 'prompt')}: {failures[0]}")
        return [answer.text.split("\n")[: -1 if answer.ending == "length" else None] for answer in answers]

    def account(self, kept: int, dropped: Counter[str]) -> None:
        """Say what became of the rows, and fail if none is left."""
        reasons = ", ".join(f"{number:,} {reason}" for reason, number in dropped.most_common())
        if not kept:
            self._journal.unlink()  # or the next try would get the same answers
            reasons = reasons or "its answers are not in the form that was asked for"
            raise UserError(f"{self.name} wrote no usable row ({reasons}). Try a larger --teacher.")
        self._reporter.say(f"Kept {count(kept, 'model-written row')}.{f' Dropped: {reasons}.' * bool(reasons)}")

    def answer(self, rows: Sequence[Row], max_tokens: int, temperature: float, seeds: Seeds) -> Iterator[Answer]:
        size = BATCH if self._local else max(1, len(rows))
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            yield from self._client.answer(rows[part], max_tokens, temperature, seeds[part])

    @cached_property
    def _client(self) -> Client:
        options = self._options
        if self._local:
            llm = LLM(self._local, LoadOptions(device=options.device), self._reporter)
            llm.encoder = llm.encoder.with_thinking(False)
            return LocalClient(llm)
        return EndpointClient(str(options.teacher), options.teacher_model, "--teacher-model", self._reporter)

    def _tokens(self) -> str:
        """Since this command started. Empty for an endpoint that does not report them."""
        usage = list(self._client.usage) if "_client" in vars(self) else []
        return "{:,} read, {:,} written".format(*map(sum, zip(*usage, strict=True))) if usage else ""


def _messages(system: str, *turns: str) -> list[Message]:
    roles = "user", "assistant"
    return [{"role": "system", "content": system}, *({"role": roles[i % 2], "content": t} for i, t in enumerate(turns))]
