"""Proximal policy optimisation with the clipped objective (Schulman et al., 2017)."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents import schedules
from parl_agents.algorithms import losses, returns
from parl_agents.algorithms.batches import Batch, shuffled
from parl_agents.algorithms.learner import LossOutput, built_in, means, scheduled
from parl_agents.algorithms.on_policy import OnPolicy
from parl_agents.data.rollout import Rollout
from parl_agents.errors import InputError
from parl_agents.settings.algorithms import PPOSettings

_MOST_IMPORTANCE = 2.0
"""Importance weights are truncated, so that one unlikely action cannot decide a gradient."""


@built_in
class PPO(OnPolicy[PPOSettings]):
    """PPO takes several epochs of minibatch steps on each rollout. π_old is the policy at the update's start.

    Where the acting policy μ was older than that, importance weights π_old / μ make up the difference, as in
    the decoupled objective of Hilton et al. (2022). Without lag they are 1.
    """

    settings_class = PPOSettings
    compilable = True
    records_values = True

    @scheduled
    def clip_range(self) -> float:
        """The clipping range ε now, after its schedule."""
        return self.settings.clip_range * schedules.factor(self.settings.clip_schedule, self.progress)

    def scheduled(self) -> dict[str, float]:
        return super().scheduled() | {"clip_range": self.clip_range}

    def loss(self, batch: Batch) -> LossOutput:
        """Return the objective of equation 9, negated."""
        s, old, new = self.settings, batch.old, self.evaluate_actions(batch)

        log_ratio = new.log_prob - old["log_prob"]
        advantages = old["importance"] * self.normalized(batch.advantages, batch.valid)
        pi_loss = losses.clipped_surrogate(log_ratio, advantages, self.clip_range)

        if s.value_clip_range is None:
            vf_loss = losses.value_error(new.values, batch.targets)
        else:
            vf_loss = losses.clipped_value_error(new.values, old["values"], batch.targets, s.value_clip_range)

        entropy = new.policy.entropy()

        total = pi_loss + s.vf_loss_coeff * vf_loss - self.entropy_bonus(entropy)
        terms = {
            "pi_loss": pi_loss,
            "vf_loss": vf_loss,
            "entropy": entropy,
            "kl": losses.sampled_kl(log_ratio),
            "clip_fraction": (log_ratio.expm1().abs() > self.clip_range).astype("float32"),
            **self.advantage_terms(batch.advantages),
        }
        return self.mean_loss(total, new, batch.valid, batch.targets, **terms)

    def estimate(self, rollout: Rollout, is_current: bool) -> Batch:
        """Return the steps with their advantages by GAE (equation 11), and what π_old says of each."""
        with self.inference():
            if is_current and "value" in rollout.extras:  # A pass through the model would say the same.
                log_prob, values = rollout.extras["log_prob"], rollout.extras["value"]
                state = rollout.last_state
            else:
                _, log_prob, values, state, _ = self.evaluate_actions(rollout)
        steps = self.transitions(rollout, values, state)
        advantages, targets = returns.checked(self.gae(steps), values.shape)
        obs, first, mask = nests.index((rollout.obs, rollout.first, rollout.action_mask), slice(-1))
        old = _old(log_prob, values, rollout.extras["log_prob"])
        taken = obs, first, rollout.action, rollout.valid
        return Batch(*taken, advantages, targets, mask, old, rollout.state, rollout.reward, rollout.task)

    def gae(self, steps: returns.Transitions) -> returns.Estimate:
        """Return the generalised advantages and the value targets."""
        return returns.gae(steps, self.current_gamma, self.settings.gae_lambda)

    def batches(self, rollout: Rollout | Batch) -> Iterator[Batch]:
        """Yield several epochs of minibatches, as in algorithm 1."""
        s = self.settings
        batch = self.estimate(rollout, rollout.is_current) if isinstance(rollout, Rollout) else rollout
        for epoch in range(s.epochs):
            if epoch and s.recompute_advantages and isinstance(rollout, Rollout):
                batch = dataclasses.replace(self.estimate(rollout, is_current=False), old=batch.old)
            yield from shuffled(batch, s.minibatch_size)

    def stops_early(self, output: LossOutput, batch: Batch) -> bool:
        if self.settings.target_kl is None:
            return False
        if (kl := means([output], [batch.valid.numpy()]).get("kl")) is None:
            raise InputError(
                f"target_kl needs the metric kl, which {type(self).__name__}.loss does not give."
            )
        return kl > self.settings.target_kl

    def update_on_batch(self, batch: Batch) -> dict[str, float]:
        with self.inference():
            now = self.evaluate_actions(batch)
        return self.update(dataclasses.replace(batch, old=_old(now.log_prob, now.values, now.log_prob)))


def _old(log_prob: Tensor, values: Tensor, acting_log_prob: Tensor) -> dict[str, Tensor]:
    importance = (log_prob - acting_log_prob).exp().clip(max=_MOST_IMPORTANCE)
    return {"log_prob": log_prob, "values": values, "importance": importance}
