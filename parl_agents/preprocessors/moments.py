"""A mean and a variance that can be merged exactly."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Moments(NamedTuple):
    samples: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    @staticmethod
    def empty(shape: tuple[int, ...]) -> Moments:
        """Of no samples: standardising by them changes nothing."""
        return Moments(np.zeros(()), np.zeros(shape), np.ones(shape))

    @staticmethod
    def of(samples: np.ndarray) -> Moments:
        """Over the first axis."""
        if not len(samples):
            return Moments.empty(samples.shape[1:])
        return Moments(
            np.array(float(len(samples))), samples.mean(0, dtype=np.float64), samples.var(0, dtype=np.float64)
        )

    def merge(self, other: Moments) -> Moments:
        """Of both sets of samples together (Chan, Golub and LeVeque, 1979)."""
        if not other.samples:
            return self
        samples = self.samples + other.samples
        share, shift = other.samples / samples, other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * shift**2
        return Moments(samples, self.mean + share * shift, variance)
