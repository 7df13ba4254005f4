"""The statistics of a report, against naive versions from Agarwal et al. (2021)."""

import itertools

import numpy as np
import pytest
from scipy.stats import mannwhitneyu, trim_mean

from parl_agents.tools import aggregates

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.lognormal(-0.5, 1, (3, 3)).round(1), RANDOM.lognormal(-0.8, 1, (3, 3)).round(1)
"""Tasks by runs."""
NAIVE = {
    "IQM": lambda scores: trim_mean(scores.reshape(*scores.shape[:-2], -1), 0.25, axis=-1),
    "median": lambda scores: np.median(scores.mean(-1), -1),
    "mean": lambda scores: scores.mean((-1, -2)),
    "optimality gap": lambda scores: 1 - np.minimum(scores, 1).mean((-1, -2)),
}


def every_resample(scores):
    """All 27³ stratified resamples, which give the exact bootstrap distribution."""
    return np.array(list(itertools.product(*(itertools.product(runs, repeat=3) for runs in scores))))


def assert_interval(estimate, distribution):
    assert np.percentile(distribution, 1.5) - 1e-9 <= estimate.low <= np.percentile(distribution, 3.5) + 1e-9
    assert (
        np.percentile(distribution, 96.5) - 1e-9 <= estimate.high <= np.percentile(distribution, 98.5) + 1e-9
    )


@pytest.mark.parametrize("name", NAIVE)
def test_an_aggregate_and_its_interval(name):
    estimate = aggregates.aggregate(list(X))[name]
    assert estimate.value == pytest.approx(NAIVE[name](X))
    assert_interval(estimate, NAIVE[name](every_resample(X)))
    assert estimate == aggregates.aggregate(list(X))[name]


def test_a_profile_counts_the_runs_strictly_above_each_threshold():
    thresholds = np.sort(X, axis=None)
    shares = aggregates.profile(list(X), thresholds)
    assert shares.value == pytest.approx([(one < X).mean() for one in thresholds])
    middle = aggregates.Estimate(*(part[4] for part in shares))
    assert_interval(middle, (every_resample(X) > thresholds[4]).mean((1, 2)))


def test_the_probability_of_improvement_is_the_mean_of_mann_whitneys_statistic():
    xs, ys = np.vstack([X[:2], [1, 2, 2]]), np.vstack([Y[:2], [2, 2, 0]])
    estimate = aggregates.improvement(list(xs), list(ys))
    assert estimate.value == pytest.approx(mannwhitneyu(xs, ys, axis=1).statistic.mean() / 9)
    x, y = every_resample(xs)[..., None], RANDOM.permutation(every_resample(ys))[..., None, :]
    assert_interval(estimate, ((x > y) + (x == y) / 2).mean((1, 2, 3)))


def test_a_task_with_more_runs_has_no_more_weight():
    found = aggregates.aggregate([np.zeros(2), np.ones(10)])
    assert [one.value for one in found.values()] == pytest.approx([0.5] * 4)


def test_a_curve_ignores_outliers_and_one_run_has_no_interval():
    runs = np.array([[-100, 1, 2, 3, 4, 5, 6, 1000.0], [8, 7, 6, 5, 4, 3, 2, 1]]).T
    middle, low, high = aggregates.interquartile(runs)
    assert middle == pytest.approx([3.5, 4.5]) and all(low < middle) and all(middle < high)
    assert np.isnan(aggregates.interquartile(runs[:1]).low).all()
