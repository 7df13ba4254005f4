"""Gymnasium environments, stepped one after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.envs.vector import Observed, Step, VectorEnv
from parl_agents.errors import InputError, TrainingError
from parl_agents.preprocessors.actions import flat_mask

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
        self._nest = spaces.as_nest(self._envs[0].observation_space)
        self._action_space = self._envs[0].action_space
        self._obs: list[nests.Nest] = [None] * len(seeds)
        self._masks: list[Any] = [None] * len(seeds)
        self._has_masks = False

    def reset(self) -> Observed:
        for i, seed in enumerate(self._seeds):
            self._observe(i, *self._envs[i].reset(seed=seed))
        self._has_masks = any(mask is not None for mask in self._masks)
        return self._observed()

    def step(self, actions: nests.Nest, active: np.ndarray | None = None) -> Step:
        reward = np.zeros(len(self._envs))
        terminated, truncated, over = np.zeros((3, len(self._envs)), bool)
        final_obs = []
        for i in range(len(self._envs)) if active is None else np.flatnonzero(active).tolist():
            result = self._envs[i].step(nests.index(actions, i))
            if len(result) != 5:
                raise InputError(OLD_API)
            obs, paid, ended, cut, info = result
            reward[i] = paid if np.isscalar(paid) else np.asarray(paid).item()
            terminated[i] = ended or LIFE_LOST in info
            if ended or cut:
                over[i] = True
                if not terminated[i]:
                    truncated[i] = True
                    final_obs.append(self._copy(obs))
                obs, info = self._envs[i].reset()
            self._observe(i, obs, info)
        if not np.isfinite(reward).all():
            raise TrainingError("The environment gave a reward that is not finite.")
        return Step(
            self._observed(),
            reward,
            terminated,
            truncated,
            over,
            self._batch(final_obs) if final_obs else None,
        )

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _observe(self, i: int, obs: nests.Nest, info: dict[str, Any]) -> None:
        self._obs[i], self._masks[i] = self._copy(obs), info.get(spaces.MASK_KEY)

    def _observed(self) -> Observed:
        if not self._has_masks and any(mask is not None for mask in self._masks):
            raise InputError(
                "The environment gives an action_mask in the info of step, so reset must give one too."
            )
        masks = (
            np.array([flat_mask(self._action_space, mask) for mask in self._masks])
            if self._has_masks
            else None
        )
        return Observed(self._batch(self._obs), masks)

    def _copy(self, obs: nests.Nest) -> nests.Nest:
        """An environment may write its next observation into the same array."""

        def copy(space: Any, part: Any) -> np.ndarray:
            array = np.array(part, space.dtype)
            if array.shape != space.shape:
                raise TrainingError(
                    f"The environment gave an observation of shape {array.shape} for {space}."
                )
            return array

        return nests.map_leaves(copy, self._nest, obs)

    @staticmethod
    def _batch(observations: list[nests.Nest]) -> nests.Nest:
        batch = nests.stack(observations)
        for path, part in nests.named_leaves(batch, "obs").items():
            if part.dtype.kind == "f" and not np.isfinite(part).all():
                raise TrainingError(f"The environment gave an observation that is not finite, in {path}.")
        return batch
