"""From rows of a ring to transitions of n steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from parl_agents.data.ring_storage import NONE, RingStorage
from parl_agents.data.transitions import TransitionBatch

Scaler = Callable[[np.ndarray], np.ndarray] | None


class Paths(NamedTuple):
    """[n, N]: the steps from each of N rows on. Where there are fewer, the last is repeated."""

    rows: np.ndarray
    taken: np.ndarray
    """False for the repeats."""
    reward: np.ndarray
    terminated: np.ndarray


def follow(storage: RingStorage, rows: np.ndarray, n: int) -> Paths:
    steps, taken = np.tile(rows, (n, 1)), np.ones((n, len(rows)), bool)
    for k in range(1, n):
        reached = storage.get("next", steps[k - 1])
        # A time limit, or the newest step, leads to a row that has no step of its own.
        taken[k] = ~storage.get("terminated", steps[k - 1]) & (storage.get("next", reached) != NONE)
        steps[k] = np.where(taken[k], reached, steps[k - 1])
    return Paths(steps, taken, storage.get("reward", steps), storage.get("terminated", steps))


def sum_up(
    storage: RingStorage, paths: Paths, gamma: float, scaled: Scaler
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Σ γ^k r_k up to a path's end or its termination; the discount after that; and the row it reaches."""
    size = paths.rows.shape[1]
    rewards = scaled(paths.reward) if scaled else paths.reward
    total, discount, last = np.zeros(rewards.shape[1:], np.float32), np.ones(size, np.float32), paths.rows[0]
    for rows, taken, reward, terminated in zip(*paths._replace(reward=rewards), strict=True):
        counts = taken & (discount > 0)
        total += (counts * discount * reward.T).T  # A team has a reward for each agent.
        discount[counts] *= gamma * ~terminated[counts]
        last = np.where(counts, rows, last)
    return total, discount, storage.get("next", last)


def transitions(storage: RingStorage, paths: Paths, gamma: float, scaled: Scaler) -> TransitionBatch:
    reward, discount, reached = sum_up(storage, paths, gamma, scaled)
    obs, next_obs = storage.observations(paths.rows[0]), storage.observations(reached)
    action, mask = storage.get("action", paths.rows[0]), storage.get("mask", reached)
    return TransitionBatch(obs, action, reward, discount, next_obs, None if mask.all() else mask)
