"""`parl.env`: Gymnasium's environments with Gym's old calls."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete

from parl_agents.errors import InputError

_LIMIT = 10.0
"""Of normalised observations and rewards."""


def is_gym_version_ge(compare_version: str) -> bool:
    """Gymnasium continues the last version of Gym."""
    return True


class Forwarding(gymnasium.Wrapper[Any, Any, Any, Any]):
    """As in Gym, it has the attributes of all that it wraps."""

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):
            raise AttributeError(name)
        return self.env.get_wrapper_attr(name)

    def reset(self, **keywords: Any) -> Any:
        return self.env.reset(**keywords)


class CompatWrapper(Forwarding):
    """`reset` gives the observation alone, and `step` gives `obs, reward, done, info`."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._seed: int | None = None
        if isinstance(env.action_space, Discrete):
            self.action_space = space = copy.deepcopy(env.action_space)
            space.n = int(space.n)  # PARL's agents assert that it is no NumPy integer.

    def seed(self, random_seed: int | None) -> None:
        """For the next `reset`."""
        self._seed = random_seed

    def reset(self, **keywords: Any) -> Any:
        keywords.setdefault("seed", self._seed)
        self._seed = None
        return self.env.reset(**keywords)[0]

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, bool(terminated or truncated), info


class ActionMappingWrapper(Forwarding):
    """Takes actions between -1 and 1, and stretches each to its own bounds."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        if not (isinstance(space := env.action_space, Box) and space.is_bounded()):
            raise InputError(f"ActionMappingWrapper needs a Box with finite bounds, not {space}.")
        self._low, self._high = space.low, space.high

    def step(self, action: Any) -> Any:
        if not np.all(np.abs(action) <= 1.001):
            raise InputError(f"ActionMappingWrapper takes actions between -1 and 1, not {action}.")
        stretched = self._low + (self._high - self._low) * (np.asarray(action) + 1) / 2
        return self.env.step(stretched.clip(self._low, self._high))


class VectorEnv:
    """Steps a list of environments, and resets each as it ends."""

    def __init__(self, envs: Sequence[Any]) -> None:
        self.envs, self.envs_num = envs, len(envs)

    def reset(self) -> list[Any]:
        return [env.reset() for env in self.envs]

    def step(self, actions: Sequence[Any]) -> tuple[list[Any], ...]:
        results = [env.step(action) for env, action in zip(self.envs, actions, strict=True)]
        obs, rewards, dones, infos = map(list, zip(*results, strict=True))
        obs = [env.reset() if done else one for env, one, done in zip(self.envs, obs, dones, strict=True)]
        return obs, rewards, dones, infos


class _Normalized(CompatWrapper):
    def __init__(self, env: gymnasium.Env[Any, Any], gamma: float | None) -> None:
        env = self._normalizer = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(env))
        env = wrappers.TransformObservation(env, lambda obs: obs.clip(-_LIMIT, _LIMIT), None)
        if gamma is not None:
            env = wrappers.ClipReward(wrappers.NormalizeReward(env, gamma), -_LIMIT, _LIMIT)
        super().__init__(env)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return (
            obs,
            reward,
            bool(terminated or truncated),
            info | ({"bad_transition": True} if truncated else {}),
        )

    def get_ob_rms(self) -> Any:
        return self._normalizer.obs_rms

    def set_ob_rms(self, ob_rms: Any) -> None:
        self._normalizer.obs_rms = ob_rms or self._normalizer.obs_rms

    def train(self) -> None:
        self._normalizer.update_running_mean = True

    def eval(self) -> None:
        self._normalizer.update_running_mean = False


def wrap_rms(env: gymnasium.Env[Any, Any], gamma: float, test: bool = False, ob_rms: Any = None) -> Any:
    """With normalised observations and rewards. For a `test`, rewards stay raw and `ob_rms` stays fixed."""
    wrapped = _Normalized(env, None if test else gamma)
    if test:
        wrapped.eval()
        wrapped.set_ob_rms(ob_rms)
    return wrapped
