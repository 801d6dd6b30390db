"""Feedback as JSONL, in the conversational formats that our stages and TRL both read."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tutelage.console import Reporter, count
from tutelage.data.preferences import is_text_answer
from tutelage.data.rows import Row
from tutelage.errors import UserError
from tutelage.feedback.entries import Entries, Entry
from tutelage.feedback.training_rows import corrected, example, is_trainable, majority_votes, pair, thumb
from tutelage.feedback.workspace import Workspace
from tutelage.formats.files import check_free, write_text
from tutelage.options import ExportFeedbackOptions


def _for_sft(entry: Entry) -> Iterator[Row]:
    answer = corrected(entry) or (entry.answer if entry.rating == "up" else None)
    if answer and is_trainable(answer) and (is_text_answer(answer) or "tool_calls" in answer):
        yield example(entry, answer)


def _for_dpo(entry: Entry) -> Iterator[Row]:
    yield from pair(entry, entry.answer, entry.loser)
    yield from pair(entry, corrected(entry), entry.answer)


def _for_kto(entry: Entry) -> Iterator[Row]:
    if not entry.tie:
        yield from thumb(entry, entry.answer, entry.liked or entry.rejected is not None)
        yield from thumb(entry, corrected(entry), True)
        yield from thumb(entry, entry.rejected, False)


def _settled(rows: list[Row]) -> list[Row]:
    """Thumbs follow the majority, so that no answer is both good and bad."""
    thumbs = majority_votes(row for row in rows if row.kind == "thumb")
    return [row for row in rows if row.kind != "thumb"] + [row for same in thumbs for row in same]


_ROWS = {"sft": _for_sft, "dpo": _for_dpo, "kto": _for_kto}
_FITS = {"sft": "correction", "dpo": "rejected"}  # a stage is the default if all but ties have this field


def export(options: ExportFeedbackOptions, reporter: Reporter) -> Path:
    out, entries = Path(options.out).expanduser(), Entries(Workspace(options.workspace)).required()
    if out.suffix.lower() != ".jsonl":
        raise UserError(f"Feedback is exported as JSON lines. Name the file {out.stem or 'feedback'}.jsonl.")
    fitting = (name for name, part in _FITS.items() if all(getattr(entry, part) or entry.tie for entry in entries))
    stage: str = next(fitting, "kto") if options.stage is None else options.stage
    found = {name: _settled([row for entry in entries for row in rows(entry)]) for name, rows in _ROWS.items()}
    sizes = {name: len(rows) for name, rows in found.items()}
    others = "".join(f" --stage {name} gives {size:,}." for name, size in sizes.items() if size and name != stage)
    if not sizes[stage]:
        raise UserError(f"None of this feedback makes a row for `tutelage {stage}`.{others}")
    check_free(out, options.overwrite or (out.is_file() and lines_of(entries) >= set(out.read_bytes().splitlines())))
    write_text(out, "".join(f"{_line(row)}\n" for row in found[stage]))
    used = len({row.place for row in found[stage]})
    reporter.say(
        f"{count(sizes[stage], 'row')} for `tutelage {stage}`, from {used:,} of {len(entries):,} entries.{others}"
    )
    return out


def lines_of(entries: list[Entry]) -> set[bytes]:
    """Every line that an export of these entries can have, for any stage."""
    return {_line(row).encode() for rows in _ROWS.values() for entry in entries for row in rows(entry)}


def _line(row: Row) -> str:
    return json.dumps(_record(row), ensure_ascii=False)


def _record(row: Row) -> dict[str, Any]:
    record: dict[str, Any] = {"prompt": row.prompt} | ({"tools": row.tools} if row.tools else {})
    if not row.ranked:
        return record | {"completion": row.messages[-1:]} | ({} if row.label is None else {"label": row.label})
    return record | {
        side: [row.turn(text) | ({"finish_reason": "length"} if text in row.unfinished else {})]
        for side, text in zip(("chosen", "rejected"), row.ranked, strict=True)
    }
