"""Proximal policy optimisation with the clipped objective (Schulman et al., 2017)."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

import paddle
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents.algorithms import losses, minibatches, returns
from parl_agents.algorithms.diagnostics import Report
from parl_agents.algorithms.minibatches import Batch
from parl_agents.algorithms.on_policy import OnPolicy
from parl_agents.algorithms.traced_updates import TracedUpdate
from parl_agents.data.rollout import Rollout
from parl_agents.settings.algorithms import PPOSettings

_MOST_IMPORTANCE = 2.0
"""Importance weights are capped, so that one step that was unlikely cannot decide a gradient."""


class PPO(OnPolicy[PPOSettings]):
    """The ratio is clipped around the policy at the update's start.

    Where the acting policy was older than that, importance weights make up the difference, as in
    the decoupled objective of Hilton et al. (2022). Without lag they are 1.
    """

    settings_class = PPOSettings

    @property
    def records_values(self) -> bool:
        return self.settings.actor_values

    def update(self, rollout: Rollout | Batch) -> dict[str, float]:
        return (self._traced_update or super().update)(rollout)

    @functools.cached_property
    def _traced_update(self) -> TracedUpdate | None:
        # The KL stop decides in Python, for each minibatch.
        return TracedUpdate(self) if self._traceable and self.settings.target_kl is None else None

    def batches(self, rollout: Rollout | Batch) -> Iterator[Batch]:
        s = self.settings
        batch = (
            self._estimate(rollout, as_acted=rollout.is_current) if isinstance(rollout, Rollout) else rollout
        )
        self._too_far = False
        for epoch in range(s.epochs):
            if epoch and s.recompute_advantages and isinstance(rollout, Rollout):
                batch = dataclasses.replace(self._estimate(rollout, as_acted=False), old=batch.old)
            for minibatch in minibatches.shuffled(batch, s.minibatch_size):
                yield minibatch
                if self._too_far:
                    return

    def loss(self, batch: Batch) -> Report:
        s, old = self.settings, batch.old
        replay, weights = self.replay(batch), losses.mean_weights(batch.valid)
        log_ratio = replay.log_prob - old["log_prob"]
        advantages = old["importance"] * self.scaled(batch.advantages, weights)
        pi = losses.clipped_surrogate(log_ratio, advantages, s.clip_range)
        if s.value_clip_range is None:
            vf = losses.value_error(replay.values, batch.targets)
        else:
            vf = losses.clipped_value_error(replay.values, old["values"], batch.targets, s.value_clip_range)
        report = self.report(pi, vf, replay, batch.targets, weights, log_ratio)
        self._too_far = s.target_kl is not None and report.kl() > s.target_kl
        return report

    @paddle.no_grad()
    def _estimate(self, rollout: Rollout, as_acted: bool) -> Batch:
        if as_acted and "value" in rollout.extras:  # A pass through the model would say the same.
            log_prob, values, state = rollout.extras["log_prob"], rollout.extras["value"], rollout.last_state
        else:
            _, log_prob, values, state, _ = self.replay(rollout)
        steps = self.transitions(rollout, values, state)
        advantages, targets = returns.gae(steps, self.settings.gamma, self.settings.gae_lambda)
        obs, first, mask = nests.index((rollout.obs, rollout.first, rollout.action_mask), slice(-1))
        old = _old(log_prob, values, rollout.extras["log_prob"])
        return Batch(
            obs,
            first,
            rollout.action,
            rollout.valid,
            advantages,
            targets,
            mask,
            old,
            rollout.state,
            rollout.reward,
        )

    def update_on_batch(self, batch: Batch) -> dict[str, float]:
        with paddle.no_grad():
            replay = self.replay(batch)
        old = _old(replay.log_prob, replay.values, replay.log_prob)
        return self.update(dataclasses.replace(batch, old=old))


def _old(log_prob: Tensor, values: Tensor, acting_log_prob: Tensor) -> dict[str, Tensor]:
    """What the weights say before an update."""
    importance = (log_prob - acting_log_prob).exp().clip(max=_MOST_IMPORTANCE)
    return {"log_prob": log_prob, "values": values, "importance": importance}
