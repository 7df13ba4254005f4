"""The statistics of normalisers: moments that merge exactly, and clipping that keeps outliers out of them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Moments(NamedTuple):
    """The number of samples, and their mean and variance."""

    samples: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    @staticmethod
    def empty(shape: tuple[int, ...]) -> Moments:
        """Return the moments of no samples."""
        return Moments(np.zeros(()), np.zeros(shape), np.ones(shape))

    @staticmethod
    def of(samples: np.ndarray) -> Moments:
        """Compute the moments over the first axis."""
        if not len(samples):
            return Moments.empty(samples.shape[1:])
        return Moments(
            np.array(float(len(samples))), samples.mean(0, dtype=np.float64), samples.var(0, dtype=np.float64)
        )

    def merge(self, other: Moments) -> Moments:
        """Return the moments of both sets of samples together (Chan, Golub and LeVeque, 1979)."""
        if not other.samples:
            return self
        samples = self.samples + other.samples
        share, shift = other.samples / samples, other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * shift**2
        return Moments(samples, self.mean + share * shift, variance)


class ObservationMoments(NamedTuple):
    """`Moments`, and the mean absolute deviation from the mean, which tells how often a number is idle."""

    samples: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    deviation: np.ndarray

    @staticmethod
    def empty(shape: tuple[int, ...]) -> ObservationMoments:
        """Return the moments of no samples."""
        return ObservationMoments(*Moments.empty(shape), np.ones(shape))

    @staticmethod
    def of(samples: np.ndarray) -> ObservationMoments:
        """Compute the moments over the first axis."""
        if not len(samples):
            return ObservationMoments.empty(samples.shape[1:])
        moments = Moments.of(samples)
        return ObservationMoments(*moments, np.abs(samples - moments.mean).mean(0))

    def merge(self, other: ObservationMoments) -> ObservationMoments:
        """Return the moments of both sets together. The deviation has no exact rule, so it is estimated."""
        if not other.samples:
            return self
        both = Moments(*self[:3]).merge(Moments(*other[:3]))
        total = sum(one.samples * np.hypot(one.deviation, one.mean - both.mean) for one in (self, other))
        return ObservationMoments(*both, total / both.samples)


CLIP = 10.0
"""A standardised number is clipped to ± this, both for the model and for the statistics."""


def winsorized(samples: np.ndarray, centre: np.ndarray | None, spread: np.ndarray) -> np.ndarray:
    """Return `samples` [N, ...], clipped to `CLIP` times the `spread` around the `centre`.

    These are the mean and the standard deviation so far. Where they are not known yet, the samples' own
    median and `_bulk` serve. Clipped values still widen the spread if they make up more than 1 / CLIP² of
    the samples, so the statistics follow a real change of scale.
    """
    if not len(samples):
        return samples
    columns, spread = samples.reshape(len(samples), -1), spread.flatten()
    centre = np.median(columns, 0).astype(np.float64) if centre is None else centre.ravel()
    unknown = np.flatnonzero(spread == 0)
    deviations = np.abs(columns[:, unknown] - centre[unknown])
    for k in np.flatnonzero(deviations.any(0)):
        spread[unknown[k]] = _bulk(deviations[:, k])
    return columns.clip(centre - CLIP * spread, centre + CLIP * spread).reshape(samples.shape)


def _bulk(deviations: np.ndarray) -> float:
    """Return the largest deviation that is left without the top quarter, or in a large batch the top 1%.

    Zeros do not count, so that a number which is mostly idle is judged by the steps in which it is not.
    """
    ordered = np.sort(deviations[deviations > 0])
    left_out = max(min(len(ordered) // 4, 256), len(ordered) // 100)
    return ordered[-1 - left_out]
