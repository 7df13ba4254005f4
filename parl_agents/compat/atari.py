"""`parl.env.atari_wrappers`, on Gymnasium's preprocessing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import ale_py  # noqa: F401 (it registers the games)
import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.spaces import Box

from parl_agents.compat.wrappers import CompatWrapper, Forwarding, NewCalls
from parl_agents.errors import unknown

_NOOP, _FIRE, _UP = 0, 1, 2


class MonitorEnv(Forwarding):
    """Keeps the raw score and the length of each whole game, and puts them into `info["episode"]`."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._games: list[tuple[float, int]] = []
        self._score, self._length, self._steps, self._reported = 0.0, 0, 0, 0

    def reset(self, **keywords: Any) -> Any:
        self._score, self._length = 0.0, 0
        return self.env.reset(**keywords)

    def step(self, action: Any) -> Any:
        result = _, reward, *ends, info = self.env.step(action)
        self._score, self._length, self._steps = (
            self._score + float(reward),
            self._length + 1,
            self._steps + 1,
        )
        if any(ends):
            self._games.append((self._score, self._length))
            info["episode"] = {"r": self._score, "l": self._length}
        return result

    def get_episode_rewards(self) -> list[float]:
        return [score for score, _ in self._games]

    def get_episode_lengths(self) -> list[int]:
        return [length for _, length in self._games]

    def get_total_steps(self) -> int:
        return self._steps

    def next_episode_results(self) -> Iterator[tuple[float, int]]:
        """The games that have ended since the last call."""
        new, self._reported = self._games[self._reported :], len(self._games)
        return iter(new)


class _Lives(Forwarding):
    """Each life is an episode, which opens with FIRE where the game has it. Rewards are their signs."""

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
    """After the reset that follows each `episodes` whole games, it is done and has their scores."""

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
    """Grey frames of `dim` × `dim`, four to a stack. Frames are skipped here if the id says NoFrameskip."""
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
    """The outermost wrapper of that class, or None."""
    while env is not None and not isinstance(env, cls):
        env = env.env if isinstance(env, gymnasium.Wrapper) else None
    return env
