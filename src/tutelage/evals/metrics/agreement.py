"""How often the preferred answer has the higher implicit reward, log p_new - log p_old (Rafailov et al., 2023)."""

from functools import partial

from tutelage.evals.intervals import auc, clustered_proportion
from tutelage.evals.metrics.pair_accuracy import pair_wins
from tutelage.evals.results import Metric, Results, Score, over_chance

NOTE = "Agreement is how often, of two answers, the one that people preferred gained more likelihood."


def _log_ratios(results: Results, i: int) -> list[float]:
    return [sum(new) - sum(old) for new, old in zip(results.new[i].logprobs, results.old[i].logprobs, strict=False)]


def thumbs(results: Results) -> Score | None:
    """Every answer with a thumb up is paired with every one with a thumb down."""
    up, down = ([_log_ratios(results, i)[0] for i in results.new if results.rows[i].label is b] for b in (True, False))
    return over_chance(auc(up, down)) if up and down else None


def agreement(results: Results) -> Score | None:
    if not (ranked := [i for i in results.new if results.rows[i].ranked]):
        return thumbs(results)
    return over_chance(clustered_proportion(pair_wins(results.subset(ranked), partial(_log_ratios, results))))


METRICS = [
    Metric("agreement", "Agreement", ".1%", ("preferences",), agreement, priority=1, note=lambda _: NOTE),
    Metric("thumbs", "Agreement with thumbs", ".1%", (), thumbs, note=lambda _: NOTE),
]
