"""Gymnasium environments, stepped one after another."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.envs import batching
from parl_agents.envs.action_log import ActionLog
from parl_agents.envs.vector import SOLO, EnvStep, Observed, VectorEnv
from parl_agents.errors import InputError

OLD_API = (
    "The environment has the old Gym API. It needs Gymnasium's: subclass gymnasium.Env, let "
    "reset(seed=, options=) return (obs, info), and let step return (obs, reward, terminated, "
    "truncated, info). The package shimmy can wrap an environment that you cannot change."
)
LIFE_LOST = "parl_agents_life_lost"
"""The key in `info` by which a wrapper ends an episode for learning alone."""


class GymnasiumVector(VectorEnv):
    def __init__(self, make: Callable[[], gymnasium.Env[Any, Any]], seeds: Sequence[int]) -> None:
        self._envs, self._seeds = [make() for _ in seeds], seeds
        if len({id(env.unwrapped) for env in self._envs}) < len(seeds):
            raise InputError("The callable returns the same environment each time. It must make a new one.")
        self._action_logs = list(map(ActionLog, self._envs))
        self._nest = spaces.as_nest(self._envs[0].observation_space)
        self._action_space = self._envs[0].action_space
        self._obs: list[nests.Nest] = [None] * len(seeds)
        self._masks: list[Any] = [None] * len(seeds)
        self._has_masks = False

    def reset(self) -> Observed:
        for i, seed in enumerate(self._seeds):
            self._observe(i, *self._action_logs[i].reset(seed))
        self._has_masks = any(mask is not None for mask in self._masks)
        return self._observed()

    def step(self, actions: nests.Nest, active: np.ndarray | None = None) -> EnvStep:
        reward = np.zeros(len(self._envs))
        terminated, truncated, over = np.zeros((3, len(self._envs)), bool)
        final_obs, final_masks = [], []
        for i in range(len(self._envs)) if active is None else np.flatnonzero(active).tolist():
            result = self._action_logs[i].step(nests.index(actions, i))
            if len(result) != 5:
                raise InputError(OLD_API)
            obs, paid, ended, cut, info = result
            reward[i] = batching.number(paid)
            terminated[i] = ended or LIFE_LOST in info
            if ended or cut:
                over[i] = True
                if not terminated[i]:
                    truncated[i] = True
                    final_obs.append(batching.copied(self._nest, obs))
                    final_masks.append(copy.deepcopy(info.get(spaces.MASK_KEY)))
                obs, info = self._action_logs[i].reset()
            self._observe(i, obs, info)
        batching.check_rewards(reward)
        return EnvStep(
            self._observed(),
            reward,
            terminated,
            truncated,
            over,
            batching.observations(final_obs) if final_obs else None,
            batching.masks(self._action_space, final_masks, self._has_masks) if final_obs else None,
        )

    def snapshot(self) -> Any:
        return [action_log.snapshot() for action_log in self._action_logs]

    def replay(self, snapshot: Any) -> dict[str, Observed] | None:
        if snapshot is None or len(snapshot) != len(self._envs):
            return None
        for i, action_log in enumerate(self._action_logs):
            if (reached := action_log.replay(snapshot[i])) is None:
                return None
            self._observe(i, *reached)
        return {SOLO: self._observed()}

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _observe(self, i: int, obs: nests.Nest, info: dict[str, Any]) -> None:
        self._obs[i], self._masks[i] = batching.copied(self._nest, obs), info.get(spaces.MASK_KEY)

    def _observed(self) -> Observed:
        masks = batching.masks(self._action_space, self._masks, self._has_masks)
        return Observed(batching.observations(self._obs), masks)
