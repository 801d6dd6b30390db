"""A metric's input, the models' outputs for each row, and its output, a score with 95% intervals."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from tutelage.data.rows import Row
from tutelage.data.split import by_prompt
from tutelage.errors import UserError
from tutelage.evals.intervals import Estimate, clustered_proportion, paired_proportion_change, proportion, ratio
from tutelage.evals.matching import AnswerKind, is_right
from tutelage.text.messages import Message


class Score(NamedTuple):
    """The model's value and, in a comparison, the baseline's and the paired difference."""

    model: Estimate
    against: Estimate | None = None
    change: Estimate | None = None


def over_chance(rate: Estimate) -> Score:
    """For a rate that would be a half if the two models were the same."""
    return Score(rate, Estimate(0.5, None, None), rate.map(lambda value: value - 0.5))


@dataclass(frozen=True)
class Sample:
    prompt: str
    expected: str
    answer: str
    against: str | None = None  # the baseline's answer


@dataclass
class Output:
    """One model's output for one row."""

    logprobs: list[list[float]] = field(default_factory=list)  # of each token of each of the row's answers
    sample: Sample | None = None  # if the model wrote an answer
    values: dict[str, float] = field(default_factory=dict)  # whatever else was measured, such as a reward
    scores: list[float] = field(default_factory=list)  # a reward model's, for each of the row's answers
    expected: Message = field(default_factory=dict)  # the row's turn and the model's, where `sample` shows those
    written: Message = field(default_factory=dict)


Outputs = dict[int, Output]  # by the row's index. A row that the model cannot take is missing.
Details = dict[str, list[dict[str, str | int | float]]]  # tables, by title, that may quote rows. A float is a share.


@dataclass
class Results:
    """`new` is the evaluated model's outputs, and `old` the baseline's if there is one. They cover the same rows."""

    rows: Sequence[Row]
    model: str
    quant: str
    new: Outputs
    against: str | None = None
    old: Outputs = field(default_factory=dict)
    drift: Estimate | None = None
    kind: AnswerKind | None = None  # of the answers, where the models wrote their own to compare with the rows'
    training: Sequence[Row] = ()  # the rows that the model was tuned on, if they are known
    decline: str | None = None  # what it was taught to answer outside its subject
    new_probes: dict[str, Outputs] = field(default_factory=dict)  # outputs for the further questions of `probes`
    old_probes: dict[str, Outputs] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.against is not None:
            self.new = {i: output for i, output in self.new.items() if i in self.old}
            if not self.new:
                raise UserError("No row is usable by both models, so they cannot be compared.")

    def subset(self, indices: Iterable[int]) -> Self:
        return replace(self, new={i: self.new[i] for i in indices})

    def answered(self) -> Self:
        """The rows to which both models wrote an answer."""
        both = {i: output for i, output in self.new.items() if output.written and self.old.get(i, output).written}
        return self.versus(self.old, both)

    def probe(self, name: str) -> Self:
        return self.versus(self.old_probes.get(name, {}), self.new_probes.get(name, {}))

    def versus(self, old: Outputs, new: Outputs) -> Self:
        """Other outputs in the place of these. Unlike the rows, they may have nothing in common."""
        return replace(self, new={i: new[i] for i in new if i in old or not old}, old=old, against=None)

    def is_right(self, output: Output) -> bool:
        return is_right(self.kind, output.expected, output.written)

    def groups(self) -> list[list[int]]:
        """The rows' indices by prompt. Intervals count only these groups as independent."""
        return by_prompt(list(self.rows), self.new)

    def mean(self, total: Callable[[Output], float], weight: Callable[[Output], float] = lambda _: 1) -> Score:
        """sum(total) / sum(weight). Both models get the new one's weights, so losses compare across tokenizers."""
        groups = self.groups()
        weights = [sum(weight(self.new[i]) for i in group) for group in groups]
        sides = self.new, self.old or self.new
        new, old = ([sum(total(side[i]) for i in group) for group in groups] for side in sides)
        changes = [after - before for before, after in zip(old, new, strict=True)]
        return Score(*(ratio(sums, weights) for sums in ([new, old, changes] if self.old else [new])))

    def accuracy(self, is_right: Callable[[Output], object]) -> Score:
        new, old = ([bool(is_right(side[i])) for i in self.new] for side in (self.new, self.old or self.new))
        compared = (proportion(old), paired_proportion_change(old, new)) if self.old else ()
        return Score(proportion(new), *compared)

    def share(self, has: Callable[[Output], object], among: Callable[[Output], object] = bool) -> Score | None:
        """The share of the written answers that have some property, or None if there are none."""
        chosen = [i for i, output in self.answered().new.items() if among(output)]
        return self.subset(chosen).accuracy(has) if chosen else None

    def rate(self, counts: Callable[[Output], tuple[float, float]]) -> Score:
        """sum(hits) / sum(tries) where the models differ in their tries, as for precision."""

        def influences(side: Outputs) -> list[float]:
            """The delta method: a value for each group, whose mean is the rate and whose variance gives its error."""
            sums = np.array([np.sum([counts(side[i]) for i in group], axis=0) for group in self.groups()])
            hits, tries = sums.T / (sums[:, 1].mean() or 1)
            return (hits.mean() + hits - hits.mean() * tries).tolist()

        def mean(values: list[float], least: float = 0.0) -> Estimate:
            return ratio(values, [1] * len(values)).map(lambda value: min(1.0, max(least, value)))

        new, old = influences(self.new), influences(self.old or self.new)
        changes = [after - before for before, after in zip(old, new, strict=True)]
        return Score(mean(new), mean(old), mean(changes, -1.0)) if self.old else Score(mean(new))

    def win_rate(self, result: Callable[[int], float]) -> Score:
        """`result` is 1 for a row that the model wins, 1/2 for a tie and 0 for a loss."""
        return over_chance(clustered_proportion([list(map(result, group)) for group in self.groups()]))

    def samples(self) -> dict[int, Sample]:
        """The rows that both models answered, with both answers."""
        pairs = ((i, output.sample, self.old.get(i, output).sample) for i, output in self.new.items())
        return {i: replace(new, against=old.answer if self.old else None) for i, new, old in pairs if new and old}


@dataclass(frozen=True)
class Metric:
    name: str  # its attribute on an EvalReport, and its key in JSON
    title: str
    format: str
    tasks: tuple[str, ...]  # the evaluations, or the kinds of answer, that report it
    compute: Callable[[Results], Score | None]  # None if it does not apply to these rows
    priority: int = 0  # of the metrics that differ clearly, the highest decides the outcome; 0 never does
    sign: int = 1  # -1 if lower is better
    note: Callable[[Score], str] | None = None
    details: Callable[[Results], Details] | None = None
    rival: bool = False  # whether the score's `against` is a cheap rival, and not the baseline


def precision_and_recall(
    what: str, right: Counter[str], expected: Counter[str], written: Counter[str]
) -> list[dict[str, str | int | float]]:
    """A table of each class or field, with the lowest F1 first."""
    f1 = {name: 2 * right[name] / (expected[name] + written[name]) for name in expected}
    return [
        {
            what: name,
            "expected": expected[name],
            "precision": right[name] / (written[name] or 1),
            "recall": right[name] / expected[name],
            "F1": f1[name],
        }
        for name in sorted(f1, key=f1.__getitem__)
    ]
