"""The accuracy of cheap rivals on labels and stock replies. In each score, `against` is the rival."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from tutelage.data.task_kind import final_answer
from tutelage.evals.matching import CLOSED_SETS
from tutelage.evals.results import Metric, Outputs, Results, Score
from tutelage.evals.rivals import tfidf_answers


def _giving(answered: Results, answers: list[str]) -> Outputs:
    pairs = zip(answered.new.items(), answers, strict=True)
    return {i: replace(output, written={"content": answer}) for (i, output), answer in pairs}


def commonest(answered: Results) -> Outputs:
    """Without the training rows it is the commonest in the test, which can only flatter the rival."""
    counts = Counter(filter(None, map(final_answer, answered.training or answered.rows)))
    return _giving(answered, [max(counts, key=counts.__getitem__, default="")] * len(answered.new))


def tfidf(answered: Results) -> Outputs:
    rows = [answered.rows[i] for i in answered.new]
    return _giving(answered, tfidf_answers(answered.training, rows)) if answered.training else {}


def _rival(name: str, title: str, predict: Callable[[Results], Outputs]) -> Metric:
    def compute(results: Results) -> Score | None:
        theirs = predict(answered := results.answered())
        return results.versus(theirs, answered.new).share(results.is_right) if theirs else None

    return Metric(name, title, ".1%", CLOSED_SETS, compute, rival=True)


METRICS = [
    _rival("commonest", "Always the commonest answer", commonest),
    _rival("tfidf", "A TF-IDF classifier", tfidf),
    _rival("few_shot", "Examples in the prompt", lambda answered: answered.old_probes.get("few-shot", {})),
]
