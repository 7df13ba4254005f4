"""Advantage actor-critic: the synchronous form of Mnih et al. (2016)."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from parl_agents.algorithms import parl_calls, returns
from parl_agents.algorithms.diagnostics import Report
from parl_agents.algorithms.on_policy import OnPolicy, Replay
from parl_agents.data.rollout import Rollout
from parl_agents.models.distributions import Categorical
from parl_agents.settings.algorithms import A2CSettings


class A2C(OnPolicy[A2CSettings]):
    """One gradient for each rollout."""

    settings_class = A2CSettings

    def __init__(self, model: paddle.nn.Layer, vf_loss_coeff: float | None = None, **settings: Any) -> None:
        super().__init__(model, **parl_calls.given(vf_loss_coeff=vf_loss_coeff), **settings)

    def loss(self, batch: Rollout) -> Report:
        replay = self.replay(batch)
        estimate = returns.gae(
            self.transitions(batch, replay.values, replay.state),
            self.settings.gamma,
            self.settings.gae_lambda,
        )
        return self.policy_gradient_loss(replay, estimate, batch.valid)

    # PARL's calls, on flat batches.

    def learn(
        self,
        obs: Tensor,
        actions: Tensor,
        advantages: Tensor,
        target_values: Tensor,
        learning_rate: float,
        entropy_coeff: float,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """One step on summed losses, with a negative `entropy_coeff`. Gives total, pi, vf, entropy."""
        policy, values, state, _ = self.network.unroll(*parl_calls.as_one_step(self, obs))
        replay = Replay(policy, policy.log_prob(actions.unsqueeze(0)), values, state)
        estimate = returns.Estimate(advantages.reshape(values.shape), target_values.reshape(values.shape))
        loss = parl_calls.learn(self, replay, estimate, learning_rate, entropy_coeff)
        return loss.total_loss, loss.pi_loss, loss.vf_loss, loss.entropy

    def prob_and_value(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        policy, values, *_ = self.network.unroll(*parl_calls.as_one_step(self, obs))
        return Categorical(policy.parameters()["logits"][0]).probs(), values[0]

    def predict(self, obs: Tensor) -> Tensor:
        return parl_calls.choice(self, obs).mode()

    def value(self, obs: Tensor) -> Tensor:
        return self.network.values(*parl_calls.as_one_step(self, obs))[0]
