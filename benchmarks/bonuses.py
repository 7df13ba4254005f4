"""Random network distillation (Burda et al., 2019) as a user's bonus, to compare with the built-in ones."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import paddle
from paddle import nn

from parl_agents.agents import Bonus


class Distillation(Bonus):
    """Pays the error with which a network predicts a fixed random one on the next observation."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        super().__init__(observation_space, action_space)
        is_dict = isinstance(observation_space, gymnasium.spaces.Dict)
        self.keys = list(observation_space.spaces) if is_dict else []
        parts = [observation_space[key] for key in self.keys] or [observation_space]
        size = sum(int(np.prod(part.shape)) for part in parts)
        self.target, self.predictor = (
            nn.Sequential(nn.Linear(size, 128), nn.ReLU(), nn.Linear(128, 64)) for _ in range(2)
        )
        self.optimizer = paddle.optimizer.SGD(0.05, parameters=self.predictor.parameters())
        self.sums = np.zeros((3, size))

    def __call__(self, rollout: Any) -> np.ndarray:
        parts = [rollout.obs[key] for key in self.keys] or [rollout.obs]
        x = np.concatenate([part[1:].reshape(rollout.valid.size, -1) for part in parts], 1, dtype=float)
        self.sums += [(x**power).sum(0) for power in range(3)]
        mean, square = self.sums[1:] / self.sums[0]
        x = paddle.to_tensor(((x - mean) / np.sqrt(abs(square - mean**2) + 1e-12)).clip(-5, 5), "float32")
        errors = []
        for piece in x.chunk(4):
            errors.append((self.predictor(piece) - self.target(piece).detach()).square().mean(1))
            errors[-1].sum().scale(16 / len(piece)).backward()
            self.optimizer.step()
            self.optimizer.clear_grad()
        return paddle.concat(errors).numpy().reshape(rollout.valid.shape) * ~rollout.first[1:]

    def get_state(self) -> dict[str, np.ndarray]:
        return {"sums": self.sums} | {str(i): one.numpy() for i, one in enumerate(self._parameters())}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.sums = state["sums"].copy()
        for i, one in enumerate(self._parameters()):
            one.set_value(state[str(i)])

    def _parameters(self) -> list[paddle.Tensor]:
        return [*self.target.parameters(), *self.predictor.parameters()]
