"""Moments merge exactly."""

import numpy as np

from parl_agents.preprocessors.moments import Moments


def test_merged_moments_are_those_of_all_samples():
    samples = 1e6 + np.random.randn(100, 3)
    merged = Moments.empty((3,))
    for part in np.split(samples, [1, 40, 41]):
        merged = merged.merge(Moments.of(part))
    np.testing.assert_allclose(merged.mean, samples.mean(0), rtol=1e-12)
    np.testing.assert_allclose(merged.variance, samples.var(0), rtol=1e-8)
