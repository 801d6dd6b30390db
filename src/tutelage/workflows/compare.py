"""`tutelage compare`: runs side by side, by their stored verdicts or on the same new rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tutelage.console import SILENT, Reporter, count
from tutelage.data.reader import read
from tutelage.data.split import prompt_key
from tutelage.errors import UserError
from tutelage.evals.metrics import METRICS
from tutelage.evals.report import EvalReport
from tutelage.formats.record import Record, read_record
from tutelage.methods.stages import GRPO, PPO, REWARD, STAGES, SUPERVISED
from tutelage.options import CompareOptions, EvalOptions, flag
from tutelage.workflows.evaluate import evaluate
from tutelage.workflows.replay import replay_rows

_NO_EFFECT = "out", "overwrite", "resume", "save_every", "keep", "tensorboard", "eval_data"
_TRACEABLE = *SUPERVISED, REWARD, GRPO, PPO  # stages whose training rows can be read again
CELL = 36  # characters of an option's value


@dataclass(frozen=True)
class Comparison:
    """Each list has an item for each run."""

    runs: list[str]
    options: dict[str, list[Any]]  # those that differ
    verdicts: list[EvalReport | None]
    notes: list[str]
    best: str | None = None  # only on new rows
    clearly: bool = False  # whether it beats the runner-up by more than chance

    def __str__(self) -> str:
        table = [["", *self.runs], *([name, *map(_cell, values)] for name, values in self.options.items())]
        table.append(["Rows", *(f"{verdict.rows:,}" if verdict else "-" for verdict in self.verdicts)])
        for name, metric in METRICS.items():
            scores = [verdict and verdict.metrics.get(name) for verdict in self.verdicts]
            if any(shown := [score and (score.against if metric.rival else score.model) for score in scores]):
                table.append(
                    [metric.title, *("{} ({})".format(*own.cells(metric.format)) if own else "-" for own in shown)]
                )
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n".join([*lines, "", "In brackets are 95% intervals.", *self.notes])

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"verdicts": [verdict and verdict.as_json() for verdict in self.verdicts]}


def compare(runs: Sequence[str | Path], options: CompareOptions, reporter: Reporter) -> Comparison:
    if not (records := {str(run): read_record(Path(run).expanduser()) for run in runs}):
        raise UserError("No run was given. Name the folders of some, such as desk-1 desk-2.")
    differing = _differing(list(records.values()))
    if options.data:
        return _on_new_rows(Comparison(list(records), differing, [], []), records, options.data, options, reporter)
    verdicts, notes, by_rows = [], [], dict[str, list[str]]()
    for run, record in records.items():
        if not record:
            raise UserError(f"{run} is not the folder of a run. To compare other models too, add --data.")
        verdicts.append(
            verdict := EvalReport.from_json({"samples": []} | raw) if (raw := record.get("verdict")) else None
        )
        if verdict:
            by_rows.setdefault(_held_out(record, verdict), []).append(run)
        else:
            notes.append(f"{run} {'has no verdict' if record['finished'] else 'is not finished'}.")
    if len(by_rows) > 1:
        sets = "; ".join(", ".join(same) for same in by_rows.values())
        notes.append(f"The held-out rows differ ({sets}), so the figures are not comparable. Add --data with new rows.")
    if "--model" in differing and any(verdict and verdict.loss for verdict in verdicts):
        notes.append("Losses are per token, so they compare only between models that share a tokenizer.")
    return Comparison(list(records), differing, verdicts, notes)


def _differing(records: list[Record]) -> dict[str, list[Any]]:
    """An option that a run's stage or version does not have is no difference."""
    settings: list[dict[str, Any]] = []
    for record in records:
        own = {"stage": record.get("stage")}
        for key in "data", "eval_data":  # a file that was edited between runs has one name and two hashes
            files = [f"{Path(path).name}@{digest[:6]}" for path, digest in record.get(key, {}).items()]
            own[key.replace("_", " ")] = " ".join(files) or None
        given = record.get("options", {})
        settings.append(own | {flag(name): value for name, value in given.items() if name not in _NO_EFFECT})
    names = dict.fromkeys(name for own in settings for name in own)
    differing = [name for name in names if len({repr(own[name]) for own in settings if name in own}) > 1]
    return {name: [own.get(name) for own in settings] for name in differing}


def _cell(value: object) -> str:
    text = "-" if value is None else f"{value:.3g}" if isinstance(value, float) else " ".join(str(value).split())
    return text if len(text) <= CELL else f"{text[:12]}...{text[15 - CELL :]}"


def _held_out(record: Record, verdict: EvalReport) -> str:
    """All that decides which rows a run held out. The seed does not, if it took the whole of --eval-data."""
    options, files = record["options"], record["eval_data"] or record["data"]
    seed = None if record["eval_data"] and options["eval_rows"] is None else options["seed"]
    return repr([*files.values(), seed, verdict.rows, options["columns"], options["sheet"]])


def _on_new_rows(
    result: Comparison, records: dict[str, Record], data: str | Path, options: CompareOptions, reporter: Reporter
) -> Comparison:
    notes, seen = [], set[str]()
    for run, record in records.items():
        trained, _ = replay_rows(str(Path(run).expanduser()), SILENT, _TRACEABLE)
        seen.update(map(prompt_key, trained))
        if record.get("data") and not (trained and STAGES.get(record["stage"]) in _TRACEABLE):
            notes.append(f"The training rows of {run} cannot all be read again, so it may have seen some of these.")
    rows = read([data], **options.reading).rows
    if (known := sum(prompt_key(row) in seen for row in rows)) == len(rows):
        raise UserError(f"The runs were trained on every row of {data}. Give rows that none of them has seen.")
    if known:
        notes.append(f"Left out: {count(known, 'row')} whose prompt a run was trained on.")

    def measure(run: str, against: str | None = None) -> EvalReport:
        settings = {name: value for name, value in vars(options).items() if name != "data"}
        return evaluate(run, [data], EvalOptions(against=against, **settings), reporter, seen)

    # Agreement with preferences is measured from a common start. A reward model needs none.
    first = next(iter(records.values()))
    is_moved = rows[0].kind in ("ranking", "thumb") and STAGES.get(first.get("stage", "")) is not REWARD
    verdicts = {run: measure(run, first.get("options", {}).get("model") if is_moved else None) for run in records}
    result = replace(result, verdicts=list(verdicts.values()), notes=notes)
    shared = [m for m in METRICS.values() if m.priority and all(m.name in own.metrics for own in verdicts.values())]
    if len({verdict.rows for verdict in verdicts.values()}) > 1:
        notes.append("Some rows are too long for some of the models, so the table's rows differ.")
    if len(verdicts) < 2 or not shared:
        return result
    shared.sort(key=lambda metric: -metric.priority)
    best, second, *_ = sorted(
        verdicts, key=lambda r: [-m.sign * verdicts[r].metrics[m.name].model.value for m in shared]
    )
    metric, change = shared[0], measure(best, second).metrics[shared[0].name].change
    if change and change.value * metric.sign < 0:  # only the paired losses compare across tokenizers
        best, second, change = second, best, measure(second, best).metrics[metric.name].change
    assert change
    gap = "{} ({})".format(*change.cells("+" + metric.format))
    clearly = change.sign == metric.sign
    how = f"{best} is clearly the best" if clearly else f"No run is clearly the best. {best} leads"
    notes.append(f"{how}: {metric.title.lower()} is {gap} against {second}, the runner-up, row for row.")
    return replace(result, best=best, clearly=clearly)
