"""The evaluation that decides a promotion: is a model better on held-out feedback, and has it forgotten nothing?"""

from dataclasses import replace
from statistics import NormalDist

from tutelage.console import Reporter
from tutelage.data.rows import Row
from tutelage.data.split import by_prompt
from tutelage.evals.intervals import Estimate, Z
from tutelage.evals.metrics import METRICS
from tutelage.evals.preferences import run_preferences
from tutelage.evals.report import UNDECIDED, EvalReport
from tutelage.formats.hub import Model
from tutelage.options import EvalOptions

MIN_PROMPTS = 6  # of a kind of feedback, or half as many of each thumb: fewer can all agree by luck
MAX_DRIFT = 2.0  # nats a token; SFT on a narrow task stays under this
MAX_FORGETTING = 0.1  # allowed rise of the loss on earlier data: relative, or in nats if that loss is under 1


def undecided(model: str, against: str, reason: str) -> EvalReport:
    return EvalReport(model, against, "none", 0, ruling=UNDECIDED, reason=f"{reason} Collect more feedback.")


def evaluate_feedback(
    model: Model, held: list[Row], options: EvalOptions, reporter: Reporter, earlier: list[Row]
) -> EvalReport:
    results = run_preferences(model, rows := held + earlier, options, reporter)

    def of(kind: str, label: bool | None = None) -> list[int]:
        found = [i for i in results.new if i < len(held) and rows[i].kind == kind and rows[i].label is label]
        return found if len(by_prompt(rows, found)) >= MIN_PROMPTS / (1 if label is None else 2) else []

    subsets = {"corrections": of("answer"), "earlier": [i for i in results.new if i >= len(held)]}
    subsets |= {"agreement": of("ranking"), "thumbs": of("thumb", True) + of("thumb", False)}
    scores = {name: METRICS[name].compute(results.subset(indices)) for name, indices in subsets.items() if indices}
    report = EvalReport.of("feedback", results)
    metrics = report.metrics | {name: score for name, score in scores.items() if score}
    ruling, reason = decide(report := replace(report, rows=sum(i < len(held) for i in results.new), metrics=metrics))
    return replace(report, ruling=ruling, reason=reason)


def decide(report: EvalReport) -> tuple[str, str | None]:
    """Better means clearly better on one kind of feedback, clearly worse on none, and not too forgetful."""
    _, before, rise = report.earlier or (None, None, None)
    if report.drift and (report.drift.low or 0) > MAX_DRIFT:
        return "worse", f"Its answers to general prompts moved by over {MAX_DRIFT:g} nats a token. Lower --lr."
    if before and rise and (rise.low or 0) > MAX_FORGETTING * max(1, before.value):
        return "worse", "It has forgotten part of its earlier training. Lower --lr or --epochs."
    changes = [(s.change, METRICS[name].sign) for name, s in report.metrics.items() if name != "earlier" and s.change]
    if not changes:
        needed = f"{MIN_PROMPTS} held-out prompts with corrections or with comparisons, or half that with each thumb"
        return UNDECIDED, f"A verdict needs {needed}. Collect more feedback."
    if any(change.sign * good < 0 for change, good in changes):
        return "worse", None
    if any(_bonferroni(change, len(changes)).sign * good > 0 for change, good in changes):
        return "better", None
    among = f", among {len(changes)} kinds of feedback" * (len(changes) > 1)
    return UNDECIDED, f"A change of this size could be chance{among}. Collect more feedback."


def _bonferroni(change: Estimate, tests: int) -> Estimate:
    """A wider interval, so that testing several kinds of feedback gives no more false positives than testing one."""
    factor = NormalDist().inv_cdf(1 - 0.025 / tests) / Z
    return change.map(lambda bound: change.value + factor * (bound - change.value))
