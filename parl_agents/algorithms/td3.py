"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from parl_agents._nests import Nest
from parl_agents.algorithms.control import ContinuousActorCritic
from parl_agents.backend.gradients import Outcome
from parl_agents.data.transitions import TransitionBatch
from parl_agents.models.action_values import TD3Model
from parl_agents.models.outputs import check_shape
from parl_agents.settings.off_policy import TD3Settings


class TD3(ContinuousActorCritic[TD3Settings]):
    """The model's `policy(obs)` gives the action.

    With one critic, no target noise and no delay, this is DDPG (Lillicrap et al., 2016).
    """

    settings_class = TD3Settings
    model_class = TD3Model

    def predict(self, obs: Nest) -> Tensor:
        return self.model.policy(obs)

    def explore(self, obs: Nest) -> Tensor:
        return _noisy(self.model.policy(obs), self.settings.exploration_noise, limit=2.0)

    def improve(self, sample: TransitionBatch) -> Outcome:
        errors, metrics = self.minimize("critic", self.critic_loss, sample)
        if self.updates % self.settings.policy_delay == 0:
            metrics |= self.minimize("actor", self.actor_loss, sample).metrics
            self.target.follow(self.settings.tau)
        return Outcome(errors, metrics)

    def next_values(self, next_obs: Nest) -> Tensor:
        s, target = self.settings, self.target.model
        action = _noisy(target.policy(next_obs), s.target_noise, s.target_noise_clip)
        return self.least_value(target, next_obs, action)

    def actor_loss(self, sample: TransitionBatch) -> tuple[Tensor, Outcome]:
        action = self.model.policy(sample.obs)
        if hasattr(self.model, "Q1"):  # The first critic alone.
            loss = -self.model.Q1(sample.obs, action).mean()
        else:
            loss = -self.values(self.model, sample.obs, action)[0].mean()
        return loss, Outcome(None, {"pi_loss": loss})

    def _check_policy(self, output: Any, shape: list[int]) -> None:
        check_shape("actions", output, shape)


def _noisy(action: Tensor, scale: float, limit: float) -> Tensor:
    return (action + (scale * paddle.randn(action.shape)).clip(-limit, limit)).clip(-1.0, 1.0)
