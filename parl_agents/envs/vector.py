"""The one interface through which actors step environments."""

from __future__ import annotations

import abc
from typing import NamedTuple

import numpy as np

from parl_agents._nests import Nest


class Observed(NamedTuple):
    obs: Nest
    action_mask: np.ndarray | None = None
    """[B, options], if the environments give one in `info`."""


class Step(NamedTuple):
    """One step of B environments. Those that ended have already been reset."""

    observed: Observed
    reward: np.ndarray
    """Raw."""
    terminated: np.ndarray
    truncated: np.ndarray
    """Never together with `terminated`, which wins."""
    over: np.ndarray
    """The episode is over for the score as well. A lost life terminates without that."""
    final_obs: Nest = None
    """The true last observations of the truncated environments, if there are any."""


class VectorEnv(abc.ABC):
    """B environments that reset in the same step in which they end."""

    @abc.abstractmethod
    def reset(self) -> Observed:
        """Seed the environments and open their first episodes."""

    @abc.abstractmethod
    def step(self, actions: Nest, active: np.ndarray | None = None) -> Step:
        """Take a batch of actions. Environments that are not `active` stand still, if they can."""

    @abc.abstractmethod
    def close(self) -> None: ...


class Scorekeeper:
    """Adds up raw rewards and steps, so that scores are those of whole episodes or games."""

    def __init__(self, count: int) -> None:
        self.scores, self.lengths = np.zeros(count), np.zeros(count, np.int64)

    def add(self, step: Step, active: np.ndarray) -> list[tuple[int, float, int]]:
        """The (environment, score, length) of each active episode that `step` ended."""
        self.scores += step.reward * active
        self.lengths += active
        ended = [
            (i, float(self.scores[i]), int(self.lengths[i]))
            for i in np.flatnonzero(step.over & active).tolist()
        ]
        if ended:
            self.scores[step.over], self.lengths[step.over] = 0.0, 0
        return ended
