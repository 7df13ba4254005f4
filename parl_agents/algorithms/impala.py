"""IMPALA: actor-critic on rollouts from older weights, corrected by V-trace (Espeholt et al., 2018)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import paddle
from paddle import Tensor

from parl_agents.algorithms import minibatches, parl_calls, returns
from parl_agents.algorithms.diagnostics import Report
from parl_agents.algorithms.losses import Loss
from parl_agents.algorithms.on_policy import OnPolicy, Replay
from parl_agents.data.rollout import Rollout
from parl_agents.errors import InputError
from parl_agents.models.distributions import Categorical
from parl_agents.settings.algorithms import IMPALASettings


class IMPALA(OnPolicy[IMPALASettings]):
    """V-trace is computed anew for each gradient, so a rollout can be learned from more than once."""

    settings_class = IMPALASettings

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

    def batches(self, rollout: Rollout) -> Iterator[Rollout]:
        for _ in range(self.settings.epochs):
            yield from minibatches.sequences(rollout, self.settings.minibatch_size)

    def loss(self, batch: Rollout) -> Report:
        replay = self.replay(batch)
        log_rho = replay.log_prob.detach() - batch.extras["log_prob"]
        return self.policy_gradient_loss(
            replay,
            self._vtrace(self.transitions(batch, replay.values, replay.state), log_rho),
            batch.valid,
            log_rho,
        )

    def _vtrace(self, steps: returns.Transitions, log_rho: Tensor) -> returns.Estimate:
        s = self.settings
        return returns.vtrace(
            steps, log_rho, s.gamma, s.vtrace_lambda, s.clip_rho_threshold, s.clip_pg_rho_threshold
        )

    # PARL's calls, on flat batches.

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities and the logits."""
        choice = parl_calls.choice(self, obs)
        return choice.probs(), choice.logits

    def learn(
        self,
        obs: Tensor,
        actions: Tensor,
        behaviour_logits: Tensor,
        rewards: Tensor,
        dones: Tensor,
        learning_rate: float,
        entropy_coeff: float,
    ) -> tuple[Loss, Tensor]:
        """One step on sequences laid end to end, each of whose last steps only bootstraps.

        Losses are sums, and `entropy_coeff` is negative. Gives them, and the mean KL(target ‖ behaviour).
        """
        length = self.sample_batch_steps
        if length is None or length < 2 or len(obs) % length:
            raise InputError(
                "learn needs whole sequences of sample_batch_steps >= 2; "
                f"got {len(obs)} steps and sample_batch_steps={length}."
            )

        def time_major(flat: Tensor) -> Tensor:
            return flat.reshape([-1, length, *flat.shape[1:]]).moveaxis(0, 1)

        policy, values, state, _ = self.network.unroll(*parl_calls.as_one_step(self, obs))
        logits, values = time_major(policy.parameters()["logits"][0]), time_major(values[0])
        behaviour_logits = time_major(behaviour_logits)
        kl = Categorical(logits).kl(Categorical(behaviour_logits)).mean().detach()

        actions, rewards, dones = (time_major(flat)[:-1] for flat in (actions, rewards, dones.astype("bool")))
        target = Categorical(logits[:-1])
        replay = Replay(target, target.log_prob(actions), values[:-1], state)
        steps = returns.Transitions(values[:-1], values[1:], rewards, dones, paddle.zeros_like(dones))
        estimate = self._vtrace(steps, replay.log_prob - Categorical(behaviour_logits[:-1]).log_prob(actions))
        return parl_calls.learn(self, replay, estimate, learning_rate, entropy_coeff), kl
