"""What a model with a `noise_size` is given beside each observation: the last action, and noise.

Both are recorded in the rollout, so the model stays a plain function, and a replay finds the same belief.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import paddle

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.data.rollout import Rollout
from parl_agents.preprocessors import actions


class FilterInputs:
    """The agent's state holds the model's as `memory`, beside `last_action`."""

    def __init__(self, action_space: Any, noise_size: int) -> None:
        self._action_space, self._noise_size = action_space, noise_size

    def initial_state(self, memory: Nest, batch: int) -> Nest:
        return self.state(
            memory, actions.from_env(self._action_space, spaces.blank(self._action_space, batch))
        )

    @staticmethod
    def state(memory: Nest, last_action: Nest) -> Nest:
        return {"memory": memory, "last_action": last_action}

    def for_step(self, obs: Nest, state: Nest, greedy: bool) -> tuple[Nest, Nest]:
        """The model's observation and state. Greedy acting takes the mean belief."""
        shape = [len(nests.leaves(obs)[0]), self._noise_size]
        noise = np.zeros(shape, np.float32) if greedy or not self._noise_size else paddle.randn(shape).numpy()
        return self.joined(obs, nests.map_leaves(np.array, state["last_action"]), noise), state["memory"]

    def for_rollout(self, rollout: Rollout) -> Rollout:
        """Rows that only bootstrap have no noise."""
        steps, columns = rollout.first.shape
        noise = np.zeros((steps, columns, self._noise_size), np.float32)
        noise[:-1] = rollout.extras.get("noise", 0)
        last_action = nests.concatenate([nests.index(rollout.state["last_action"], None), rollout.action])
        changed = {"obs": self.joined(rollout.obs, last_action, noise)}
        if rollout.final_obs is not None:
            final = self.for_step(rollout.final_obs, rollout.final_state, greedy=True)
            changed |= dict(zip(("final_obs", "final_state"), final, strict=True))
        states = {name: getattr(rollout, name)["memory"] for name in ("state", "last_state")}
        return dataclasses.replace(rollout, **changed, **states)

    def joined(self, obs: Nest, last_action: Nest, noise: Any) -> Nest:
        return {"obs": obs, "last_action": last_action} | ({"noise": noise} if self._noise_size else {})
