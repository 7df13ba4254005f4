"""Deep Q-learning (Mnih et al., 2015)."""

from __future__ import annotations

import paddle
from paddle import Tensor

from parl_agents._nests import Nest
from parl_agents.algorithms import losses
from parl_agents.algorithms.metrics import LossOutput
from parl_agents.algorithms.off_policy import OffPolicy
from parl_agents.data.transitions import TransitionBatch
from parl_agents.models.action_values import QModel
from parl_agents.models.distributions import Categorical, Distribution
from parl_agents.models.distributions.base import masked
from parl_agents.models.outputs import check_shape
from parl_agents.settings.off_policy import DQNSettings


class DQN(OffPolicy[DQNSettings]):
    """`model(obs)` gives each action's value. No masked action is taken, or bootstrapped from."""

    settings_class = DQNSettings
    model_class = QModel
    model_methods = ("forward(obs)",)
    compilable = True

    def loss(self, batch: TransitionBatch) -> LossOutput:
        """In double Q-learning (van Hasselt et al., 2016), the online network picks the next action."""
        with self.inference():
            next_q = self.target(batch.next_obs)
            picking = self.model(batch.next_obs) if self.settings.double else next_q
            y = batch.reward + batch.discount * losses.greedy_value(next_q, picking, batch.next_mask)
        q = losses.action_value(self.model(batch.obs), batch.action)
        loss = batch.mean(losses.huber(q, y))
        return LossOutput(loss, {"vf_loss": loss, "mean_value": y}, q - y)

    def train_step(self, batch: TransitionBatch) -> None:
        self.minimize(batch, model=self.loss)
        if self.updates % self.settings.target_update_every == 0:
            self.target.soft_update(self.settings.tau)

    def select_action(self, obs: Nest, action_mask: Tensor | None, greedy: bool) -> Tensor:
        """ε-greedy."""
        q = self.model(obs)
        best = _among(q, action_mask).mode()
        if greedy:
            return best
        random = _among(paddle.zeros_like(q), action_mask).sample()
        return paddle.where(paddle.rand(best.shape) < self.epsilon, random, best)

    @property
    def epsilon(self) -> float:
        s = self.settings
        fallen = min(1.0, max(0, self.steps - s.learning_starts) / s.exploration_steps)
        return 1 - fallen * (1 - s.final_epsilon)

    def scheduled(self) -> dict[str, float]:
        return super().scheduled() | {"epsilon": self.epsilon}

    def check_model(self, obs: Nest, batch: int) -> None:
        check_shape("action values", self.model(obs), [batch, int(self.action_space.n)])


def _among(values: Tensor, mask: Tensor | None) -> Distribution:
    return masked(Categorical(values), mask)
