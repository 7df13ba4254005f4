"""Statistics over runs and tasks, with stratified bootstrap intervals (Agarwal et al., 2021).

A resample is a row of weights, which say how often each run was drawn. So each statistic is a weighted one,
and is computed for all resamples at once. Every task has the same weight, however many runs it has.

Means over episodes get Student's interval instead, since the bootstrap's is too narrow for a few of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

STATISTICS = ("IQM", "median", "mean", "optimality gap")
_RESAMPLES, _PAIR_RESAMPLES, _CURVE_RESAMPLES = 10_000, 2_000, 1_000

Scores = Sequence[np.ndarray]
"""For each task, the scores of one method's runs."""


class Estimate(NamedTuple):
    """A statistic and its 95% interval, whose ends are NaN without a second run or episode."""

    value: Any
    low: Any
    high: Any


def aggregate(scores: Scores) -> dict[str, Estimate]:
    """Return the interquartile mean, the median and the mean over tasks, and the optimality gap."""
    by_task = _resample(scores, _RESAMPLES)
    pooled, weights = np.concatenate(scores), np.hstack(by_task) / len(scores)
    means = np.stack([shares @ runs for shares, runs in zip(by_task, scores, strict=True)], axis=1)
    gap = weights @ np.maximum(1 - pooled, 0)
    found = _interquartile_mean(pooled, weights), np.median(means, axis=1), means.mean(axis=1), gap
    return {name: _estimate(values, scores) for name, values in zip(STATISTICS, found, strict=True)}


def profile(scores: Scores, thresholds: np.ndarray) -> Estimate:
    """Return the share of runs whose score is above each threshold."""
    weights = np.hstack(_resample(scores, _PAIR_RESAMPLES)) / len(scores)
    return _estimate(weights @ (np.concatenate(scores)[:, None] > thresholds), scores)


def improvement(xs: Scores, ys: Scores) -> Estimate:
    """Return the probability that a run of `xs` beats one of `ys` on a random task. A tie counts half."""
    x_weights, y_weights = _resample(xs, _PAIR_RESAMPLES), _resample(ys, _PAIR_RESAMPLES, seed=1)
    by_task = [
        ((of_x @ ((np.sign(x[:, None] - y) + 1) / 2)) * of_y).sum(axis=1)
        for x, y, of_x, of_y in zip(xs, ys, x_weights, y_weights, strict=True)
    ]
    return _estimate(np.mean(by_task, axis=0), xs, ys)


def interquartile(runs: np.ndarray) -> Estimate:
    """Return the interquartile mean over the first axis, which holds the runs of one task."""
    [weights] = _resample([runs], _CURVE_RESAMPLES)
    return _estimate(_interquartile_mean(runs.T, weights), [runs])


def mean(values: np.ndarray, others: np.ndarray | None = None) -> Estimate:
    """Return the mean with Student's interval, or less that of independent `others`, with Welch's."""
    samples = [values] if others is None else [values, -others]
    value, sizes = sum(float(one.mean()) for one in samples), np.array(list(map(len, samples)))
    if sizes.min() < 2:
        return Estimate(value, np.nan, np.nan)
    variances = np.array([one.var(ddof=1) for one in samples]) / sizes
    if not (total := variances.sum()):
        return Estimate(value, value, value)
    half = _student_quantile(1 / np.sum((variances / total) ** 2 / (sizes - 1))) * float(np.sqrt(total))
    return Estimate(value, value - half, value + half)


def _student_quantile(freedom: float) -> float:
    """Return the 97.5% quantile. With t = √freedom · tan θ, the density of θ is cos θ ^ (freedom - 1)."""
    edges = np.linspace(0, min(np.pi / 2, 10 / np.sqrt(freedom)), 2001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:])))


def _resample(scores: Scores, count: int, seed: int = 0) -> list[np.ndarray]:
    """Return each task's weights, of shape [1 + count, runs]. The first row is the sample itself."""
    random = np.random.default_rng(seed)
    return [
        np.vstack([np.ones(runs), random.multinomial(runs, np.full(runs, 1 / runs), count)]) / runs
        for runs in map(len, scores)
    ]


def _interquartile_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Average the last axis without its lowest and highest quarter, which is rounded down to whole runs."""
    cut = values.shape[-1] // 4 / values.shape[-1]
    ends = weights[:, values.argsort()].cumsum(axis=-1).clip(cut, 1 - cut)
    kept, ordered = np.diff(ends, prepend=cut), np.sort(values)
    return (kept * ordered).sum(axis=-1) / (1 - 2 * cut)


def _estimate(values: np.ndarray, *samples: Scores) -> Estimate:
    ends = np.percentile(values[1:], [2.5, 97.5], axis=0)
    can_vary = all(max(map(len, scores)) > 1 for scores in samples)
    return Estimate(values[0], *(ends if can_vary else ends * np.nan))
