"""Which stages take which kinds of row."""

import shlex
from dataclasses import asdict, replace

from tutelage.data.columns import Layout
from tutelage.data.names import METADATA, RESPONSE, format_names, matching_columns, normalize_name
from tutelage.data.nested import reference_column
from tutelage.data.records import is_blank
from tutelage.data.rows import Kind, Row

STAGES: dict[Kind, tuple[str, ...]] = {
    "answer": ("sft",),
    "text": ("sft",),
    "ranking": ("dpo", "reward"),
    "thumb": ("kto",),
    "prompt": ("grpo", "ppo"),
}
_OTHER_READERS: dict[str, Kind] = {"answer": "prompt", "pretrain": "text"}
_NAMES: dict[Kind, str] = {
    "answer": "an example answer",
    "text": "plain text",
    "ranking": "preference data (answers in order of merit)",
    "thumb": "preference data (an answer labelled good or bad)",
    "prompt": "a prompt with no answer",
}


def accepted_kinds(stage: str | None, present: set[Kind]) -> set[Kind]:
    """With no stage every kind is taken, except that a prompt among answered rows is missing its answer."""
    if stage is None:
        return present - {"prompt"} or present
    return {kind for kind, stages in STAGES.items() if stage in stages or _OTHER_READERS.get(stage) == kind}


def purpose(kind: Kind) -> str:
    return f"{_NAMES[kind]}, for {' or '.join(f'`tutelage {stage}`' for stage in STAGES[kind])}"


def wrong_kind_reason(row: Row, layout: Layout) -> str:
    """Why a stage does not take a row, and what would."""
    reason = f"this is {purpose(row.kind)}"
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
