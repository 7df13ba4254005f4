"""The batches that off-policy algorithms learn from, and the n-step transform that makes them from a ring."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.data.ring_storage import NO_ROW, RingStorage
from parl_agents.data.rollout import BONUS, COST, EXPLORED
from parl_agents.errors import InputError

Scaler = Callable[[np.ndarray], np.ndarray] | None
"""A function that is applied to each reward before the rewards are summed, or None."""


class TransitionBatch(NamedTuple):
    """N transitions of one or more steps. Its fields are arrays outside an algorithm, and tensors inside."""

    obs: Nest
    """The observations [N, ...] that the transitions start from. In a loss, they are preprocessed."""
    action: Any
    """The action taken at `obs`: [N] if it is discrete, counted from zero, and else [N, size]."""
    reward: Any
    """The discounted sum over the steps."""
    discount: Any
    """The factor on the value of `next_obs`: gamma to the number of steps, or 0 if the episode terminated."""
    next_obs: Nest
    """At a time limit, this is the episode's true last observation."""
    next_mask: Any = None
    """The actions that are allowed at `next_obs`, as [N, action values]."""
    weight: Any = None
    """The importance-sampling weights, under prioritised replay."""
    mask: Any = None
    """The actions that were allowed at `obs`. Only a dataset gives it."""
    cost: Any = None
    """With `cost_limits`, the discounted sum of each cost, as [N, costs]. In a buffer, NaN is unknown."""
    has_cost: Any = None
    """In a loss, this is 1 where `cost` is known, and 0 for a step of a dataset."""

    def mean(self, losses: Any) -> Any:
        """Return the mean of one loss for each transition, under the importance-sampling weights."""
        if list(losses.shape) != (wanted := list(self.discount.shape)):
            raise InputError(f"mean takes a loss for each transition, {wanted}, not {list(losses.shape)}.")
        return (losses if self.weight is None else self.weight * losses).mean()

    def map(self, function: Callable[[Any], Any]) -> TransitionBatch:
        """Return the batch with `function` applied to each of its arrays."""
        return TransitionBatch(*nests.map_leaves(function, self))


class SequenceBatch(NamedTuple):
    """B sequences of T observations, and transitions within them, for a recurrent model."""

    obs: Nest
    first: Any
    state: Nest
    """The recurrent state before the first observation, as it was in acting: [B, ...]."""
    transitions: TransitionBatch
    """Its `obs` and `next_obs` are flat indices into the T × B observations."""
    burns_in: Any
    """False for a sequence with too few earlier steps held. Its burn-in is then padding, and is skipped."""

    def map(self, function: Callable[[Any], Any]) -> SequenceBatch:
        """Return the batch with `function` applied to each of its arrays."""
        obs, first, state = nests.map_leaves(function, (self.obs, self.first, self.state))
        return SequenceBatch(obs, first, state, self.transitions.map(function), function(self.burns_in))


class NSteps:
    """The `n` steps of a ring from each of N rows on, as arrays of shape [n, N].

    Where there are fewer, the last step is repeated, and `taken` is false for the repeats. `reward` and
    `terminated` are copies, which a caller may relabel before it sums them up.
    """

    def __init__(self, storage: RingStorage, start: np.ndarray, n: int) -> None:
        rows, taken = np.tile(start, (n, 1)), np.ones((n, len(start)), bool)
        for k in range(1, n):
            reached = storage.get("next", rows[k - 1])
            # A time limit, or the newest step, leads to a row that has no step of its own.
            taken[k] = ~storage.get("terminated", rows[k - 1]) & (storage.get("next", reached) != NO_ROW)
            if EXPLORED in storage.arrays:  # What follows such a step is no return of the greedy policy.
                taken[k] &= ~storage.get(EXPLORED, reached)
            rows[k] = np.where(taken[k], reached, rows[k - 1])
        self._storage, self.rows, self.taken = storage, rows, taken
        self.reward, self.terminated = storage.get("reward", rows), storage.get("terminated", rows)

    def sum_up(self, gamma: float, scaled: Scaler) -> TransitionBatch:
        """Return transitions with the reward Σ γ^k r_k. Their `obs` and `next_obs` are row numbers."""
        rewards = scaled(self.reward) if scaled else self.reward
        if BONUS in self._storage.arrays:
            rewards = rewards + self._storage.get(BONUS, self.rows)
        start = last = self.rows[0]
        total, discount = np.zeros(rewards.shape[1:], np.float32), np.ones(len(start), np.float32)
        cost: Any = 0.0 if COST in self._storage.arrays else None
        for rows, taken, reward, ended in zip(self.rows, self.taken, rewards, self.terminated, strict=True):
            counts = taken & (discount > 0)
            if cost is not None:
                cost = cost + (counts * discount)[:, None] * self._storage.get(COST, rows)
            total += (counts * discount * reward.T).T  # A team has a reward for each agent.
            discount[counts] *= gamma * ~ended[counts]
            last = np.where(counts, rows, last)
        reached = self._storage.get("next", last)
        action, mask = self._storage.get("action", start), self._storage.get("mask", reached)
        return TransitionBatch(
            start, action, total, discount, reached, None if mask.all() else mask, cost=cost
        )

    def transitions(self, gamma: float, scaled: Scaler) -> TransitionBatch:
        """Return what `sum_up` does, with raw observations in place of the row numbers."""
        batch, observations = self.sum_up(gamma, scaled), self._storage.observations
        return batch._replace(obs=observations(batch.obs), next_obs=observations(batch.next_obs))
