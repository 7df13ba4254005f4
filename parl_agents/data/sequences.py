"""Replay for a model with memory: sequences with a stored state and a burn-in (Kapturowski et al., 2019)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.data import n_step
from parl_agents.data.replay_buffer import NewStep
from parl_agents.data.ring_storage import Forms
from parl_agents.data.rollout import Rollout
from parl_agents.data.trajectories import TrajectoryBuffer
from parl_agents.data.transitions import SequenceBatch, TransitionBatch
from parl_agents.errors import InputError
from parl_agents.settings.off_policy import OffPolicySettings


class SequenceBuffer(TrajectoryBuffer):
    """A sequence runs on from one episode into the next, so every step is as likely to be in one.

    `state` is a batch of the model's memory, which shows its form.
    """

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        settings: OffPolicySettings,
        state: Nest,
        frame_stack: int = 1,
        more: Forms | None = None,
    ) -> None:
        self._form, self._parts = state, nests.named_leaves(state, "state")
        fields: Forms = {name: (leaf.shape[1:], leaf.dtype) for name, leaf in self._parts.items()}
        fields |= {"first": ((), bool)} | (more or {})
        super().__init__(observation_space, action_space, settings, frame_stack, fields)

    def add(self, rollout: Rollout) -> None:
        if "state" not in rollout.extras:
            raise InputError("A memory needs the steps of this run's own actors, so it takes no dataset.")
        super().add(rollout)

    def sample(
        self, progress: float = 0.0, scaled: n_step.Scaler = None, count: int = 1
    ) -> tuple[np.ndarray, SequenceBatch]:
        """One minibatch. Each sequence's trained part opens with a drawn step, and has that one's weight."""
        s, store = self._settings, self._rows
        drawn = self._draw(math.ceil(s.minibatch_size / s.sequence_length))
        rows, trained = self._windows(drawn)
        flat = rows.ravel()
        # Rows without a step leave room, in which some transitions stand twice.
        at = np.flatnonzero(trained.ravel() & store.hold_steps(flat))
        at = np.resize(np.random.permutation(at), s.minibatch_size)
        paths = n_step.follow(store, flat[at], s.n_step)
        reward, discount, reached = n_step.sum_up(store, paths, s.gamma, scaled)
        mask, weight = store.get("mask", reached), self._weights(drawn, progress)
        transitions = TransitionBatch(
            at,
            store.get("action", flat[at]),
            reward,
            discount,
            at + paths.taken.sum(0) * len(drawn),
            None if mask.all() else mask,
            None if weight is None else weight[at % len(drawn)],
        )
        obs = nests.map_leaves(
            lambda leaf: leaf.reshape(rows.shape + leaf.shape[1:]), store.observations(flat)
        )
        state = nests.refill(self._form, (store.get(name, rows[0]) for name in self._parts))
        return flat[at], SequenceBatch(obs, store.get("first", rows), state, transitions, rows[0] != drawn)

    @property
    def most_at_once(self) -> int:
        return 1

    def _opens(self, step: NewStep) -> bool:
        """Where steps of an episode were lost, no memory can run on."""
        return not step.rollout.first[step.at]

    def _put(self, step: NewStep) -> None:
        super()._put(step)
        state = nests.leaves(nests.index(step.rollout.extras["state"], step.at))
        self._rows.put(
            step.row, first=step.rollout.first[step.at], **dict(zip(self._parts, state, strict=True))
        )

    def _windows(self, drawn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[T, B]: the rows of a burn-in, a trained part and n more; and which are of the trained part."""
        s = self._settings
        rows = np.empty((s.burn_in + s.sequence_length + s.n_step, len(drawn)), np.int64)
        trained = np.zeros(rows.shape, bool)
        for b, (trajectory, t) in enumerate(self._around(drawn)):
            start = t - s.burn_in
            ahead = trajectory[t : start + len(rows)]
            rows[:, b], rows[s.burn_in : s.burn_in + len(ahead), b] = ahead[-1], ahead
            is_held = start >= 0 and trajectory[start] >= self._rows.oldest
            rows[: s.burn_in, b] = trajectory[start:t] if is_held else ahead[0]
            trained[s.burn_in : s.burn_in + min(s.sequence_length, len(ahead)), b] = True
        return rows, trained
