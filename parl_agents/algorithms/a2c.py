"""Advantage actor-critic: the synchronous form of Mnih et al. (2016)."""

from __future__ import annotations

from typing import Any

from paddle import nn

from parl_agents.algorithms import parl_calls, returns
from parl_agents.algorithms.learner import LossOutput, built_in
from parl_agents.algorithms.on_policy import OnPolicy
from parl_agents.data.rollout import Rollout
from parl_agents.settings.algorithms import A2CSettings


@built_in
class A2C(OnPolicy[A2CSettings]):
    """A2C takes one gradient step on each rollout. `vf_loss_coeff` may be positional, as in PARL."""

    settings_class = A2CSettings
    compilable = True
    learns_in_eval_mode = False

    def __init__(self, model: nn.Layer, vf_loss_coeff: float | None = None, **settings: Any) -> None:
        super().__init__(model, **parl_calls.given(vf_loss_coeff=vf_loss_coeff), **settings)

    def loss(self, batch: Rollout) -> LossOutput:
        new = self.evaluate_actions(batch)
        steps = self.transitions(batch, new.values, new.state)
        estimate = self.gae(steps)
        return self.policy_gradient_loss(new, estimate, batch.valid)

    def gae(self, steps: returns.Transitions) -> returns.Estimate:
        """Return the generalised advantages and the value targets."""
        return returns.gae(steps, self.settings.gamma, self.settings.gae_lambda)

    # PARL's calls, on flat batches.
    learn = parl_calls.learn_a2c
    predict = parl_calls.predict
    value = parl_calls.value
    prob_and_value = parl_calls.prob_and_value
