"""`tutelage audit`: the rows of a data set that are probably wrong, the most suspect first."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tutelage.console import Reporter, count
from tutelage.data import flaws
from tutelage.data.account import announce
from tutelage.data.flaws import Flaw, Flaws
from tutelage.data.output import writer_for
from tutelage.data.reader import read
from tutelage.data.records import Record
from tutelage.data.rows import Row, Unusable
from tutelage.data.task_kind import final_answer, task_kind
from tutelage.errors import UserError
from tutelage.evals.mislabels import MIN_ROWS, judge_labels
from tutelage.evals.rivals import prompt_text
from tutelage.formats.files import atomic_write, check_free
from tutelage.options import AuditOptions, EvalOptions

MIN_CHANCE = 0.1  # that a label is wrong, for its row to be listed
UNLIKELY_SHARE = 0.05  # of the rows, which a model lists
COLUMNS = "place", "problem", "reason", "suggestion"


@dataclass(frozen=True)
class Audit:
    out: Path
    rows: int
    findings: list[Record]  # as they are in the file: `COLUMNS`, and then the row's own

    def __str__(self) -> str:
        if not self.findings:
            return f"Found nothing wrong in {count(self.rows, 'row')}."
        problems = Counter(name for finding in self.findings for name in finding["problem"].split(", "))
        lines = [f"To check: {len(self.findings):,} of {count(self.rows, 'row')}."]
        lines += [f"{times:>7,} {name}" for name, times in problems.most_common()]
        lines += ["", "The most suspect:", *(f"  {row['place']}: {row['reason']}" for row in self.findings[:5])]
        return "\n".join([*lines, "", f"The list is in {self.out}."])


def audit(data: Sequence[str | Path], options: AuditOptions, reporter: Reporter) -> Audit:
    write = writer_for(out := Path(options.out).expanduser())
    check_free(out, options.overwrite, data)
    dataset = announce(read(data, (), reporter, **options.reading), reporter)
    found = defaultdict(list)
    for i, flaw in _flaws(dataset.rows, options, reporter):
        found[i].append(flaw)
    listed: list[tuple[Row | Unusable, list[Flaw]]] = [(dataset.rows[i], found[i]) for i in sorted(found)]
    listed += [(row, [Flaw(1, "unusable", f"Training leaves it out: {row.reason}.")]) for row in dataset.unusable]
    findings = [_finding(*each) for each in sorted(listed, key=lambda each: -max(each[1]).suspicion)]
    with atomic_write(out) as partial:
        write(partial, findings)
    return Audit(out, len(dataset.rows) + len(dataset.unusable), findings)


def _finding(row: Row | Unusable, found: list[Flaw]) -> Record:
    _, problems, reasons, suggestions = zip(*sorted(found, reverse=True), strict=True)
    cells = row.place, ", ".join(dict.fromkeys(problems)), " ".join(reasons), next(filter(None, suggestions), "")
    finding = dict(zip(COLUMNS, cells, strict=True))
    for name, value in (row.record or {}).items():
        while name in finding:
            name = f"your_{name}"
        finding[name] = value
    return finding


def _flaws(rows: list[Row], options: AuditOptions, reporter: Reporter) -> Flaws:
    answers, groups = list(map(flaws.answer_text, rows)), flaws.same_prompts(rows)
    distinct = [rows[i] for i in set(flaws.originals(groups, answers).values()) if rows[i].kind == "answer"]
    if is_closed := bool(distinct) and _is_closed(distinct):
        meant = flaws.misspellings(answers)
        for i, answer in enumerate(answers):
            if answer in meant:
                yield i, Flaw(0.9, "misspelt", f'Other rows spell it "{meant[answer]}".', meant[answer])
        answers = [meant.get(answer, answer) for answer in answers]
    original = flaws.originals(groups, answers)
    for i, first in original.items():
        if i != first:
            yield i, Flaw(0, "repeated", f"It repeats {rows[first].place}.")
    yield from flaws.contradictions(rows, groups, original)
    yield from flaws.record_flaws(rows)
    if is_closed:  # a row's copies would vouch for it, so only the first is judged
        labels = {i: answers[i] for i in sorted(set(original.values())) if rows[i].kind == "answer"}
        wrong = dict(_mislabelled(rows, labels, reporter))
        yield from ((i, wrong[first]) for i, first in original.items() if first in wrong)
    if options.model:
        yield from _unlikely(rows, options.model, options, reporter)


def _is_closed(rows: list[Row]) -> bool:
    """Whether the answers are labels or stock replies. Odd spellings, which are being looked for, do not count."""
    answers = Counter(map(final_answer, rows))
    shared = [row for row in rows if answers[final_answer(row)] > 1]
    return len(shared) >= len(rows) / 2 and task_kind(shared) in ("labels", "stock replies")


def _mislabelled(rows: list[Row], labels: Mapping[int, str], reporter: Reporter) -> Flaws:
    indices, counts = list(labels), Counter(labels.values())
    rare_is_odd = sum(n for n in counts.values() if n < MIN_ROWS) <= len(labels) / 10
    judged = []
    with reporter.progress("Checking labels", len(indices)) as show:
        for block in judge_labels([prompt_text(rows[i]) for i in indices], list(labels.values())):
            judged += block
            show(len(judged), "")
    if rest := len(indices) - len(judged):
        reporter.say(f"Labels not checked: {count(rest, 'row')}. They are too few, or their wording is no guide.")
    for at, chance, best in judged:
        i, label = indices[at], labels[indices[at]]
        if counts[label] < MIN_ROWS and rare_is_odd:
            reason = f'"{label}" has only {count(counts[label], "row")}, too few to learn from or to check.'
            yield i, Flaw(0.3, "rare label", reason, best)
        elif chance >= MIN_CHANCE and best != label:
            word = "probably" if chance >= 0.5 else "possibly"
            yield i, Flaw(chance, "mislabelled", f'It is {word} not "{label}": rows like it have "{best}".', best)


def _unlikely(rows: list[Row], model: str, options: AuditOptions, reporter: Reporter) -> Flaws:
    """The rows whose answers have the highest loss per token."""
    from tutelage.engine.llm import LLM
    from tutelage.evals.runner import loglikelihood

    if not (indices := [i for i, row in enumerate(rows) if row.kind in ("answer", "text")]):
        raise UserError("--model needs rows with example answers, or plain text. Leave it out.")
    settings = EvalOptions(device=options.device)
    outputs = loglikelihood(llm := LLM(model, settings, reporter), [rows[i] for i in indices], settings)
    losses = {indices[at]: -np.concatenate(output.logprobs).mean() for at, output in outputs.items()}
    median, worst = np.median(list(losses.values())), sorted(losses, key=lambda i: -losses[i])
    for i in worst[: max(1, round(UNLIKELY_SHARE * len(worst)))]:
        reason = f"{llm.name} finds the answer unlikely: a loss of {losses[i]:.2f}, where the median is {median:.2f}."
        yield i, Flaw(0.1 + 0.1 * losses[i] / losses[worst[0]], "unlikely", reason)
