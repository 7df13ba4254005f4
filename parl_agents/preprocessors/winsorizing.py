"""Keeps wild readings out of a normaliser's statistics, and leaves all other values as they are."""

from __future__ import annotations

import numpy as np

GAP = 10.0
"""A value is wild if it lies this many times as far from the centre as every value that is not."""


def winsorized(samples: np.ndarray, centre: np.ndarray | None, spread: np.ndarray) -> np.ndarray:
    """`samples` [N, ...] with each wild value moved in to the edge of the rest, or to `GAP` spreads.

    `centre` and `spread` are the mean and the standard deviation so far. Without a centre, the samples'
    median serves, and where the spread is 0, the median of their deviations that are not 0.

    A heavy tail has no gap, so it counts in full. Values beyond a gap still widen the spread if they make
    up more than 1 / GAP² of the samples, so that the statistics follow a real change of scale.
    """
    if not len(samples):
        return samples
    shape = samples.shape
    samples, spread = samples.reshape(len(samples), -1).astype(np.float64), spread.ravel()
    centre = np.median(samples, 0) if centre is None else centre.ravel()
    deviations = np.abs(samples - centre)
    if len(wide := np.flatnonzero(deviations.max(0) > GAP * spread)):
        limit = _limit(deviations[:, wide], spread[wide])
        samples[:, wide] = samples[:, wide].clip(centre[wide] - limit, centre[wide] + limit)
    return samples.reshape(shape)


def _limit(deviations: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """For each column, how far from the centre a value may count."""
    if (unknown := spread == 0).any():
        spread[unknown] = np.nanmedian(np.where(deviations > 0, deviations, np.nan)[:, unknown], 0)
    reach = spread
    while ((further := (deviations * (deviations <= GAP * reach)).max(0)) > reach).any():
        reach = np.maximum(reach, further)
    return np.maximum(reach, GAP * spread)
