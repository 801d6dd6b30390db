"""How often a reward model orders two answers as people did."""

from collections.abc import Callable
from itertools import combinations

from tutelage.evals.intervals import clustered_proportion, ratio, wins
from tutelage.evals.results import Metric, Results, Score


def pair_wins(results: Results, scores: Callable[[int], list[float]]) -> list[list[float]]:
    """For each prompt, whether each pair of its ranked answers is in order by `scores(row index)`."""
    return [[wins(*pair) for i in group for pair in combinations(scores(i), 2)] for group in results.groups()]


def pair_accuracy(results: Results) -> Score:
    new, old = pair_wins(results, lambda i: results.new[i].scores), pair_wins(results, lambda i: results.old[i].scores)
    change = ratio([sum(a) - sum(b) for a, b in zip(new, old, strict=True)], list(map(len, new)))
    return Score(clustered_proportion(new), clustered_proportion(old), change)


METRICS = [Metric("accuracy", "Accuracy", ".1%", ("reward_model",), pair_accuracy, priority=1)]
