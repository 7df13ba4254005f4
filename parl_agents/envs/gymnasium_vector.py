"""Gymnasium environments, stepped one after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.envs import batching, copies, masks, results
from parl_agents.envs.action_log import ActionLog
from parl_agents.envs.figures import Figures
from parl_agents.envs.vector import SOLO, EnvStep, Observed, VectorEnv
from parl_agents.envs.warn_once import WarnOnce
from parl_agents.preprocessors.frames import (
    changes_images,
    preprocessed_space,
    preprocessor,
)
from parl_agents.settings.groups import EnvSettings

LIFE_LOST = "parl_agents_life_lost"
"""The key in `info` by which a wrapper ends an episode for learning alone."""


class GymnasiumVector(VectorEnv):
    """With `asks_masks`, the environments' `action_masks()` is obeyed beside any mask in `info`."""

    def __init__(
        self,
        make: Callable[[], gymnasium.Env[Any, Any]],
        seeds: Sequence[int],
        warn: WarnOnce | None = None,
        asks_masks: bool = False,
        log_info: Sequence[str] = (),
    ) -> None:
        self._envs, self._seeds = copies.make_all(make, len(seeds)), seeds
        self._figures = Figures(log_info, warn)
        self._action_logs = list(map(ActionLog, self._envs))
        self._observations = batching.Observations(self._envs[0].observation_space, "obs")
        self._mask_reader = masks.EnvMasks(self._envs[0].action_space, asks_masks)
        self._obs: list[nests.Nest] = [None] * len(seeds)
        self._masks: list[np.ndarray | None] = [None] * len(seeds)
        self._has_masks, self._has_goals = False, spaces.has_goals(self._envs[0].observation_space)

    def reset(self) -> Observed:
        for i, seed in enumerate(self._seeds):
            self._observe(i, *self._action_logs[i].reset(seed))
        self._has_masks = self._mask_reader.given
        return self._observed()

    def step(self, actions: nests.Nest, active: np.ndarray | None = None) -> EnvStep:
        reward = np.zeros(len(self._envs))
        terminated, truncated, over = np.zeros((3, len(self._envs)), bool)
        final_obs, final_masks, terminal_obs, figures = [], [], [], {}
        infos: list[Any] = [{}] * len(self._envs)
        for i in range(len(self._envs)) if active is None else np.flatnonzero(active).tolist():
            obs, reward[i], ended, cut, info = self._action_logs[i].step(nests.index(actions, i))
            terminated[i] = ended or LIFE_LOST in info
            if self._has_goals:
                infos[i] = dict(info)
                terminal_obs += [self._observations.copy(obs)] if terminated[i] else []
            if ended or cut:
                over[i], figures[i] = True, self._figures(info)
                if not terminated[i]:
                    truncated[i] = True
                    final_obs.append(self._observations.copy(obs))
                    final_masks.append(self._mask_reader.read(self._envs[i], info, is_final=True))
                obs, info = self._action_logs[i].reset()
            self._observe(i, obs, info)
        batching.check_rewards(reward)
        return EnvStep(
            self._observed(),
            reward,
            terminated,
            truncated,
            over,
            self._observations.batch(final_obs) if final_obs else None,
            self._mask_reader.from_info.batch(final_masks, self._has_masks) if final_obs else None,
            figures,
            self._observations.batch(terminal_obs) if terminal_obs else None,
            infos if self._has_goals else (),
        )

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return copies.call(self._envs, name, args, kwargs)

    def snapshot(self) -> Any:
        return [action_log.snapshot() for action_log in self._action_logs]

    def replay(self, snapshot: Any) -> dict[str, Observed] | None:
        if snapshot is None or len(snapshot) != len(self._envs) or any(map(_may_be_a_device, self._envs)):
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
        self._obs[i] = self._observations.copy(obs)
        self._masks[i] = self._mask_reader.read(self._envs[i], info)

    def _observed(self) -> Observed:
        reader = self._mask_reader.from_info
        obs, mask = self._observations.batch(self._obs), reader.batch(self._masks, self._has_masks)
        reader.check(obs, mask)
        return Observed(obs, mask)


def _may_be_a_device(env: gymnasium.Env[Any, Any]) -> bool:
    """Old actions must not be sent again to what was not made for this use, or says that it cannot repeat."""
    return copies.was_seen(env) or getattr(env.unwrapped.spec, "nondeterministic", False)


class FrameWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Repeats each action, adds up its rewards, and preprocesses images if the settings ask."""

    def __init__(self, env: gymnasium.Env[Any, Any], settings: EnvSettings, pool: bool = False) -> None:
        super().__init__(env)
        self._skip, self._pool = settings.frame_skip or 1, pool
        self._frames = preprocessor(settings) if changes_images(settings) else None
        self.observation_space = preprocessed_space(env.observation_space, settings)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self._frames.reset(obs) if self._frames else obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total = 0.0
        obs: Any = None
        for _ in range(self._skip):
            previous = obs if self._pool else None
            obs, reward, terminated, truncated, info = results.step(self.env.step, action)
            total += reward
            if terminated or truncated:
                break
        return self._frames.step(obs, previous) if self._frames else obs, total, terminated, truncated, info
