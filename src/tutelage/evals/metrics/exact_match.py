"""How often the greedy answer is the row's. For labels and stock replies, that is the accuracy."""

from tutelage.evals.matching import CLOSED_SETS
from tutelage.evals.results import Metric, Results, Score


def exact_match(results: Results) -> Score | None:
    """Free text is seldom matched. But without the training rows, a file of stock replies can look like free text."""
    return None if results.kind == "free text" and results.training else results.share(results.is_right)


_KINDS = *CLOSED_SETS, "short answers", "JSON records", "free text"
METRICS = [Metric("exact", "Exact match", ".1%", _KINDS, exact_match, priority=4)]
