"""Advantage actor-critic: the synchronous form of Mnih et al. (2016)."""

from __future__ import annotations

from parl_agents.algorithms import returns
from parl_agents.algorithms.metrics import LossOutput
from parl_agents.algorithms.parl_calls import A2CCalls
from parl_agents.data.rollout import Rollout
from parl_agents.settings.algorithms import A2CSettings


class A2C(A2CCalls):
    """One gradient step for each rollout."""

    settings_class = A2CSettings
    compilable = True
    learns_in_eval_mode = False

    def loss(self, batch: Rollout) -> LossOutput:
        new = self.evaluate_actions(batch)
        steps = self.transitions(batch, new.values, new.state)
        estimate = returns.gae(steps, self.settings.gamma, self.settings.gae_lambda)
        return self.policy_gradient_loss(new, estimate, batch.valid)
