"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

from __future__ import annotations

from paddle import Tensor

from parl_agents._nests import Nest
from parl_agents.algorithms import losses
from parl_agents.algorithms.learner import LossOutput, built_in
from parl_agents.algorithms.off_policy import ContinuousActorCritic, min_q, q_values
from parl_agents.core.bases import Hooks
from parl_agents.data.transitions import TransitionBatch
from parl_agents.models import noise
from parl_agents.models.off_policy import TD3Model
from parl_agents.settings.off_policy import TD3Settings


@built_in
class TD3(ContinuousActorCritic[TD3Settings]):
    """TD3's `model.policy(obs)` gives the action.

    With one critic, no target noise and no delay, this is DDPG (Lillicrap et al., 2016).
    """

    settings_class = TD3Settings
    model_class = TD3Model
    compilable = True

    def critic_loss(self, batch: TransitionBatch) -> LossOutput:
        """Return the critics' squared errors against their common target."""
        with self.inference():
            y = self.td_target(batch)
        return self.bellman_error(batch, y)

    def td_target(self, batch: TransitionBatch) -> Tensor:
        """Return the target of clipped double Q-learning (equation 10), smoothed by noise (equation 14)."""
        s = self.settings
        action = losses.noisy(self.target.policy(batch.next_obs), s.target_noise, s.target_noise_clip)
        return batch.reward + batch.discount * min_q(self.target, batch.next_obs, action)

    def actor_loss(self, batch: TransitionBatch) -> LossOutput:
        """Return the loss of the deterministic policy gradient, through the first critic."""
        action, q1 = self.model.policy(batch.obs), Hooks(self.model).Q1
        loss = -(q1(batch.obs, action) if q1 else q_values(self.model, batch.obs, action)[0]).mean()
        return LossOutput(loss, {"pi_loss": loss})

    def train_step(self, batch: TransitionBatch) -> None:
        """Follow algorithm 1, with its delayed policy updates."""
        self.minimize(batch, critic=self.critic_loss)
        if self.updates % self.settings.policy_delay == 0:
            self.minimize(batch, actor=self.actor_loss)
            self.target.soft_update(self.settings.tau)

    def predict(self, obs: Nest) -> Tensor:
        return self.model.policy(obs)

    def explore(self, obs: Nest) -> Tensor:
        action = self.model.policy(obs)
        return (action + self.settings.exploration_noise * noise.normal(action.shape)).clip(-1.0, 1.0)
