"""The PID controller of one Lagrange multiplier (Stooke et al., 2020, algorithm 2).

It differs from the paper's in three ways, so that one set of gains serves any units, and short runs too.
Its error is relative to the limit. Its output u gives the multiplier as eᵘ - 1 times a small share of the
ratio of rewards to costs. And evaluations correct its error by how far the greedy policy's costs lie from
those of the exploring one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parl_agents.preprocessors.rewards import TYPICAL_RETURN

PROPORTIONAL, INTEGRAL, DERIVATIVE = 1.0, 0.4, 0.3
"""The gains. Time is counted in rounds, each of which is long enough for the policy's answer to be seen."""
_SMALL_PRICE, _MOST_OUTPUT = 0.15, 8.0
_MARGIN = 0.04
"""It aims this share below the limit, so that its swings do not break it half of the time."""
_NEAR = 0.4
"""A small excess counts as its share of the limit divided by this. A large one levels off."""
_MOST_REVERSALS = 4
_LEAST_EPISODES = 8
"""The recent cost is a mean over about this many episodes, or over half a round if that has more."""


class Sizes(NamedTuple):
    """Sums over all steps so far, from which the sizes of a cost and of the rewards are known."""

    steps: float = 0.0
    ends: float = 0.0
    costs: float = 0.0
    squared_costs: float = 0.0
    squared_rewards: float = 0.0

    def added(self, cost: np.ndarray, reward: np.ndarray, ends: int) -> Sizes:
        """Return the sums with more steps, of which this many ended an episode."""
        new = len(cost), ends, np.abs(cost).sum(), np.square(cost).sum(), np.square(reward, dtype=float).sum()
        return Sizes(*map(float, np.add(self, new)))

    @property
    def length(self) -> float:
        """The mean length of an episode, or more while few have ended."""
        return self.steps / max(1.0, self.ends)

    @property
    def typical(self) -> float:
        """The size of the costs that are not zero, however rare they are, or 1 before the first."""
        return self.squared_costs / self.costs if self.costs else 1.0

    def unit(self, gamma: float) -> float:
        """Return what costs are divided by, so that their discounted sums are as large as scaled returns."""
        horizon = min(self.length, 1 / max(1 - gamma, 1e-4))
        return max(self.typical, horizon * self.costs / max(1.0, self.steps)) / TYPICAL_RETURN

    def for_each_step(self, limit: float) -> float:
        """Return the size of a step's share of this limit. For a limit near 0, the usual cost sets it."""
        return max(abs(limit) / max(1.0, self.length), self.costs / max(1.0, self.steps) / 4) or 1.0

    @property
    def price(self) -> float:
        """The ratio of the root mean squares of rewards and costs, or 0 before the first cost."""
        return math.sqrt((self.squared_rewards or self.steps) / self.squared_costs) if self.costs else 0.0


class Controller(NamedTuple):
    """The state of the controller. Its methods return the next state."""

    episodes: float = 0.0
    recent: float = 0.0
    """The mean cost of the recent episodes of training."""
    gap: float = 0.0
    """The error of the greedy policy, minus that of the exploring one."""
    lagging: float = 0.0
    """The error about a round ago, for the derivative."""
    integral: float = 0.0
    output: float = 0.0
    waited: float = 0.0
    """The rounds since an episode last ended."""
    surprise: float = 0.0
    """By how much the last evaluation differed from what `gap` had foretold."""
    reversals: float = 0.0

    def multiplier(self, sizes: Sizes) -> float:
        """Return λ, as the reward that one unit of the cost is worth."""
        return _SMALL_PRICE * sizes.price * math.expm1(self.output)

    def measured(self, costs: Sequence[float], rounds: float) -> Controller:
        """Take in the costs of the episodes that have ended within the last `rounds`."""
        rounds += self.waited
        if not (count := len(costs)):
            return self._replace(waited=rounds)
        share = max(min(1.0, 2 * rounds, count / _LEAST_EPISODES), count / (self.episodes + count))
        recent = self.recent + share * (math.fsum(costs) / count - self.recent)
        return self._replace(episodes=self.episodes + count, recent=recent, waited=0.0)

    def stepped(self, limit: float, sizes: Sizes, rounds: float) -> Controller:
        """Return the state after `rounds` of learning, of which at most one counts."""
        if not self.episodes:
            return self
        error, rounds = _error(self.recent, limit, sizes) + self.gap, min(1.0, rounds)
        integral = _bounded(self.integral + INTEGRAL * error * rounds)
        rise = max(0.0, error - self.lagging) if error > -0.5 else 0.0
        output = _bounded(PROPORTIONAL * error + integral + DERIVATIVE * rise)
        lagging = self.lagging + rounds * (error - self.lagging)
        return self._replace(lagging=lagging, integral=integral, output=output)

    def corrected(self, greedy_cost: float, limit: float, sizes: Sizes) -> Controller:
        """Take in the cost that an evaluation has found for the greedy policy.

        A greedy policy can swing widely, so each reversal of the correction makes the later ones smaller.
        """
        if not self.episodes:
            return self
        surprise = _error(greedy_cost, limit, sizes) - _error(self.recent, limit, sizes) - self.gap
        reversals = self.reversals + (surprise * self.surprise < 0)
        gap = self.gap + surprise / (2 + min(reversals, _MOST_REVERSALS))
        return self._replace(gap=gap, surprise=surprise, reversals=reversals)


def _error(cost: float, limit: float, sizes: Sizes) -> float:
    """Return the excess over the aim: 1 at twice the aim, -1 without cost, and steeper in between."""
    aim = limit - _MARGIN * abs(limit)
    excess = (cost - aim) / (abs(aim) or sizes.typical)
    return excess / (_NEAR + (1 - _NEAR) * abs(excess))


def _bounded(output: float) -> float:
    return min(max(0.0, output), _MOST_OUTPUT)
