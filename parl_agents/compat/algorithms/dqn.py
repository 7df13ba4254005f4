"""PARL's DQN and DDQN."""

from __future__ import annotations

import copy
from collections.abc import Callable

import paddle
from paddle import Tensor, nn

from parl_agents.algorithms import losses
from parl_agents.compat.algorithms.base import Adapter, adam, mse, one_step_target


class DQN(Adapter):
    """`model(obs)` gives each action's value."""

    gamma: float
    lr: float
    _double = False

    def __init__(self, model: nn.Layer, gamma: float | None = None, lr: float | None = None) -> None:
        super().__init__(model, ["forward"], gamma=gamma, lr=lr)
        self.target_model = copy.deepcopy(model)
        self.mse_loss: Callable[[Tensor, Tensor], Tensor] = mse
        self.optimizer = adam(self.lr, model.parameters())

    def predict(self, obs: Tensor) -> Tensor:
        """The action values."""
        return self.model(obs)

    def learn(
        self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminal: Tensor
    ) -> Tensor:
        """One step on the mean squared TD error, which it gives."""
        return self._minimize(self.optimizer, self._loss, obs, action, reward, next_obs, terminal)

    def sync_target(self) -> None:
        self._steps.follow(self.target_model, self.model, 1.0)

    def _loss(
        self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminal: Tensor
    ) -> Tensor:
        q = losses.action_value(self.model(obs), action.flatten())
        with paddle.no_grad():
            next_q = self.target_model(next_obs)
            best = losses.greedy_value(next_q, self.model(next_obs) if self._double else next_q)
            y = one_step_target(reward, terminal, self.gamma, best)
        return self.mse_loss(q.unsqueeze(1), y.unsqueeze(1))


class DDQN(DQN):
    """The online model picks the next action."""

    _double = True
