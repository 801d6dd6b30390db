"""A conversation in the terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from tutelage.console import printable
from tutelage.documents.citing import Citations
from tutelage.documents.index import Index
from tutelage.documents.prompt import grounded
from tutelage.engine.llm import LLM
from tutelage.errors import ContextOverflow
from tutelage.options import ToolOptions
from tutelage.text.messages import Message, parse_messages
from tutelage.text.thoughts import with_thought

DEFAULT_MAX_TOKENS = 1024  # a small model that repeats itself would otherwise fill its whole context


def converse(
    llm: LLM,
    prompt: str | None,
    system: str | None,
    max_tokens: int | None,
    tools: ToolOptions | None = None,
    documents: Index | None = None,
    **sampling: Any,
) -> None:
    opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]

    def answer(messages: list[Message]) -> list[Message]:
        messages, passages = grounded(messages, documents) if documents else (messages, [])
        room = llm.engine.max_seq_len - len(llm.encoder.prompt(parse_messages(messages)))
        usual = llm.encoder.with_thinking_budget(DEFAULT_MAX_TOKENS)
        limit = usual if llm.engine.shifts_context else max(1, min(room, usual))
        text, thought = "", []

        def think(delta: str) -> None:
            """A thought goes to standard error, so that a script gets the answer alone."""
            thought.append(delta)
            print(printable(delta), end="", file=sys.stderr, flush=True)

        deltas = llm.stream(messages, on_thought=think, max_tokens=max_tokens or limit, **sampling)
        with suppress(KeyboardInterrupt):
            for delta in deltas:
                if thought and not text:
                    llm.reporter.say("\n")
                text += delta
                print(printable(delta), end="", flush=True)
        citations = Citations.of(llm.source) if passages else Citations()
        print(printable(quote := citations.quote(messages, passages, text)))
        text += quote
        for source in dict.fromkeys(own.source for own in citations.sources(passages, text)):
            llm.reporter.say(f"Source: {source}")
        return [with_thought({"role": "assistant", "content": text}, "".join(thought))]

    respond = _with_tools(llm, tools, max_tokens, sampling) if tools and tools.tools else answer
    if prompt is not None:
        respond([*opening, {"role": "user", "content": prompt}])
        return
    llm.reporter.say(f"{llm.name} ({llm.description}).\nCtrl-C stops an answer, /new starts again, /quit leaves.")
    history = opening
    for line in _lines():
        if line == "/new":
            history = opening
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            history = [*asked, *respond(asked)]
        except ContextOverflow as error:
            llm.reporter.say(f"{error} /new starts again.")


def _with_tools(
    llm: LLM, tools: ToolOptions, max_tokens: int | None, sampling: dict[str, Any]
) -> Callable[[list[Message]], list[Message]]:
    """Calls, results and thoughts go to standard error as each is whole, so that a script gets the answer alone."""
    from tutelage.rl.agent import AgentChat
    from tutelage.rl.episodes import lines_of
    from tutelage.rl.toolbox import Toolbox

    limit = max_tokens or llm.encoder.with_thinking_budget(DEFAULT_MAX_TOKENS)
    chat = AgentChat(llm, Toolbox(tools, llm.reporter), limit, llm.sampling(**sampling))

    def show(message: Message, is_answer: bool) -> None:
        if thought := message.get("reasoning_content"):
            llm.reporter.say(thought)
        if is_answer:
            print(printable(message["content"]), flush=True)
        else:
            llm.reporter.say("\n".join(lines_of(message)))

    return lambda messages: chat.respond(messages, show)


def _lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() its editing keys)
    with suppress(EOFError):
        while (line := input("> " if sys.stdin.isatty() else "").strip()) != "/quit":
            if line:
                yield line
