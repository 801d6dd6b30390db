"""The one prompt that puts passages before a question. Training, evaluation and serving all use it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from tutelage.console import Reporter
from tutelage.data.rows import Row
from tutelage.documents.index import RETRIEVED, Index, search_terms
from tutelage.documents.passages import Passage
from tutelage.documents.spans import contains
from tutelage.formats.hub import Source
from tutelage.formats.record import read_record
from tutelage.text.messages import Message

# A tuned model has learned these words, so a change to them weakens every model that exists.
INSTRUCTION = (
    "Answer in one short sentence from the passages. If they do not hold the answer, say that you do not know."
)
_QUESTION = "\n\nQuestion: "
DECLINE = "I do not know. The documents do not say."
FOLLOW_UP_TERMS = 2  # a question with no more search terms than this leans on the one before it

_DECLINING = re.compile(
    r"\bI (do not|don.t|cannot|can.t) (know|answer|find)|\b(passages?|documents?|text) (do not|don.t|does not|doesn.t)"
    r"|\bnot \w+ in the (\w+ )?(passages?|documents?|text)|我不知道",
    re.IGNORECASE,
)


def with_passages(question: str, passages: Sequence[Passage]) -> str:
    """`passages` are best first. The best is put nearest to the question, which comes last so that prefixes are shared.

    Each is one line, so no document can pose as another passage or as the question. The chat encoder escapes any
    special tokens, as in every user's turn.
    """
    lines = (
        f"Passage{f' ({own.heading})' * bool(own.heading)}: {' | '.join(own.text.splitlines())}" for own in passages
    )
    return "\n\n".join([INSTRUCTION, *reversed(list(lines))]) + _QUESTION + question


def question_in(content: str) -> str:
    """Undoes `with_passages`."""
    return content.partition(_QUESTION)[2] if content.startswith(f"{INSTRUCTION}\n\n") else content


def grounded(messages: list[Message], index: Index) -> tuple[list[Message], list[Passage]]:
    """The conversation with passages in its last user turn only, and those passages."""
    messages = [
        turn | {"content": question_in(turn["content"])} if turn["role"] == "user" else turn for turn in messages
    ]
    if not (asked := [at for at, turn in enumerate(messages) if turn["role"] == "user"]):
        return messages, []
    question = query = messages[asked[-1]]["content"]
    if asked[1:] and len(search_terms(question)) <= FOLLOW_UP_TERMS:
        query = f"{messages[asked[-2]]['content']}\n{question}"
    passages = index.search(question)
    if query != question:  # it may just as well change the subject, so its own best passage stays
        passages = list(dict.fromkeys([*index.search(query)[: RETRIEVED - 1], *passages]))[:RETRIEVED]
    messages[asked[-1]] = messages[asked[-1]] | {"content": with_passages(question, passages)}
    return messages, passages


def grounded_row(row: Row, index: Index) -> tuple[Row, list[Passage]]:
    prompt, passages = grounded(row.prompt, index)
    return replace(row, messages=prompt + row.messages[len(prompt) :]), passages


def declines(answer: str, decline: str) -> bool:
    """In those words, or in the usual ones of a model that was not tuned."""
    return contains(answer, decline) or bool(_DECLINING.search(answer))


def open_index(
    paths: Sequence[str | Path], models: Iterable[Source], reporter: Reporter, encoding: str | None = None
) -> Index | None:
    """The index of --documents. Without any, the user is told of each model that needs some."""
    for model in [] if paths else models:
        if read_record(model.folder).get("reads_documents"):
            reporter.say(f"{model.short_name} was tuned to answer from passages, and has none. Add --documents.")
    return Index(paths, reporter, encoding) if paths else None
