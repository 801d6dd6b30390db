"""Rows as questions that have a right answer, and which task a file is for."""

import re
import reprlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from string import ascii_uppercase

from tutelage.data.names import OPTION_LIST, matching_columns, normalize_name
from tutelage.data.records import Record, is_blank
from tutelage.data.rows import Dataset, Row, Unusable
from tutelage.errors import UserError
from tutelage.text.chat import plain_text
from tutelage.text.messages import as_text, from_json

_GOLD = "gold", "answer_key", "answer_index", "correct", "correct_answer", "answer", "label", "target", "答案"
_LETTERED = re.compile(r"(?:(?:option|choice|选项)_?)?([a-j])")


@dataclass(frozen=True)
class Question:
    row: Row
    text: str
    choices: tuple[str, ...]  # only the right one, where there is no list to choose from
    right: str

    def spaced(self, choice: str) -> str:
        """A choice as it follows the text. Chinese takes no space."""
        return choice if self.text[-1] >= "\u2e80" else f" {choice}"


def task_of(rows: list[Row]) -> str | None:
    """The task that the rows' columns, or the form of their answers, show."""
    record = rows[0].record
    if (matching_columns(record, OPTION_LIST) or len(_lettered(record)) > 2) and matching_columns(record, _GOLD):
        return "choice"
    if matching_columns(record, {"continuation"}):
        return "last-word"
    marked = sum(bool(re.search(r"#### *\S+$", row.expected or "")) for row in rows)
    return "number" if marked >= 0.9 * len(rows) else None


def as_questions(dataset: Dataset, task: str) -> list[Question]:
    """The rows are prompts. One that makes no question joins the dataset's unusable rows."""
    questions = []
    make: Callable[[Row], Question] = _last_word if task == "last-word" else _number
    if task == "choice":
        make = partial(_choice, _answer_format(dataset.rows))
    for row in dataset.rows:
        try:
            questions.append(make(row))
        except UserError as error:
            dataset.unusable.append(Unusable(row.place, str(error)))
    if not questions:
        raise UserError(
            f"No row is a question for --task {task}.\n{dataset.unusable[-1].place}: {dataset.unusable[-1].reason}"
        )
    return questions


def _lettered(record: Record) -> dict[str, object]:
    found = ((_LETTERED.fullmatch(normalize_name(column)), value) for column, value in record.items())
    return {letter[1].upper(): value for letter, value in found if letter}


def _labelled(record: Record) -> dict[str, str]:
    """The choices, by their own labels or else by letters."""
    listed = next((from_json(record[column], column) for column in matching_columns(record, OPTION_LIST)), None)
    match listed:
        case {"text": list(texts), "label": list(labels)}:
            listed = dict(zip(map(str, labels), texts, strict=False))
        case list():
            listed = dict(zip(ascii_uppercase, listed, strict=False))
        case None:
            listed = _lettered(record)
    if not isinstance(listed, dict) or len(given := {k: v for k, v in listed.items() if not is_blank(v)}) < 2:
        raise UserError("it needs two or more choices: a list, or columns A, B, C")
    return {label.upper(): as_text(text, "a choice").strip() for label, text in given.items()}


def _gold(record: Record) -> tuple[str, object]:
    """The gold answer's column, by its standard name, and its value."""
    return next(((name, record[column]) for name in _GOLD for column in matching_columns(record, {name})), ("", None))


def _gold_by_format(record: Record) -> dict[str, str | None]:
    """The choice that a row's answer names, under each answer format."""
    labelled, said = _labelled(record), str(_gold(record)[1]).strip()
    choices = list(labelled.values())
    numbered = {str(first): {str(n): text for n, text in enumerate(choices, first)}.get(said) for first in (0, 1)}
    return {"label": labelled.get(said.upper()), "text": said if said in choices else None} | numbered


def _answer_format(rows: list[Row]) -> str:
    """The answer format that fits most rows: `2` may be a label, a choice's text, or an index from 0 or from 1."""
    fits = dict.fromkeys(["label", "text", "0", "1"], 0)
    for row in rows:
        with suppress(UserError):
            for way, choice in _gold_by_format(row.record).items():
                fits[way] += choice is not None
    best = max(fits, key=fits.__getitem__)
    if best == "0" and fits["0"] == fits["1"] and _gold(rows[0].record)[0] not in ("gold", "label", "answer_index"):
        raise UserError(
            "The answers could count the choices from 0 or from 1. Give them as letters, or as the choices' text."
        )
    return best


def _choice(answer_format: str, row: Row) -> Question:
    if not (right := _gold_by_format(row.record)[answer_format]):
        raise UserError(f"its answer {reprlib.repr(_gold(row.record)[1])} does not name a choice as the other rows' do")
    choices = tuple(_labelled(row.record).values())
    text = plain_text(row.prompt).strip()
    if not re.search(r"(Answer:|答案[:：])$", text):
        text = f"{'' if text.startswith('Question:') else 'Question: '}{text}\nAnswer:"
    return Question(row, text, choices, right)


def _last_word(row: Row) -> Question:
    text = plain_text(row.prompt).rstrip()
    if columns := matching_columns(row.record, {"continuation"}):
        word = as_text(row.record[columns[0]], columns[0]).strip()
    elif row.expected:
        word = row.expected
    else:
        text, _, word = text.rpartition(" ")
    if not (text and word):
        raise UserError("it needs a passage and the word that ends it")
    return Question(row, text, (word,), word)


def _number(row: Row) -> Question:
    if not (row.expected and re.search(r"\d", row.expected)):
        raise UserError("its answer holds no number")
    return Question(row, row.prompt[-1]["content"], (row.expected,), row.expected)
