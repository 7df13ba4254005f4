"""Stands in for the environment of a run that has only a dataset."""

from __future__ import annotations

from typing import Any

import gymnasium

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces


class Absent(gymnasium.Env[Any, Any]):
    """It has spaces, and cannot be stepped."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return nests.index(spaces.blank(self.observation_space, 1), 0), {}
