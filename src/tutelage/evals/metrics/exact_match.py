"""How often the greedy answer equals the row's, for data whose answers are labels or stock replies."""

from collections import Counter
from collections.abc import Sequence

from tutelage.data.rows import Row
from tutelage.evals.results import Metric, Results, Score

SHORT_WORDS, SHORT_BYTES = 8, 60  # the longest answer that counts as a label


def expected_answer(row: Row) -> str:
    """The row's last answer, or "" if that is a tool call or is not trained on."""
    if len(row.messages) < 2 or "tool_calls" in row.messages[-1] or not row.messages[-1].get("weight", 1):
        return ""
    return row.messages[-1]["content"].strip()


def can_be_matched(rows: Sequence[Row]) -> bool:
    """Whether nearly all answers are short, or most are shared by several rows."""
    counts = Counter(filter(None, map(expected_answer, rows)))
    short = [a for a in counts.elements() if len(a.encode()) <= SHORT_BYTES and len(a.split()) <= SHORT_WORDS]
    return sum(n for n in counts.values() if n > 1) > len(rows) / 2 or len(short) >= 0.9 * len(rows)


def exact_match(results: Results) -> Score | None:
    if not (can_be_matched(results.rows) and (answered := results.samples())):
        return None
    return results.subset(answered).accuracy(lambda out: out.sample and out.sample.answer == out.sample.expected)


METRICS = [Metric("exact", "Exact match", ".1%", ("answers",), exact_match, priority=2)]
