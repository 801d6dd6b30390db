"""For JSON records and tool calls: valid JSON, and micro-averaged precision, recall and F1 over field-value pairs."""

from collections import Counter
from collections.abc import Callable

from tutelage.evals.matching import fields, record
from tutelage.evals.results import Details, Metric, Output, Results, Score, precision_and_recall

_KINDS = "JSON records", "tool calls"


def valid(results: Results) -> Score | None:
    return results.share(
        lambda out: record(out.written) is not None, among=lambda out: record(out.expected) is not None
    )


def _right_pairs(over: Callable[[int, int], float]) -> Callable[[Results], Score | None]:
    """`over` gives the denominator from the numbers of pairs expected and written."""

    def counts(output: Output) -> tuple[float, float]:
        expected, written = fields(output.expected), fields(output.written)
        return (expected & written).total(), over(expected.total(), written.total())

    def compute(results: Results) -> Score | None:
        answered = results.answered()
        return answered.rate(counts) if any(fields(output.expected) for output in answered.new.values()) else None

    return compute


def details(results: Results) -> Details:
    pairs = [(fields(output.expected), fields(output.written)) for output in results.answered().new.values()]
    sides = zip(*((expected & written, expected, written) for expected, written in pairs), strict=True)
    by_path = (Counter(path for each in side for path, _ in each.elements()) for side in sides)
    return {"Fields, weakest first": precision_and_recall("field", *by_path)}


METRICS = [
    Metric("valid", "Valid JSON", ".1%", ("JSON records",), valid),
    Metric("field_precision", "Field precision", ".1%", _KINDS, _right_pairs(lambda _, written: written)),
    Metric("field_recall", "Field recall", ".1%", _KINDS, _right_pairs(lambda expected, _: expected)),
    Metric("field_f1", "Field F1", ".1%", _KINDS, _right_pairs(lambda a, b: (a + b) / 2), priority=3, details=details),
]
