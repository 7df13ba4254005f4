"""`parl.env`: Gymnasium's environments with Gym's old calls."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete, Tuple

from parl_agents.errors import InputError

V_GYM_CHANGED, V_NPRANDOM_CHANGED = "0.26.0", "0.22.0"
_LIMIT = 10.0
"""Of normalised observations and rewards."""


def is_gym_version_ge(compare_version: str) -> bool:
    """Gymnasium continues the last version of Gym."""
    return True


class Forwarding(gymnasium.Wrapper[Any, Any, Any, Any]):
    """As in Gym, it has the attributes of all that it wraps. That need not be a `gymnasium.Env`."""

    env: Any

    def __init__(self, env: Any) -> None:
        super().__init__(gymnasium.Env())
        self.env = env

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):
            raise AttributeError(name)
        is_gymnasiums = isinstance(self.env, gymnasium.Env)
        return self.env.get_wrapper_attr(name) if is_gymnasiums else getattr(self.env, name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self, name)

    def reset(self, **keywords: Any) -> Any:
        return self.env.reset(**keywords)

    def render(self, *arguments: Any, **keywords: Any) -> Any:
        return self.env.render(*arguments, **keywords)


class NewCalls(Forwarding):
    """Gymnasium's `reset` and `step`, on an environment that has those or Gym's old ones."""

    def reset(self, *, seed: int | None = None, options: Any = None, **keywords: Any) -> Any:
        keywords |= {} if options is None else {"options": options}
        if seed is not None:
            takes = inspect.signature(self.env.reset).parameters
            if "seed" not in takes and callable(getattr(self.env, "seed", None)):
                self.env.seed(seed)
            elif "seed" in takes or any(one.kind is one.VAR_KEYWORD for one in takes.values()):
                keywords["seed"] = seed
        result = self.env.reset(**keywords)
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        space = getattr(self.env, "observation_space", None)
        return result if has_info and not (isinstance(space, Tuple) and result in space) else (result, {})

    def step(self, action: Any) -> Any:
        if len(result := self.env.step(action)) == 5:
            return result
        obs, reward, done, info = result
        return obs, reward, done, False, info


class CompatWrapper(NewCalls):
    """`reset` gives the observation alone, and `step` gives `obs, reward, done, info`."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._seed: int | None = None
        if isinstance(getattr(env, "action_space", None), Discrete):
            self.action_space = space = copy.deepcopy(env.action_space)
            space.n = int(space.n)  # PARL's agents assert that it is no NumPy integer.

    def seed(self, random_seed: int | None) -> None:
        """For the next `reset`."""
        self._seed = random_seed

    def reset(self, **keywords: Any) -> Any:
        keywords.setdefault("seed", self._seed)
        self._seed = None
        return super().reset(**keywords)[0]

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(action)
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
        env = self._normalizer = wrappers.NormalizeObservation(
            wrappers.RecordEpisodeStatistics(NewCalls(env))
        )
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


def get_ob_rms(env: Any) -> Any:
    """The statistics of the observations of an environment that `wrap_rms` has wrapped, or None."""
    return env.get_ob_rms() if hasattr(env, "get_ob_rms") else None


def wrap_rms(env: gymnasium.Env[Any, Any], gamma: float, test: bool = False, ob_rms: Any = None) -> Any:
    """With normalised observations and rewards. For a `test`, rewards stay raw and `ob_rms` stays fixed."""
    wrapped = _Normalized(env, None if test else gamma)
    if test:
        wrapped.eval()
        wrapped.set_ob_rms(ob_rms)
    return wrapped
