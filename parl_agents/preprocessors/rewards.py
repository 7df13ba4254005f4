"""Rewards on a scale that suits learning."""

from __future__ import annotations

import numpy as np

from parl_agents.preprocessors.moments import Moments

_CLIP = 10.0


class RewardScaler:
    """Divides rewards by the standard deviation of the running discounted return."""

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self.moments = Moments.empty(())
        self.returns = np.zeros(1)
        """Of each open episode of the actor that this scaler measures."""

    def __call__(self, reward: np.ndarray) -> np.ndarray:
        spread = float(np.sqrt(self.moments.variance))
        return (reward / (spread if spread > 1e-6 else 1.0)).clip(-_CLIP, _CLIP)

    def measure(self, reward: np.ndarray, first: np.ndarray, valid: np.ndarray) -> Moments:
        """The moments of the returns along one actor's next rollout."""
        returns = np.empty(reward.shape)
        for t in range(len(reward)):
            self.returns = returns[t] = reward[t] + self._gamma * self.returns * ~first[t]
        return Moments.of(returns[valid])

    def absorb(self, measured: Moments) -> None:
        self.moments = self.moments.merge(measured)
