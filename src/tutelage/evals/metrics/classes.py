"""For labels and stock replies: invented answers, each class's precision and recall, and the commonest confusions."""

from collections import Counter

from tutelage.data.task_kind import final_answer
from tutelage.evals.matching import CLOSED_SETS, as_text
from tutelage.evals.results import Details, Metric, Results, Score, precision_and_recall

CONFUSIONS = 10


def invented(results: Results) -> Score | None:
    known = {*map(final_answer, [*results.rows, *results.training]), results.decline}
    return results.share(lambda output: as_text(output.written) not in known)


def details(results: Results) -> Details:
    pairs = [(sample.expected, sample.answer) for sample in results.samples().values()]
    right = Counter(expected for expected, answer in pairs if expected == answer)
    wrong = Counter(pair for pair in pairs if pair[0] != pair[1]).most_common(CONFUSIONS)
    expected, written = Counter(pair[0] for pair in pairs), Counter(pair[1] for pair in pairs)
    return {
        "Commonest confusions": [{"expected": a, "answered": b, "rows": times} for (a, b), times in wrong],
        "Classes, weakest first": precision_and_recall("class", right, expected, written),
    }


METRICS = [Metric("invented", "Invented answers", ".1%", CLOSED_SETS, invented, sign=-1, details=details)]
