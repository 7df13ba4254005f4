"""REINFORCE (Williams, 1992) on batches of whole episodes."""

from __future__ import annotations

import paddle

from parl_agents.algorithms import returns
from parl_agents.algorithms.learner import LossOutput, built_in
from parl_agents.algorithms.on_policy import OnPolicy
from parl_agents.data.rollout import Rollout
from parl_agents.settings.algorithms import REINFORCESettings


@built_in
class REINFORCE(OnPolicy[REINFORCESettings]):
    """REINFORCE follows the discounted return, which is GAE with λ = 1. Without a baseline, values are 0."""

    settings_class = REINFORCESettings
    compilable = True
    learns_in_eval_mode = False

    @property
    def needs_critic(self) -> bool:
        return self.settings.baseline

    def loss(self, batch: Rollout) -> LossOutput:
        new = self.evaluate_actions(batch)
        if self.settings.baseline:
            steps = self.transitions(batch, new.values, new.state)
            return self.policy_gradient_loss(new, self.discounted_returns(steps), batch.valid)
        zeros = paddle.zeros_like(batch.reward)
        steps = returns.Transitions(zeros, zeros, batch.reward, batch.terminated, batch.truncated)
        estimate = returns.checked(self.discounted_returns(steps), zeros.shape)
        # There is no critic, so the value error is made 0, and is not reported.
        output = self.policy_gradient_loss(new._replace(values=estimate.targets), estimate, batch.valid)
        del output.metrics["vf_loss"]
        return output._replace(td_error=None)

    def discounted_returns(self, steps: returns.Transitions) -> returns.Estimate:
        """Return each step's discounted return as its target, and its advantage over the baseline."""
        return returns.gae(steps, self.settings.gamma, 1.0)
