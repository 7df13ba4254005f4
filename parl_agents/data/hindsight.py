"""Hindsight experience replay (Andrychowicz et al., 2017), with the "future" strategy."""

from __future__ import annotations

from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.data import n_step
from parl_agents.data.goals import ACHIEVED, DESIRED, ROUNDING, Goals
from parl_agents.data.replay_buffer import NewStep
from parl_agents.data.rollout import Rollout
from parl_agents.data.trajectories import TrajectoryBuffer
from parl_agents.data.transitions import TransitionBatch
from parl_agents.errors import InputError
from parl_agents.settings.off_policy import OffPolicySettings


class HindsightBuffer(TrajectoryBuffer):
    """Replays some transitions as if their goal had been one that their episode achieved later.

    Rows hold raw rewards, so that a step keeps whatever it paid beyond `compute_reward` under a new goal.
    Without `compute_terminated`, the steps so far tell whether reaching a goal ends an episode: it does
    if one terminated closer to its goal than any step that went on.
    """

    def __init__(
        self, observation_space: Any, action_space: Any, settings: OffPolicySettings, goals: Goals
    ) -> None:
        self._goals = goals
        info = {"info": ((goals.info.width,), np.float32)}
        super().__init__(observation_space, action_space, settings, 1, info)

    def add(self, rollout: Rollout) -> None:
        if "reached" not in rollout.extras:
            raise InputError("hindsight needs the steps of this run's own actors, so it takes no dataset.")
        super().add(rollout)
        if not (valid := rollout.valid).any():
            return
        reached, infos = nests.index((rollout.extras["reached"], rollout.extras["info"]), valid)
        goal = nests.map_leaves(lambda leaf: leaf[:-1][valid], rollout.obs[DESIRED])
        info = self._goals.info.pack(infos)
        self._goals.check(rollout.extras["paid"][valid], reached, goal, info)
        if not self._goals.knows_ends:
            closeness, ended = self._goals.closeness(reached[ACHIEVED], goal, info), rollout.terminated[valid]
            closest = [closeness[steps].max(initial=-np.inf) for steps in (~ended, ended)]
            self._notes = np.maximum(closest, self._notes if len(self._notes) else -np.inf)

    def _put(self, step: NewStep) -> None:
        super()._put(step)
        paid, info = (step.rollout.extras[name][step.at] for name in ("paid", "info"))
        self._rows.put(step.row, reward=paid, info=self._goals.info.pack([info])[0])

    def _transitions(self, rows: np.ndarray, scaled: n_step.Scaler) -> TransitionBatch:
        s, store = self._settings, self._rows
        paths = n_step.follow(store, rows, s.n_step)
        chosen, limit = np.random.random(len(rows)) < s.hindsight_fraction, self._goals.reward_limit
        goals = store.part(ACHIEVED, self._future(rows[chosen]))
        if (steps := paths.taken & chosen).any():
            of_each_step = nests.index(goals, (chosen.cumsum() - 1)[steps.nonzero()[1]])
            paths.reward[steps], paths.terminated[steps] = self._relabelled(paths.rows[steps], of_each_step)
        paths = paths._replace(reward=paths.reward.clip(-limit, limit))
        batch = n_step.transitions(store, paths, s.gamma, scaled)
        for obs in (batch.obs, batch.next_obs):
            for leaf, goal in zip(nests.leaves(obs[DESIRED]), nests.leaves(goals), strict=True):
                leaf[chosen] = goal
        return batch

    def _future(self, rows: np.ndarray) -> np.ndarray:
        """For each, any later row of its episode."""
        places = zip(self._around(rows), np.random.random(len(rows)).tolist(), strict=True)
        return np.array([episode[t + 1 + int(u * (len(episode) - t - 1))] for (episode, t), u in places], int)

    def _relabelled(self, rows: np.ndarray, goal: Nest) -> tuple[np.ndarray, np.ndarray]:
        """The rewards and terminations of these steps under other goals."""
        store = self._rows
        reached = {key: store.part(key, store.get("next", rows)) for key in (ACHIEVED, DESIRED)}
        achieved, true_goal, info = reached[ACHIEVED], store.part(DESIRED, rows), store.get("info", rows)
        terminated = self._ends(achieved, goal, info)
        if (ended := store.get("terminated", rows)).any():
            # An end that the true goal does not explain, such as a crash, holds under every goal.
            as_it_was = nests.index((achieved, true_goal, info), ended)
            terminated[ended] |= ~self._ends(*as_it_was)
        extra = self._goals.extra(store.get("reward", rows), reached, true_goal, info)
        return self._goals.reward(achieved, goal, info) + extra, terminated

    def _ends(self, achieved: Nest, goal: Nest, info: np.ndarray) -> np.ndarray:
        if self._goals.knows_ends:
            return self._goals.terminated(achieved, goal, info)
        went_on, ended = self._notes
        if not ended > went_on + ROUNDING > -np.inf:
            return np.zeros(len(info), bool)
        return self._goals.closeness(achieved, goal, info) > went_on + ROUNDING
