"""How a supervised job would read a file: its first cells, the columns' meanings, and the rows that come of them."""

from dataclasses import asdict
from pathlib import Path

from tutelage.data.columns import find_layout, header_names, parse_column_map
from tutelage.data.file_types import OLE, ZIP
from tutelage.data.files import read_bytes, read_source
from tutelage.data.reader import read
from tutelage.data.records import cell_text
from tutelage.data.rows import Row
from tutelage.data.task_kind import task_kind
from tutelage.data.workbooks import tabs_of
from tutelage.errors import UserError
from tutelage.evals.matching import as_text
from tutelage.methods.stages import SFT
from tutelage.server.exchange import Json
from tutelage.server.jobs.request import CommandOptions

SHOWN_ROWS, SHOWN_UNUSABLE, SHOWN_COLUMNS, SHOWN_CHARACTERS = 4, 50, 200, 400


def preview(path: Path, filename: str, options: CommandOptions) -> Json:
    """A file that cannot be used gives its `problem`, beside as much as could be read. `filename` is the user's."""

    def shown(text: str) -> str:
        """A JSON string cannot hold the surrogates that stand for undecodable bytes."""
        text = text.replace(path.name, filename).encode(errors="replace").decode()
        return text if len(text) <= SHOWN_CHARACTERS else text[:SHOWN_CHARACTERS] + "…"

    def example(row: Row) -> list[Json]:
        turns = row.messages or [{"role": "text", "content": row.text}]
        return [{"role": turn["role"], "content": shown(as_text(turn))} for turn in turns]

    found: Json = {"sheets": [], "columns": [], "rows": 0, "task": None, "examples": [], "notes": [], "problem": None}
    found |= {"unusable_rows": 0, "unusable": []}
    try:
        data, choice = read_bytes(path), parse_column_map(options.columns)
        found["sheets"] = _sheets(data)
        source = read_source(path.name, data, header_names(choice), options.sheet, None)
        names, records = source.columns(), [record for _, record in source.records]
        try:
            parts = asdict(find_layout(names, records, choice, for_prompts=False)) if records else {}
        except UserError:  # `read` gives the reason, unless it knows the file as another tool's format
            parts = {}
        for name in names[:SHOWN_COLUMNS]:
            values = (record.get(name) for record in records[:SHOWN_ROWS])
            cells = ["" if value is None else shown(cell_text(value)) for value in values]
            part = next((part for part, columns in parts.items() if name in columns), None)
            found["columns"].append({"name": shown(name), "part": part, "cells": cells})
        dataset = read([path], SFT.kinds, columns=options.columns, sheet=options.sheet)
    except UserError as error:
        return found | {"problem": shown(str(error))}
    return found | {
        "rows": len(dataset.rows),
        "task": task_kind(dataset.rows),
        "examples": list(map(example, dataset.rows[:SHOWN_ROWS])),
        "notes": list(map(shown, dataset.understood)),
        "unusable_rows": len(dataset.unusable),
        "unusable": [shown(f"{row.place}: {row.reason}") for row in dataset.unusable[:SHOWN_UNUSABLE]],
    }


def _sheets(data: bytes) -> list[str]:
    try:
        return [tab.title for tab in tabs_of(data) if tab.visible] if data.startswith((ZIP, OLE)) else []
    except Exception:  # the parsers raise errors of every type for a damaged file, which `read_source` explains
        return []
