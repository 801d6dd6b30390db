"""Estimates with 95% intervals."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

Z = 1.959964


@dataclass(frozen=True)
class Estimate:
    """The bounds are None where there is too little data for an interval."""

    value: float
    low: float | None
    high: float | None

    @property
    def sign(self) -> int:
        """1 or -1 if the interval lies on one side of zero, else 0."""
        return 0 if self.low is None or self.high is None else (self.low > 0) - (self.high < 0)

    def map(self, increasing: Callable[[float], float]) -> "Estimate":
        low, high = (None if bound is None else increasing(bound) for bound in (self.low, self.high))
        return Estimate(increasing(self.value), low, high)

    def cells(self, form: str) -> list[str]:
        """The value and the interval, as text."""
        interval = "too few rows" if self.low is None else f"{self.low:{form}} to {self.high:{form}}"
        return [format(self.value, form), interval]


def ratio(sums: Sequence[float], counts: Sequence[float]) -> Estimate:
    """sum(sums) / sum(counts), such as a loss for each token, where only the pairs are independent, not the tokens.

    Given the differences between two models' sums on the same rows, it is the paired interval.
    """
    value, n = sum(sums) / sum(counts), len(sums)
    if n < 2:
        return Estimate(value, None, None)
    residuals = np.asarray(sums) - value * np.asarray(counts)
    margin = _student_t(n - 1) * float(residuals.std(ddof=1)) * math.sqrt(n) / sum(counts)
    return Estimate(value, value - margin, value + margin)


def proportion(hits: Sequence[bool]) -> Estimate:
    return _wilson(sum(hits) / len(hits), len(hits))


def wins(first: float, second: float) -> float:
    return 0.5 if first == second else float(first > second)


def clustered_proportion(groups: Sequence[Sequence[float]]) -> Estimate:
    """The mean of wins (1), ties (1/2) and losses (0), where only the groups are independent."""
    sums, counts = np.array([sum(group) for group in groups]), np.array([len(group) for group in groups])
    value = float(sums.sum() / counts.sum())
    variance = ((sums - value * counts) ** 2).sum() / counts.sum() ** 2
    return _wilson(value, min(counts.sum(), value * (1 - value) / variance) if variance else len(groups))


def auc(higher: Sequence[float], lower: Sequence[float]) -> Estimate:
    """How often one of `higher` beats one of `lower`: the area under the ROC curve, with DeLong's variance."""
    wins = (np.sign(np.subtract.outer(higher, lower)) + 1) / 2
    value, variance = float(wins.mean()), wins.mean(1).var() / len(higher) + wins.mean(0).var() / len(lower)
    fewer = min(wins.shape)
    return _wilson(value, min(3 * fewer, value * (1 - value) / variance) if variance else fewer)


def _wilson(value: float, n: float) -> Estimate:
    """Wilson's score interval, for an effective sample size of n. Unlike the normal one, it holds at 0% and 100%."""
    centre = (value * n + Z**2 / 2) / (n + Z**2)
    margin = Z * math.sqrt(n * value * (1 - value) + Z**2 / 4) / (n + Z**2)
    return Estimate(value, max(0.0, float(centre - margin)), min(1.0, float(centre + margin)))


def paired_proportion_change(before: Sequence[bool], after: Sequence[bool]) -> Estimate:
    """The paired interval of Agresti and Min, which adds half a row to each of the four outcomes."""
    won = sum(new and not old for old, new in zip(before, after, strict=True))
    lost = sum(old and not new for old, new in zip(before, after, strict=True))
    n, value = len(before) + 2, (won - lost) / len(before)
    centre, margin = (won - lost) / n, Z * math.sqrt(won + lost + 1 - (won - lost) ** 2 / n) / n
    return Estimate(value, max(-1.0, centre - margin), min(1.0, centre + margin))


def _student_t(degrees: int) -> float:
    """The 97.5% quantile, to about three figures."""
    return (12.706, 4.303, 3.182, 2.776)[degrees - 1] if degrees < 5 else Z + 2.372 / degrees + 3.35 / degrees**2
