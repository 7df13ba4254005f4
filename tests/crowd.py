"""The environment of the stored run `stored/own-env/attention`."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Crowd(gymnasium.Env):
    """Shows one to three entities in five slots, and pays for naming the sign of their sum."""

    observation_space = spaces.Dict(
        me=spaces.Box(-np.inf, np.inf, (2,)),
        things=spaces.Box(-np.inf, np.inf, (5, 2)),
        things_mask=spaces.Box(0, 1, (5,)),
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        reward = float(action == self.is_positive)
        return self._observe(), reward, False, self.steps == 5, {}

    def _observe(self):
        mask = np.float32(np.arange(5) < self.np_random.integers(1, 4))
        things = np.float32(self.np_random.normal(0.5, 2, (5, 2)) * mask[:, None])
        self.is_positive = things.sum() > 0
        return {"me": np.float32(self.np_random.normal(3, 1, 2)), "things": things, "things_mask": mask}
