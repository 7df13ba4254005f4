"""Rewards on a scale that suits learning."""

from __future__ import annotations

import numpy as np

from parl_agents.preprocessors.moments import Moments

RETURN = "return"
"""The path of its moments, beside those of the observations."""
_CLIP = 10.0
_TYPICAL_RETURN = 3.0
"""Well above what an untrained critic gives."""


class RewardScaler:
    """Divides rewards by the standard deviation of the running discounted return G, and clips them.

    If `invariant`, it divides by E[G²] / E[|G|] instead. That is the size of the returns that are not
    zero, however rare or alike they are, so it needs neither a floor nor clipping.
    """

    def __init__(self, gamma: float, invariant: bool = False) -> None:
        self._gamma, self._is_invariant = gamma, invariant
        self.moments = Moments.empty(())
        self.returns = np.zeros(1)
        """Of each open episode of the actor that this scaler measures."""

    def __call__(self, reward: np.ndarray) -> np.ndarray:
        mean, variance = float(self.moments.mean), float(self.moments.variance)
        if self._is_invariant:
            return reward * (_TYPICAL_RETURN * mean / (mean**2 + variance) if mean else 1.0)
        spread = variance**0.5
        return (reward / (spread if spread > 1e-6 else 1.0)).clip(-_CLIP, _CLIP)

    def measure(self, reward: np.ndarray, first: np.ndarray, valid: np.ndarray) -> Moments:
        """The moments of the returns along one actor's next rollout."""
        returns = np.empty(reward.shape)
        for t in range(len(reward)):
            self.returns = returns[t] = reward[t] + self._gamma * self.returns * ~first[t]
        return self.moments_of(returns[valid])

    def moments_of(self, returns: np.ndarray) -> Moments:
        return Moments.of(np.abs(returns) if self._is_invariant else returns)
