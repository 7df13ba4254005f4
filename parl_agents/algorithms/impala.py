"""IMPALA: actor-critic on rollouts from older weights, corrected by V-trace (Espeholt et al., 2018)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from parl_agents.algorithms import parl_calls, returns
from parl_agents.algorithms.batches import sequences
from parl_agents.algorithms.learner import Loss, LossOutput, built_in
from parl_agents.algorithms.on_policy import OnPolicy
from parl_agents.data.rollout import Rollout
from parl_agents.settings.algorithms import IMPALASettings

_ROUNDING = 1e-3
"""Without any lag, log ρ still differs from 0 by up to this much, which does not count as clipping."""


@built_in
class IMPALA(OnPolicy[IMPALASettings]):
    """IMPALA computes V-trace anew for each gradient, so it can learn from a rollout more than once.

    The positional arguments are PARL's. `sample_batch_steps` is the length of the sequences that `learn`
    takes.
    """

    settings_class = IMPALASettings
    compilable = True

    def __init__(
        self,
        model: paddle.nn.Layer,
        sample_batch_steps: int | None = None,
        gamma: float | None = None,
        vf_loss_coeff: float | None = None,
        clip_rho_threshold: float | None = None,
        clip_pg_rho_threshold: float | None = None,
        **settings: Any,
    ) -> None:
        settings |= parl_calls.given(
            gamma=gamma,
            vf_loss_coeff=vf_loss_coeff,
            clip_rho_threshold=clip_rho_threshold,
            clip_pg_rho_threshold=clip_pg_rho_threshold,
        )
        super().__init__(model, **settings)
        self.sample_batch_steps = sample_batch_steps

    def batches(self, rollout: Rollout) -> list[Rollout]:
        s = self.settings
        return [one for _ in range(s.epochs) for one in sequences(rollout, s.minibatch_size)]

    def loss(self, batch: Rollout) -> LossOutput:
        new = self.evaluate_actions(batch)
        log_rho = new.log_prob.detach() - batch.extras["log_prob"]
        estimate = self.vtrace(self.transitions(batch, new.values, new.state), log_rho)
        output = self.policy_gradient_loss(new, estimate, batch.valid, log_rho)
        is_clipped = log_rho > math.log(self.settings.clip_rho_threshold) + _ROUNDING
        return output._replace(metrics=output.metrics | {"clipped_rho": is_clipped.astype("float32")})

    def vtrace(self, steps: returns.Transitions, log_rho: Tensor) -> returns.Estimate:
        """Return V-trace's advantages and targets. `log_rho` is log(π / μ)."""
        s = self.settings
        return returns.vtrace(
            steps, log_rho, s.gamma, s.vtrace_lambda, s.clip_rho_threshold, s.clip_pg_rho_threshold
        )

    def gradients(self, batch: Any, **losses: Loss) -> list[tuple[LossOutput, Tensor]]:
        """With `sum_loss`, turn the gradient of each mean into that of the sum. The metrics stay means."""
        found = super().gradients(batch, **losses)
        if not self.settings.sum_loss:
            return found
        steps = np.array([batch.valid.numpy().sum()], np.float64)
        total = float((self.peers.mesh.all_gather(steps) if self.peers else steps).sum())
        return [(output, total * gradient) for output, gradient in found]

    # PARL's calls, on flat batches.
    learn = parl_calls.learn_impala
    sample = parl_calls.sample
