"""For answers from documents: whether they hold the reference, and whether a question with none is declined."""

from collections.abc import Callable
from typing import Any

from tutelage.evals.results import Metric, Results, Score

MAX_WORDS = 30  # or an answer that recited every passage would be right
_NOTE = f"A right answer holds the reference's words, in at most {MAX_WORDS} words or twice the reference's."


def _among(results: Results, answerable: bool) -> Results:
    return results.subset(i for i, output in results.new.items() if output.values["answerable"] == answerable)


def _share(value: str, *, answerable: bool = True) -> Callable[[Results], Score | None]:
    def compute(results: Results) -> Score | None:
        rows = _among(results, answerable)
        return rows.accuracy(lambda output: output.values[value]) if rows.new else None

    return compute


def summary(results: Results) -> list[str]:
    sentences: list[str] = []
    for answerable, deed in (
        (True, "gives the answer to {} questions"),
        (False, "declines {} questions to which its passages hold no answer"),
    ):
        if score := _share("right", answerable=answerable)(results):
            total = len(_among(results, answerable).new)
            done = deed.format(f"{round(score.model.value * total):,} of {total:,}")
            before = score.against and f", where {results.against} manages {round(score.against.value * total):,}"
            sentences.append(f"{'It' if sentences else 'The model'} {done} ({score.model.value:.0%}){before or ''}.")
    return sentences


def _metric(name: str, title: str, compute: Callable[[Results], Score | None], **more: Any) -> Metric:
    return Metric(name, title, ".1%", ("documents",), compute, **more)


METRICS = [
    _metric(
        "grounded", "Right, or rightly declined", lambda r: r.accuracy(lambda out: out.values["right"]), priority=4
    ),
    _metric("holds_answer", "Gives the answer", _share("right"), note=lambda _: _NOTE),
    _metric("unanswerable_declined", "Declines if there is none", _share("right", answerable=False)),
    _metric("answerable_declined", "Declines if there is one", _share("declined"), sign=-1),
    _metric(
        "retrieved", "The answer was retrieved", lambda results: _share("retrieved")(results.versus({}, results.new))
    ),
]
