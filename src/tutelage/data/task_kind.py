"""The kind of task that example answers teach. It decides the defaults of `sft`, and the metrics of its verdict."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from tutelage.data.rows import Row
from tutelage.text.messages import Message, plain_text
from tutelage.text.quotes import is_quote

type TaskKind = Literal["labels", "stock replies", "JSON records", "tool calls", "free text"]

LABEL_WORDS, LABEL_BYTES = 8, 60  # the longest answer that counts as a label
MIN_QUOTES = 5


def final_answer(row: Row) -> str:
    """The row's last answer, or "" if that is a tool call or is not trained on."""
    if len(row.messages) < 2 or "tool_calls" in row.messages[-1] or not row.messages[-1].get("weight", 1):
        return ""
    return row.messages[-1]["content"].strip()


def task_kind(rows: Sequence[Row]) -> TaskKind:
    """Labels and stock replies are closed sets: most rows share their answer with another row."""
    answers = Counter(filter(None, map(final_answer, rows)))

    def share(chosen: Sequence[str]) -> float:
        return sum(answers[answer] for answer in chosen) / len(rows)

    if sum(any("tool_calls" in message for message in row.messages) for row in rows) >= len(rows) / 5:
        return "tool calls"
    if share([answer for answer in answers if _is_record(answer)]) >= 0.9:
        return "JSON records"
    if share([answer for answer, times in answers.items() if times > 1]) < 0.8:
        return "free text"
    return "labels" if share([answer for answer in answers if _is_label(answer)]) >= 0.9 else "stock replies"


def structured_outputs(rows: Sequence[Row], *more: str) -> dict[str, Any] | None:
    """All that a model tuned on these rows should answer, where they make that certain. `more` are further answers."""
    kind, answers = task_kind(rows), Counter(map(final_answer, rows))
    if kind == "tool calls":
        return {"quoting_arguments": arguments} if (arguments := _quoting_arguments(rows)) else None
    turns = {turn["content"].strip() for row in rows for turn in row.messages if turn["role"] == "assistant"}
    if "" in answers or not turns <= answers.keys():
        return None
    # The share of answers that were seen only once estimates how often a new one is needed (Good, 1953).
    is_closed = sum(times == 1 for times in answers.values()) <= 0.02 * len(rows)
    are_amounts = len(answers) > 11 and all(
        re.search(r"\d", answer) and not re.search(r"[^\W\d]", answer) for answer in answers
    )
    if kind == "labels" and is_closed and len(answers) > 1 and not are_amounts:
        return {"choice": sorted({*answers, *more})}
    # The grammar of JSON allows no line break, and a model has to write as it was taught.
    if all(_is_record(answer) and "\n" not in answer for answer in [*answers, *more]):
        types = sorted({"object" if answer[0] == "{" else "array" for answer in [*answers, *more]})
        prompted = [*((answer, "") for answer in more), *((turn["content"], text) for turn, text in _answers(rows))]
        records = ((json.loads(answer.strip()), text) for answer, text in prompted)
        quoting = _quoting_keys(records) if types == ["object"] else []
        return {"json": {"type": types}} | ({"quoting": quoting} if quoting else {})
    return None


def _answers(rows: Sequence[Row]) -> Iterator[tuple[Message, str]]:
    """Each of the assistant's turns, with the text before it."""
    for row in rows:
        turns = [turn for turn in row.messages if turn["role"] != "system"]  # an app may send another system prompt
        yield from ((turn, plain_text(turns[:at])) for at, turn in enumerate(turns) if turn["role"] == "assistant")


def _quoting_arguments(rows: Sequence[Row]) -> dict[str, list[str]]:
    calls = defaultdict(list)
    for turn, text in _answers(rows):
        for call in turn.get("tool_calls", []):
            calls[call["function"]["name"]].append((call["function"]["arguments"], text))
    return {name: keys for name, own in sorted(calls.items()) if (keys := _quoting_keys(own))}


def _quoting_keys(prompted: Iterable[tuple[dict[str, Any], str]]) -> list[str]:
    """The keys whose every value is null or stands in its prompt, and which have enough values to show that."""
    quotes, others = Counter[str](), set()
    for record, text in prompted:
        for key, value in record.items():
            if isinstance(value, str) and is_quote(value, text):
                quotes[key] += bool(value)
            elif value is not None:
                others.add(key)
    return sorted(key for key, times in quotes.items() if times >= MIN_QUOTES and key not in others)


def _is_label(answer: str) -> bool:
    """A short sentence, such as "We open at nine.", is a reply."""
    words = len(answer.split())
    is_sentence = (words > 2 and answer.endswith((".", "!", "?"))) or answer.endswith(("。", "！", "？"))
    return words <= LABEL_WORDS and len(answer.encode()) <= LABEL_BYTES and not is_sentence


def _is_record(answer: str) -> bool:
    try:
        return isinstance(json.loads(answer), dict | list)
    except (ValueError, RecursionError):
        return False
