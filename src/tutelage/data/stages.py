"""The kinds of row that commands ask for, and what to tell a user whose rows are of another."""

import shlex
from dataclasses import asdict, replace

from tutelage.data.columns import Layout
from tutelage.data.names import METADATA, RESPONSE, format_names, matching_columns, normalize_name
from tutelage.data.nested import reference_column
from tutelage.data.records import is_blank
from tutelage.data.rows import Kind, Row

ANSWERS: tuple[Kind, ...] = "answer", "text"
PROMPTS: tuple[Kind, ...] = ("prompt",)  # a row of any kind gives its prompt
TEXTS: tuple[Kind, ...] = ("text",)  # taken as they are, however long, even if they look like conversations
PURPOSES: dict[Kind, str] = {
    "answer": "an example answer, for `tutelage sft`",
    "text": "plain text, for `tutelage sft`",
    "ranking": "preference data (answers in order of merit), for `tutelage dpo` or `tutelage reward`",
    "thumb": "preference data (an answer labelled good or bad), for `tutelage kto`",
    "prompt": "a prompt with no answer, for `tutelage grpo` or `tutelage ppo`",
}


def wrong_kind_reason(row: Row, layout: Layout) -> str:
    """Why a stage does not take a row, and what would."""
    reason = f"this is {PURPOSES[row.kind]}"
    if row.kind == "prompt" and not layout.response and (spare := _spare_columns(row, layout)):
        is_clear = len(spare) == 1 and (spare[0] == reference_column(row.record) or matching_columns(spare, RESPONSE))
        response = spare[0] if is_clear else "COLUMN"
        answered = replace(layout, messages=(), prompt=layout.prompt or layout.messages, response=(response,))
        holder = spare[0] if len(spare) == 1 else f"one of {format_names(spare)}"
        return f"{reason}. If {holder} holds the answer, name it, as in {columns_option(answered)}"
    if row.kind == "thumb":
        return f"{reason}. To use every answer whatever its label, pass {columns_option(replace(layout, label=()))}"
    if row.kind == "ranking" and layout.response:
        return f"{reason}. If each list is one answer, pass {columns_option(layout)}"
    return reason


def columns_option(layout: Layout) -> str:
    """The `--columns` that asks for exactly this layout."""
    parts = ",".join(f"{part}={'+'.join(columns)}" for part, columns in asdict(layout).items() if columns)
    return f"--columns {shlex.quote(parts)}"


def _spare_columns(row: Row, layout: Layout) -> list[str]:
    """The unused columns that might hold a prompt's answer."""
    if column := reference_column(row.record):
        return [column]
    if layout.text or not layout.columns <= row.record.keys():  # --columns would name a converted record's columns
        return []
    unused = [
        column for column in row.record if column not in layout.columns and normalize_name(column) not in METADATA
    ]
    return matching_columns(unused, RESPONSE) or [column for column in unused if not is_blank(row.record[column])]
