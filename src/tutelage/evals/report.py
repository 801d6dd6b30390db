"""The result of an evaluation, as data and as a table. The manual calls it the verdict."""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from tutelage.console import count
from tutelage.evals.intervals import Estimate
from tutelage.evals.metrics import METRICS
from tutelage.evals.results import Details, Results, Sample, Score
from tutelage.evals.summary import MOSTLY, summarize

SAMPLES = 8  # rows that are shown with their answers
QUOTING = "samples", "mistakes", "details"  # the fields that quote rows
DETAIL_ROWS, CELL_WIDTH = 5, 44  # on a terminal
UNDECIDED = "not enough evidence"
_DRIFT_LEVELS = (0.1, "barely changed"), (0.5, "changed somewhat"), (float("inf"), "changed a lot")


@dataclass(frozen=True)
class EvalReport:
    """Each metric is also an attribute, such as `report.loss`, which is None if it was not measured."""

    model: str
    against: str | None
    quant: str
    rows: int
    samples: list[Sample] = field(default_factory=list)
    metrics: dict[str, Score] = field(default_factory=dict)
    drift: Estimate | None = None  # KL(against || model) on general prompts, in nats per token
    trained_loss: float | None = None  # of the model in the trainer, before it was merged and quantized
    ruling: str | None = None  # the outcome, where a stricter rule than the usual one decides it
    reason: str | None = None
    task: str | None = None  # the kind of answers, such as "labels"
    summary: list[str] = field(default_factory=list)
    mistakes: list[Sample] = field(default_factory=list)  # every written answer that is not the row's
    details: Details = field(default_factory=dict)

    @classmethod
    def of(cls, task: str, results: Results) -> Self:
        """Compute every metric of a task."""
        wanted = [m for m in METRICS.values() if task in m.tasks or results.kind in m.tasks]
        metrics, samples = {m.name: score for m in wanted if (score := m.compute(results))}, results.samples()
        tables = (m.details(results) for m in wanted if m.details and m.name in metrics)
        return cls(
            *(results.model, results.against, results.quant, len(results.new)),
            samples=list(samples.values())[:SAMPLES],
            metrics=metrics,
            drift=results.drift,
            task=results.kind,
            summary=summarize(results, metrics),
            mistakes=[samples[i] for i, output in results.answered().new.items() if not results.is_right(output)],
            details={title: rows for each in tables for title, rows in each.items() if rows},
        )

    def without_rows(self) -> Self:
        return replace(self, samples=[], mistakes=[], details={})

    def __getattr__(self, name: str) -> Score | None:
        if name not in METRICS:
            raise AttributeError(name)
        return self.metrics.get(name)

    @property
    def outcome(self) -> str | None:
        if self.ruling or self.against is None:
            return self.ruling
        changes = [(METRICS[name], score.change.sign) for name, score in self.metrics.items() if score.change]
        changes = [(m, sign) for m, sign in changes if self.task in m.tasks] or changes  # answers outrank likelihoods
        _, sign = max(((m.priority, m.sign * sign) for m, sign in changes if m.priority and sign), default=(0, 0))
        return {1: "better", -1: "worse", 0: "not clearly different"}[sign]

    @property
    def headline(self) -> str:
        basis = f"on {count(self.rows, 'row')}, {'unquantized' if self.quant == 'none' else 'in ' + self.quant}"
        if self.outcome is None:
            return f"{self.model} {basis}."
        if self.outcome == UNDECIDED:
            basis = f" {basis}" if self.rows else ""
            return f"There is {UNDECIDED} that {self.model} is better than {self.against}{basis}."
        than = "from" if self.outcome.endswith("different") else "than"
        right = self.task != "free text" and self.summary and (self.exact or self.right_arguments)
        but = ", but is still mostly wrong" if self.outcome == "better" and right and right.model.value < MOSTLY else ""
        return f"{self.model} is {self.outcome} {than} {self.against} {basis}{but}."

    def table(self) -> list[list[str]]:
        """A heading row, then a row for each metric."""
        side_by_side = self.against is not None and not self.accuracy  # a reward model's baseline is no "before"
        rows = [["", *(["before", "after", "change"] if side_by_side else ["value"]), "95% interval"]]
        for name, (model, against, change) in self.metrics.items():
            title, form = METRICS[name].title, METRICS[name].format
            if METRICS[name].rival:
                continue
            if not (against and change):
                rows.append([title, *["", ""] * side_by_side, *model.cells(form)])
            elif side_by_side:
                rows.append([title, format(against.value, form), format(model.value, form), *change.cells("+" + form)])
            else:
                rows += [[title, *model.cells(form)], [self.against or "", *against.cells(form)]]
                rows.append(["Difference", *change.cells("+" + form)])
        return rows + ([["Drift", "", "", *self.drift.cells(".3f")]] if self.drift else [])

    def rivals_table(self) -> list[list[str]]:
        rows = [
            [METRICS[name].title, f"{theirs.value:.1%}", f"{ours.value:.1%}", *lead.cells("+.1%")]
            for name, (ours, theirs, lead) in self.metrics.items()
            if METRICS[name].rival and theirs and lead
        ]
        return rows and [["Cheap rival", "its accuracy", "the model's", "lead", "95% interval"], *rows]

    def detail_tables(self) -> dict[str, list[list[str]]]:
        def cell(value: str | float) -> str:
            return f"{value:.0%}" if isinstance(value, float) else str(value)

        return {
            title: [list(rows[0]), *(list(map(cell, row.values())) for row in rows)]
            for title, rows in self.details.items()
        }

    def text_columns(self, title: str) -> int:
        """How many of a detail table's first columns hold text, and not numbers."""
        return sum(isinstance(value, str) for value in self.details[title][0].values())

    def notes(self) -> list[str]:
        notes = [self.reason] if self.reason else []
        if self.task and self.loss and self.loss.change and self.loss.change.sign < 0 and self.outcome != "better":
            notes.append("The loss is lower, but the written answers decide, and they are not clearly better.")
        notes += dict.fromkeys(note(score) for name, score in self.metrics.items() if (note := METRICS[name].note))
        if self.drift:
            level = next(words for limit, words in _DRIFT_LEVELS if self.drift.value < limit)
            notes.append(f"Drift is the KL divergence on general prompts, in nats a token: those answers {level}.")
        if self.loss and (trained := self.trained_loss) is not None:
            moved = self.loss.model.value - trained
            notes.append(f"Merging and quantizing moved the loss by {moved:+.3f}, from {trained:.3f} as trained.")
        return notes

    def __str__(self) -> str:
        if len(table := self.table()) == 1:
            return "\n".join([self.headline, *self.notes()])
        parts = self.summary, [self.headline], _aligned(table), _aligned(self.rivals_table()), self.notes()
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def in_detail(self) -> str:
        """With the top of each table that quotes rows, which `str` leaves out."""

        def cut(text: str) -> str:
            line = " ".join(text.split())
            return line if len(line) <= CELL_WIDTH else line[: CELL_WIDTH - 3] + "..."

        tables = {title: [list(map(cut, row)) for row in rows] for title, rows in self.detail_tables().items()}
        tops = {title: _aligned(rows[: DETAIL_ROWS + 1], self.text_columns(title)) for title, rows in tables.items()}
        return "\n\n".join([str(self), *("\n".join([f"{title}:", *lines]) for title, lines in tops.items())])

    def as_json(self) -> dict[str, Any]:
        raw = asdict(self)
        scores = {name: score._asdict() for name, score in raw.pop("metrics").items()}
        return {"outcome": self.outcome} | raw | dict.fromkeys(METRICS) | scores

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> Self:
        metrics = {
            name: Score(**{side: part and Estimate(**part) for side, part in raw[name].items()})
            for name in METRICS
            if raw.get(name)
        }
        report = cls(**{f.name: raw[f.name] for f in fields(cls) if f.name in raw}, metrics=metrics)
        drift = raw["drift"] and Estimate(**raw["drift"])
        samples, mistakes = ([Sample(**sample) for sample in raw.get(key, ())] for key in ("samples", "mistakes"))
        return replace(report, drift=drift, samples=samples, mistakes=mistakes)


def _aligned(table: list[list[str]], texts: int = 1) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    cells = ([*map(str.ljust, row[:texts], widths), *map(str.rjust, row[texts:], widths[texts:])] for row in table)
    return ["   ".join(row) for row in cells]
