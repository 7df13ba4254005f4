"""A small navigation task, registered as `GridNavigation-v0`."""

from __future__ import annotations

from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

from parl_agents.errors import InputError

_MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
_STEP_COST = 0.01


class GridNavigation(gymnasium.Env[dict[str, np.ndarray], int]):
    """A small navigation task: walk to a destination in a walled square with pillars in it.

    The four actions move up, right, down and left. The observation has the keys `view`, the walls around
    the agent, and `destination`, the rows and columns to go as fractions of the square's side. Arriving
    gives a reward of 1 and ends the episode, and every other step gives -0.01. Pillars touch neither each
    other nor the wall, so there is always a path.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": []}  # type: ignore[misc]

    def __init__(self, size: int = 8, pillars: int = 4, view_radius: int = 2) -> None:
        if size < 2 or pillars < 0 or view_radius < 1:
            raise InputError("GridNavigation needs size >= 2, pillars >= 0 and view_radius >= 1.")
        self._size, self._pillars, self._radius = size, pillars, view_radius
        side = 2 * view_radius + 1
        self.action_space = spaces.Discrete(len(_MOVES))  # type: ignore[assignment]
        self.observation_space = spaces.Dict(
            view=spaces.Box(0.0, 1.0, (side, side)), destination=spaces.Box(-1.0, 1.0, (2,))
        )  # type: ignore[assignment]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        super().reset(seed=seed)
        self._walls = np.pad(np.zeros((self._size, self._size), np.float32), self._radius, constant_values=1)
        for _ in range(self._pillars):
            row, column = self.np_random.integers(self._size, size=2) + self._radius
            if not self._walls[row - 1 : row + 2, column - 1 : column + 2].any():
                self._walls[row, column] = 1
        self._position, self._destination = self.np_random.choice(
            np.argwhere(self._walls == 0), 2, replace=False
        )
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        target = self._position + _MOVES[action]
        if not self._walls[tuple(target)]:
            self._position = target
        arrived = bool((self._position == self._destination).all())
        return self._observe(), 1.0 if arrived else -_STEP_COST, arrived, False, {"is_success": arrived}

    def _observe(self) -> dict[str, np.ndarray]:
        (row, column), reach = self._position, self._radius
        return {
            "view": self._walls[row - reach : row + reach + 1, column - reach : column + reach + 1].copy(),
            "destination": ((self._destination - self._position) / self._size).astype(np.float32),
        }
