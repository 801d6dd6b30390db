"""The result of an evaluation, as data and as a table. The manual calls it the verdict."""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from tutelage.console import count
from tutelage.evals.intervals import Estimate
from tutelage.evals.metrics import METRICS
from tutelage.evals.results import Results, Sample, Score

SAMPLES = 8  # rows that are shown with their answers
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

    @classmethod
    def of(cls, task: str, results: Results) -> Self:
        """Compute every metric of a task."""
        metrics = {name: score for name, m in METRICS.items() if task in m.tasks and (score := m.compute(results))}
        samples = list(results.samples().values())[:SAMPLES]
        return cls(results.model, results.against, results.quant, len(results.new), samples, metrics, results.drift)

    def __getattr__(self, name: str) -> Score | None:
        if name not in METRICS:
            raise AttributeError(name)
        return self.metrics.get(name)

    @property
    def outcome(self) -> str | None:
        if self.ruling or self.against is None:
            return self.ruling
        changes = ((METRICS[name], score.change.sign) for name, score in self.metrics.items() if score.change)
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
        return f"{self.model} is {self.outcome} {than} {self.against} {basis}."

    def table(self) -> list[list[str]]:
        """A heading row, then a row for each metric."""
        side_by_side = self.against is not None and not self.accuracy  # a reward model's baseline is no "before"
        rows = [["", *(["before", "after", "change"] if side_by_side else ["value"]), "95% interval"]]
        for name, (model, against, change) in self.metrics.items():
            title, form = METRICS[name].title, METRICS[name].format
            if not (against and change):
                rows.append([title, *["", ""] * side_by_side, *model.cells(form)])
            elif side_by_side:
                rows.append([title, format(against.value, form), format(model.value, form), *change.cells("+" + form)])
            else:
                rows += [[title, *model.cells(form)], [self.against or "", *against.cells(form)]]
                rows.append(["Difference", *change.cells("+" + form)])
        return rows + ([["Drift", "", "", *self.drift.cells(".3f")]] if self.drift else [])

    def notes(self) -> list[str]:
        notes = [self.reason] if self.reason else []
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
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table]
        return "\n".join([self.headline, "", *lines, *([""] if self.notes() else []), *self.notes()])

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
        return replace(report, drift=drift, samples=[Sample(**sample) for sample in raw["samples"]])
