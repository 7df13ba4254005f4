"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from parl_agents._nests import Nest
from parl_agents.algorithms.control import ContinuousActorCritic
from parl_agents.backend.gradients import Outcome
from parl_agents.backend.optimizer import Group
from parl_agents.data.transitions import TransitionBatch
from parl_agents.errors import InputError
from parl_agents.models.action_values import SACModel
from parl_agents.models.distributions.continuous import squashed_sample
from parl_agents.models.outputs import check_shape
from parl_agents.settings.off_policy import SACSettings


class _Temperature(paddle.nn.Layer):
    def __init__(self, start: float) -> None:
        super().__init__()
        self.log = self.create_parameter(
            [1], default_initializer=paddle.nn.initializer.Constant(math.log(start))
        )

    def forward(self) -> Tensor:
        return self.log.detach().exp()


class SAC(ContinuousActorCritic[SACSettings]):
    """The model's `policy(obs)` gives the mean and the log scale of a Gaussian, whose tanh is the action.

    Critics and actor take their gradients at the same weights, so that each can have a core.
    """

    settings_class = SACSettings
    model_class = SACModel

    def __init__(self, model: paddle.nn.Layer, **settings: Any) -> None:
        super().__init__(model, **settings)
        self.temperature = _Temperature(self.settings.entropy_coeff)

    def predict(self, obs: Nest) -> Tensor:
        return self.model.policy(obs)[0].tanh()

    def explore(self, obs: Nest) -> Tensor:
        return squashed_sample(*self.model.policy(obs))[0]

    def improve(self, sample: TransitionBatch) -> Outcome:
        outcome = self._minimize_together({"critic": self.critic_loss, "actor": self.actor_loss}, sample)
        self.target.follow(self.settings.tau)
        return outcome

    def next_values(self, next_obs: Nest) -> Tensor:
        action, log_prob = squashed_sample(*self.model.policy(next_obs))
        return self.least_value(self.target.model, next_obs, action) - self.temperature() * log_prob

    def actor_loss(self, sample: TransitionBatch) -> tuple[Tensor, Outcome]:
        """And the temperature's, which rises while the entropy is below its target."""
        s, temperature = self.settings, self.temperature()
        action, log_prob = squashed_sample(*self.model.policy(sample.obs))
        entropy = -log_prob.mean()
        loss = pi_loss = -self.least_value(self.model, sample.obs, action).mean() - temperature * entropy
        if s.learn_temperature:
            wanted = -self.action_size if s.target_entropy is None else s.target_entropy
            loss = pi_loss + self.temperature.log * (entropy.detach() - wanted)
        return loss, Outcome(None, {"pi_loss": pi_loss, "entropy": entropy, "temperature": temperature})

    def get_state(self) -> dict[str, np.ndarray]:
        return super().get_state() | {"log_temperature": self.temperature.log.numpy()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().set_state(state)
        self.temperature.log.set_value(state["log_temperature"])

    def _learned(self) -> dict[str, Group]:
        groups = super()._learned()
        return groups | {"actor": ([*groups["actor"][0], self.temperature.log], 1.0)}

    def _own_layers(self) -> Sequence[paddle.nn.Layer]:
        return [self.temperature]

    def _followed(self) -> Sequence[str]:
        return ["critic"]

    def _check_policy(self, output: Any, shape: list[int]) -> None:
        if not isinstance(output, (tuple, list)) or len(output) != 2:
            raise InputError("For SAC, the model's policy must give a pair: the mean and the log scale.")
        check_shape("mean action", output[0], shape)
        check_shape("log scale", output[1], shape, shape[1:], [1, shape[1]])
