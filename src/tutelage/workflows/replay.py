"""What a model was trained on before, found by following run.json from model to model."""

from collections.abc import Container
from pathlib import Path
from typing import Any

from tutelage.console import SILENT, Reporter
from tutelage.data.reader import read
from tutelage.data.rows import Row
from tutelage.errors import UserError
from tutelage.formats.record import read_record
from tutelage.methods.stages import STAGES, SUPERVISED, Stage
from tutelage.options import TrainOptions
from tutelage.train.plan import choose_rows

_SPLIT_OPTIONS = "out", "columns", "sheet", "encoding", "seed", "max_rows", "eval_rows"


def replay_rows(
    model: str, reporter: Reporter = SILENT, stages: Container[Stage] = SUPERVISED
) -> tuple[list[Row], list[Row]]:
    """The rows that earlier runs of these stages trained on, and those that they held out."""
    trained: list[Row] = []
    held: list[Row] = []
    seen = {""}
    while model not in seen and (record := read_record(Path(model))):
        seen.add(model)
        if STAGES.get(record["stage"]) in stages and not record.get("reads_documents"):  # whose data is no rows
            options = TrainOptions(**{name: record["options"][name] for name in _SPLIT_OPTIONS})
            if rows := _rows_if_unchanged(record, "data", options, reporter):
                given = _rows_if_unchanged(record, "eval_data", options, reporter) if record["eval_data"] else None
                split = choose_rows(rows, given, options, reporter)
                trained, held = trained + split[0], held + split[1]
        model = next(iter(record["models"]), "")  # the one that the run started from
    return trained, held


def _rows_if_unchanged(record: dict[str, Any], key: str, options: TrainOptions, reporter: Reporter) -> list[Row]:
    try:
        dataset = read(list(record[key]), STAGES[record["stage"]].kinds, reporter, **options.reading)
        if dataset.hashes == record[key]:
            return dataset.rows
    except UserError:
        pass
    reporter.say(f"Not used, because it has moved or changed since the model was trained: {', '.join(record[key])}")
    return []
