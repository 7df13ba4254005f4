"""Rewards on a scale that suits learning."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from parl_agents.preprocessors.moments import CLIP, Moments

RETURN, REWARD = "return", "reward"
"""The paths of the returns' `Moments` and of the rewards' `Extremes`, beside those of the observations."""
TYPICAL_RETURN = 3.0
"""The size of scaled returns. It is well above what an untrained critic gives."""
_OCCURRENCES = 3
"""A size of reward counts as part of the task, rather than as a bad reading, once it has come this often."""
_LIMIT = 30.0
"""A reward counts as at most this many times the usual return, or the largest reward that recurs."""


class Extremes(NamedTuple):
    """The largest absolute rewards so far, in ascending order, each from another time step."""

    largest: np.ndarray

    @staticmethod
    def of(rewards: np.ndarray) -> Extremes:
        """Find the extremes of `rewards` [T, ...].

        A fault that hits all environments in the same step counts once.
        """
        sizes = np.abs(rewards).max(tuple(range(1, rewards.ndim)), initial=0)
        return Extremes(np.sort(np.append(np.zeros(_OCCURRENCES), sizes))[-_OCCURRENCES:])

    def merge(self, other: Extremes) -> Extremes:
        """Return the extremes of both."""
        return Extremes.of(np.append(self.largest, other.largest))

    @property
    def recurring(self) -> float:
        """The largest size that rewards have reached often enough to be believed."""
        return float(self.largest[0])


class RewardScaler:
    """Divides rewards by the size of the running discounted return G.

    That size is E[G²] / E[|G|], which is the size of the returns that are not zero, however rare or alike
    they are.

    G is computed from winsorised rewards: the two largest so far count as the third largest. So one bad
    reading cannot shrink all other rewards, while a rare large reward sets the scale once it has recurred.
    """

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self.moments, self.extremes = Moments.empty(()), Extremes.of(np.zeros(0))
        self.returns = np.zeros(1)
        """The running return of each open episode of the actor that this scaler measures."""

    def __call__(self, reward: np.ndarray) -> np.ndarray:
        size = self._size()
        limit = _LIMIT * max(size, self.extremes.recurring)
        return reward.clip(-limit, limit) / (size / TYPICAL_RETURN)

    @property
    def unit(self) -> float:
        """The number that rewards are divided by."""
        return self._size() / TYPICAL_RETURN

    def measure(
        self, reward: np.ndarray, first: np.ndarray, valid: np.ndarray
    ) -> dict[str, Moments | Extremes]:
        """Return the statistics of one actor's next rollout, [T, B]."""
        reward, extremes = self._winsorized(reward * valid)
        returns = np.empty(reward.shape)
        for t in range(len(reward)):
            self.returns = returns[t] = reward[t] + self._gamma * self.returns * ~first[t]
        return {RETURN: self._moments_of(returns[valid]), REWARD: extremes}

    def measure_unordered(self, reward: np.ndarray) -> dict[str, Moments | Extremes]:
        """Return the statistics of rewards without an order.

        A return is then taken for a discounted sum of independent rewards.
        """
        reward, extremes = self._winsorized(reward)
        horizon = 1 / max(1 - self._gamma**2, 1e-4)
        return {RETURN: self._moments_of(reward * math.sqrt(horizon)), REWARD: extremes}

    def _moments_of(self, returns: np.ndarray) -> Moments:
        return Moments.of(np.abs(returns))

    def _size(self) -> float:
        """Return the size of the usual return."""
        samples, mean, variance = map(float, self.moments)
        if samples and mean:
            return (mean**2 + variance) / mean
        # No reward has recurred yet, so the smallest that has come is the best guess.
        return float(min(filter(None, self.extremes.largest), default=1.0))

    def _winsorized(self, reward: np.ndarray) -> tuple[np.ndarray, Extremes]:
        extremes = Extremes.of(reward)
        limit = self.extremes.merge(extremes).recurring
        return reward.clip(-limit, limit), extremes


class StdScaler(RewardScaler):
    """Divides rewards by the standard deviation of the running discounted return, and clips them to ±10.

    OpenAI Baselines, Stable-Baselines3 and CleanRL scale them so.
    """

    def __call__(self, reward: np.ndarray) -> np.ndarray:
        return (reward / self.unit).clip(-CLIP, CLIP)

    @property
    def unit(self) -> float:
        return math.sqrt(float(self.moments.variance) + 1e-8)

    def _moments_of(self, returns: np.ndarray) -> Moments:
        return Moments.of(returns)

    def _winsorized(self, reward: np.ndarray) -> tuple[np.ndarray, Extremes]:
        return reward, Extremes.of(reward)
