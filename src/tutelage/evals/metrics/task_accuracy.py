"""Accuracy on the tasks of `evals.tasks`."""

from tutelage.evals.results import Metric


def _accuracy(name: str, title: str, task: str, priority: int = 1) -> Metric:
    return Metric(name, title, ".1%", (task,), lambda results: results.accuracy(lambda out: out.values[name]), priority)


METRICS = [
    _accuracy("choice", "Right choice", "choice"),
    _accuracy("choice_by_length", "The same, by length", "choice", priority=0),
    _accuracy("last_word", "Last word", "last-word"),
    _accuracy("number", "Final number", "number"),
]
