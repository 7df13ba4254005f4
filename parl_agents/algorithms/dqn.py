"""Deep Q-learning (Mnih et al., 2015)."""

from __future__ import annotations

from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from parl_agents._nests import Nest
from parl_agents.algorithms.off_policy import OffPolicy
from parl_agents.backend.gradients import Outcome
from parl_agents.backend.optimizer import Group, trainable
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

    @property
    def epsilon(self) -> float:
        """The chance of a random action."""
        s = self.settings
        fallen = min(1.0, max(0, self.steps - s.learning_starts) / s.exploration_steps)
        return 1 - fallen * (1 - s.final_epsilon)

    def scheduled(self) -> dict[str, float]:
        return super().scheduled() | {"epsilon": self.epsilon}

    def choose(self, obs: Nest, action_mask: Tensor | None, greedy: bool) -> Tensor:
        values = self.model(obs)
        best = _among(values, action_mask).mode()
        if greedy:
            return best
        random = _among(paddle.zeros_like(values), action_mask).sample()
        return paddle.where(paddle.rand(best.shape) < self.epsilon, random, best)

    def improve(self, sample: TransitionBatch) -> Outcome:
        outcome = self.minimize("model", self.loss, sample)
        if self.updates % self.settings.target_update_every == 0:
            self.target.follow(self.settings.tau)
        return outcome

    def loss(self, sample: TransitionBatch) -> tuple[Tensor, Outcome]:
        """Huber's: half the squared error up to 1, and linear beyond."""
        with paddle.no_grad():
            next_values = self.target.model(sample.next_obs)
            choosing = self.model(sample.next_obs) if self.settings.double else next_values
            targets = sample.targets(_of(next_values, _among(choosing, sample.next_mask).mode()))
        values = _of(self.model(sample.obs), sample.action)
        loss = sample.mean(F.smooth_l1_loss(values, targets, reduction="none"))
        return loss, Outcome(values - targets, {"vf_loss": loss, "mean_value": targets})

    def _learned(self) -> dict[str, Group]:
        return {"model": (trainable(self.model.parameters()), 1.0)}

    def _check_model(self, action_space: Any, obs: Nest, batch: int) -> None:
        check_shape("action values", self.model(obs), [batch, int(action_space.n)])


def _among(values: Tensor, mask: Tensor | None) -> Distribution:
    return masked(Categorical(values), mask)


def _of(values: Tensor, action: Tensor) -> Tensor:
    return (values * F.one_hot(action, values.shape[1])).sum(1)
