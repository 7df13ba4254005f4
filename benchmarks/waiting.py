"""An environment that only waits, so that many actors fit on few cores."""

import time
from typing import Any

import gymnasium
import numpy as np


class Waiting(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (4,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, seconds: float = 0.05) -> None:
        self._seconds = seconds

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return np.zeros(4, np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        time.sleep(self._seconds)
        return np.zeros(4, np.float32), float(action), self.np_random.random() < 0.05, False, {}
