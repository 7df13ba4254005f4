"""IMPALA: actor-critic on rollouts from older weights, corrected by V-trace (Espeholt et al., 2018)."""

from __future__ import annotations

from paddle import Tensor

from parl_agents.algorithms import minibatches, returns
from parl_agents.algorithms.metrics import LossOutput
from parl_agents.algorithms.parl_calls import IMPALACalls
from parl_agents.data.rollout import Rollout
from parl_agents.settings.algorithms import IMPALASettings


class IMPALA(IMPALACalls):
    """V-trace is computed anew for each gradient, so a rollout can be learned from more than once."""

    settings_class = IMPALASettings
    compilable = True

    def batches(self, rollout: Rollout) -> list[Rollout]:
        s = self.settings
        return [one for _ in range(s.epochs) for one in minibatches.sequences(rollout, s.minibatch_size)]

    def loss(self, batch: Rollout) -> LossOutput:
        new = self.evaluate_actions(batch)
        log_rho = new.log_prob.detach() - batch.extras["log_prob"]
        estimate = self.vtrace(self.transitions(batch, new.values, new.state), log_rho)
        return self.policy_gradient_loss(new, estimate, batch.valid, log_rho)

    def vtrace(self, steps: returns.Transitions, log_rho: Tensor) -> returns.Estimate:
        s = self.settings
        return returns.vtrace(
            steps, log_rho, s.gamma, s.vtrace_lambda, s.clip_rho_threshold, s.clip_pg_rho_threshold
        )
