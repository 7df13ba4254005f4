"""The wrappers of `parl.env`. They give Gym's old calls to Gymnasium's environments and preprocessing."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import ale_py  # noqa: F401 (it registers the games)
import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete, Tuple

from parl_agents.errors import InputError, unknown

V_GYM_CHANGED, V_NPRANDOM_CHANGED = "0.26.0", "0.22.0"
_LIMIT = 10.0
"""Normalised observations and rewards are clipped to this size."""
_NOOP, _FIRE, _UP = 0, 1, 2


def is_gym_version_ge(compare_version: str) -> bool:
    """Return True, since Gymnasium continues the last version of Gym."""
    return True


class Forwarding(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A wrapper that, as in Gym, has the attributes of what it wraps. That need not be a `gymnasium.Env`."""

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
    """A wrapper that gives Gymnasium's API to an environment with either that API or Gym's old one."""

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
    """A wrapper with Gym's old API: `reset` returns only `obs`, and `step` `(obs, reward, done, info)`."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._seed: int | None = None
        if isinstance(getattr(env, "action_space", None), Discrete):
            self.action_space = space = copy.deepcopy(env.action_space)
            space.n = int(space.n)  # PARL's agents assert that it is no NumPy integer.

    def seed(self, random_seed: int | None) -> None:
        """Seed the next `reset`."""
        self._seed = random_seed

    def reset(self, **keywords: Any) -> Any:
        keywords.setdefault("seed", self._seed)
        self._seed = None
        return super().reset(**keywords)[0]

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward, bool(terminated or truncated), info


class ActionMappingWrapper(Forwarding):
    """A wrapper that takes actions in [-1, 1], and rescales them to the bounds of the action space."""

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
    """A list of environments that are stepped together. Each one is reset when its episode ends."""

    def __init__(self, envs: Sequence[Any]) -> None:
        self.envs, self.envs_num = envs, len(envs)

    def reset(self) -> list[Any]:
        """Reset all environments, and list their observations."""
        return [env.reset() for env in self.envs]

    def step(self, actions: Sequence[Any]) -> tuple[list[Any], ...]:
        """Return lists of observations, rewards, done flags and infos."""
        results = [env.step(action) for env, action in zip(self.envs, actions, strict=True)]
        obs, rewards, dones, infos = map(list, zip(*results, strict=True))
        obs = [env.reset() if done else one for env, one, done in zip(self.envs, obs, dones, strict=True)]
        return obs, rewards, dones, infos


class _Normalized(CompatWrapper):
    """Normalises observations, and rewards too unless `gamma` is None."""

    def __init__(self, env: gymnasium.Env[Any, Any], gamma: float | None) -> None:
        env = wrappers.RecordEpisodeStatistics(NewCalls(env))
        env = self._normalizer = wrappers.NormalizeObservation(env)
        env = wrappers.TransformObservation(env, lambda obs: obs.clip(-_LIMIT, _LIMIT), None)
        if gamma is not None:
            env = wrappers.ClipReward(wrappers.NormalizeReward(env, gamma), -_LIMIT, _LIMIT)
        super().__init__(env)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if truncated:
            info = info | {"bad_transition": True}
        return obs, reward, bool(terminated or truncated), info

    def get_ob_rms(self) -> Any:
        return self._normalizer.obs_rms

    def set_ob_rms(self, ob_rms: Any) -> None:
        self._normalizer.obs_rms = ob_rms or self._normalizer.obs_rms

    def train(self) -> None:
        self._normalizer.update_running_mean = True

    def eval(self) -> None:
        self._normalizer.update_running_mean = False


def get_ob_rms(env: Any) -> Any:
    """Return the observation statistics of an environment that `wrap_rms` has wrapped, or None."""
    return env.get_ob_rms() if hasattr(env, "get_ob_rms") else None


def wrap_rms(env: gymnasium.Env[Any, Any], gamma: float, test: bool = False, ob_rms: Any = None) -> Any:
    """Wrap an environment so that its observations and rewards are normalised by running statistics.

    With `test=True`, rewards are not normalised, and observations use the fixed statistics `ob_rms`.
    """
    wrapped = _Normalized(env, None if test else gamma)
    if test:
        wrapped.eval()
        wrapped.set_ob_rms(ob_rms)
    return wrapped


class MonitorEnv(Forwarding):
    """A wrapper that records the raw score and length of each whole game, also in `info["episode"]`."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._games: list[tuple[float, int]] = []
        self._score, self._length, self._steps, self._reported = 0.0, 0, 0, 0

    def reset(self, **keywords: Any) -> Any:
        self._score, self._length = 0.0, 0
        return self.env.reset(**keywords)

    def step(self, action: Any) -> Any:
        result = _, reward, *ends, info = self.env.step(action)
        self._score += float(reward)
        self._length += 1
        self._steps += 1
        if any(ends):
            self._games.append((self._score, self._length))
            info["episode"] = {"r": self._score, "l": self._length}
        return result

    def get_episode_rewards(self) -> list[float]:
        """List the score of each finished game."""
        return [score for score, _ in self._games]

    def get_episode_lengths(self) -> list[int]:
        """List the length of each finished game."""
        return [length for _, length in self._games]

    def get_total_steps(self) -> int:
        """Return the number of steps of all games."""
        return self._steps

    def next_episode_results(self) -> Iterator[tuple[float, int]]:
        """Iterate over the score and length of the games that have ended since the last call."""
        new, self._reported = self._games[self._reported :], len(self._games)
        return iter(new)


class _Lives(Forwarding):
    """Makes each life an episode, which opens with FIRE if the game has it. Rewards become their signs."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._opening = (_FIRE, _UP) if "FIRE" in self.get_action_meanings() else ()
        self._lives, self._is_over = 0, True

    def reset(self, **keywords: Any) -> Any:
        if begins := self._is_over or keywords.get("seed") is not None:
            obs, info = self.env.reset(**keywords)
            self._is_over = False
        for action in self._opening if begins else (_NOOP, *self._opening):
            obs, *_, info = self.step(action)
            if self._is_over:
                return self.reset()
        self._lives = self.ale.lives()
        return obs, info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        earlier, self._lives, self._is_over = self._lives, self.ale.lives(), terminated or truncated
        return obs, np.sign(float(reward)), terminated or 0 < self._lives < earlier, truncated, info


class _Test(Forwarding):
    """Counts whole games for an evaluation. It is done at the reset that follows each `episodes` of them."""

    def __init__(self, env: gymnasium.Env[Any, Any], episodes: int) -> None:
        super().__init__(env)
        self._episodes, self._counted = episodes, 0
        self._scores: list[float] | None = None

    def reset(self, **keywords: Any) -> Any:
        obs, scores = self.env.reset(**keywords), self.get_episode_rewards()[self._counted :]
        self._scores = scores[-self._episodes :] if len(scores) >= self._episodes else None
        self._counted += len(scores) if self._scores else 0
        return obs

    def get_real_done(self) -> bool:
        return self._scores is not None

    def get_eval_rewards(self) -> list[float] | None:
        return self._scores


def wrap_deepmind(
    env: gymnasium.Env[Any, Any],
    dim: int = 84,
    framestack: bool = True,
    obs_format: str = "NHWC",
    test: bool = False,
    test_episodes: int = 3,
) -> Any:
    """Apply DeepMind's Atari preprocessing, and return an environment with Gym's old API.

    Each life is an episode, and rewards are clipped to their sign. Frames are skipped here if the
    environment's id says NoFrameskip.

    Args:
        env: An Atari environment.
        dim: The height and width of the greyscale frames.
        framestack: Whether an observation is a stack of the last four frames.
        obs_format: The layout of that stack, `NHWC` or `NCHW`.
        test: Whether to add the methods `get_real_done()`, which tells when `test_episodes` whole games have
            ended, and `get_eval_rewards()`, which lists their scores.
        test_episodes: The number of games in one evaluation.
    """
    if obs_format not in ("NHWC", "NCHW"):
        raise unknown("obs_format", obs_format, ("NHWC", "NCHW"))
    skip = 4 if env.spec and "NoFrameskip" in env.spec.id else 1
    env = _Lives(wrappers.AtariPreprocessing(MonitorEnv(NewCalls(env)), frame_skip=skip, screen_size=dim))
    if framestack:
        env = wrappers.FrameStackObservation(env, 4)
    if framestack and obs_format == "NHWC":
        space = Box(0, 255, (dim, dim, 4), np.uint8)
        env = wrappers.TransformObservation(env, lambda frames: np.moveaxis(frames, 0, -1), space)
    return _Test(CompatWrapper(env), test_episodes) if test else CompatWrapper(env)


def get_wrapper_by_cls(env: Any, cls: type) -> Any:
    """Return the outermost wrapper of that class, or None."""
    while env is not None and not isinstance(env, cls):
        env = env.env if isinstance(env, gymnasium.Wrapper) else None
    return env
