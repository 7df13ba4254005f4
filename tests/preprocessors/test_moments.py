"""Moments merge exactly."""

import numpy as np
import pytest

from parl_agents.preprocessors.moments import Moments, ObservationMoments


def test_merged_moments_are_those_of_all_samples():
    samples = 1e6 + np.random.randn(100, 3)
    merged = Moments.empty((3,))
    for part in np.split(samples, [1, 40, 41]):
        merged = merged.merge(Moments.of(part))
    np.testing.assert_allclose(merged.mean, samples.mean(0), rtol=1e-12)
    np.testing.assert_allclose(merged.variance, samples.var(0), rtol=1e-8)


@pytest.mark.parametrize("size", [1, 16, 4096])
def test_the_merged_deviation_is_near_that_of_all_samples(size):
    random = np.random.default_rng(0)
    drifting = np.linspace(0, 5, 4096) + 0.1 * random.normal(size=4096)
    samples = np.stack([random.normal(size=4096), drifting, random.random(4096) < 0.02], 1)
    merged = ObservationMoments.empty((3,))
    for part in samples.reshape(-1, size, 3):
        merged = merged.merge(ObservationMoments.of(part))
    np.testing.assert_allclose(merged.variance, samples.var(0))
    np.testing.assert_allclose(merged.deviation, np.abs(samples - samples.mean(0)).mean(0), rtol=0.5)
