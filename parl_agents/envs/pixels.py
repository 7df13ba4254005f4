"""Frame skipping, resizing and stacking for any Gymnasium environment."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np

from parl_agents import _spaces as spaces
from parl_agents.envs import results
from parl_agents.errors import InputError
from parl_agents.preprocessors.frames import FramePreprocessor
from parl_agents.settings.groups import EnvSettings


def changes_images(settings: EnvSettings) -> bool:
    """Whether the settings ask for more than the images as they come."""
    return bool(settings.frame_size or settings.grayscale or (settings.frame_stack or 1) > 1)


def preprocessor(settings: EnvSettings) -> FramePreprocessor:
    return FramePreprocessor(settings.frame_size, settings.frame_stack or 1, settings.grayscale)


class FrameWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Repeats each action, adds up its rewards, and preprocesses images if the settings ask."""

    def __init__(self, env: gymnasium.Env[Any, Any], settings: EnvSettings, pool: bool = False) -> None:
        super().__init__(env)
        self._skip, self._pool = settings.frame_skip or 1, pool
        self._frames = preprocessor(settings) if changes_images(settings) else None
        if self._frames:
            space: Any = env.observation_space
            if not spaces.image_shape(space) or space.dtype != np.uint8:
                raise InputError(
                    f"frame_size, frame_stack and grayscale are for uint8 images, not {space}. "
                    "To stack other observations, add gymnasium.wrappers:FrameStackObservation to wrappers."
                )
            self.observation_space = gymnasium.spaces.Box(
                0, 255, self._frames.reset(space.low).shape, np.uint8
            )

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
