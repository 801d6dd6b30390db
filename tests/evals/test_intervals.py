import numpy as np
import pytest

from tutelage.evals.intervals import auc, clustered_proportion, paired_proportion_change, proportion, ratio


def test_wilsons_interval_has_its_textbook_values():
    assert (proportion([True] * 81 + [False] * 182).low, proportion([True] * 81 + [False] * 182).high) == pytest.approx(
        (0.2553, 0.3662), abs=1e-4
    )
    assert (proportion([False] * 20).low, proportion([False] * 20).high) == pytest.approx((0, 0.1611), abs=1e-4)


def test_equal_counts_give_students_interval():
    # Student's sleep data, whose paired interval is 0.700 to 2.460.
    estimate = ratio([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4], [1] * 10)
    assert (estimate.low, estimate.value, estimate.high) == pytest.approx((0.700, 1.58, 2.460), abs=2e-3)
    assert ratio([3.0], [2]).low is None


def test_intervals_cover_the_truth_95_times_in_100():
    chance, losses, shares = np.random.default_rng(0), [], []
    for _ in range(1500):
        counts = chance.integers(1, 30, 40)
        loss = ratio(counts * chance.normal(2, 1, 40), counts)
        before = chance.random(60) < 0.5
        change = paired_proportion_change(
            before.tolist(), (before ^ (chance.random(60) < np.where(before, 0.1, 0.3))).tolist()
        )
        losses.append(loss.low < 2 < loss.high)
        shares.append(change.low < 0.1 < change.high)
    assert 0.93 < np.mean(losses) < 0.97
    assert 0.93 < np.mean(shares) < 0.97


def test_shares_of_pairs_that_are_not_independent_cover_the_truth():
    chance, grouped, ordered = np.random.default_rng(0), [], []
    for _ in range(1500):
        grouped.append(clustered_proportion([chance.random(6) < chance.beta(0.5, 0.5) for _ in range(40)]))
        ordered.append(auc(chance.normal(size=45), chance.normal(size=15)))
    for estimates in grouped, ordered:
        assert 0.93 < np.mean([estimate.low < 0.5 < estimate.high for estimate in estimates]) < 0.98
    assert clustered_proportion([[1] * 6] * 20).low == proportion([True] * 20).low
