"""Deep Q-learning (Mnih et al., 2015), also with quantile regression (Dabney et al., 2018)."""

from __future__ import annotations

import paddle
from paddle import Tensor

from parl_agents._nests import Nest
from parl_agents.algorithms import losses
from parl_agents.algorithms.learner import LossOutput, built_in, computed
from parl_agents.algorithms.off_policy import OffPolicy
from parl_agents.data.transitions import TransitionBatch
from parl_agents.models.distributions import Categorical, Distribution, masked
from parl_agents.models.off_policy import QModel
from parl_agents.models.outputs import check_shape
from parl_agents.settings.off_policy import DQNSettings


@built_in
class DQN(OffPolicy[DQNSettings]):
    """DQN's `model(obs)` gives each action's value, or its quantiles. Masks hold in acting and in targets."""

    settings_class = DQNSettings
    model_class = QModel
    model_methods = ("forward(obs)",)
    optimizer_names = ("model",)
    compilable = True

    def loss(self, batch: TransitionBatch) -> LossOutput:
        """Return the TD loss. Quantiles, if there are any, lead: then the same lines serve each of them."""
        with self.inference():
            y = self.td_target(batch)
        q = losses.action_value(_leading(self.model(batch.obs)), batch.action)
        if q.ndim == 1:
            errors = (losses.huber if self.settings.huber_loss else losses.value_error)(q, y)
        else:
            errors, q, y = quantile_huber(q, y), q.mean(0), y.mean(0)
        loss = batch.mean(errors)
        return LossOutput(loss, {"vf_loss": loss, "mean_value": y}, q - y)

    def td_target(self, batch: TransitionBatch) -> Tensor:
        """Return the reward plus the discounted value of the best next action, as [N] or [quantiles, N].

        In double Q-learning (van Hasselt et al., 2016), the online network picks that action.
        """
        next_q = self.target(batch.next_obs)
        picking = self.action_values(batch.next_obs) if self.settings.double else _mean(next_q)
        return batch.reward + batch.discount * losses.greedy_value(_leading(next_q), picking, batch.next_mask)

    def train_step(self, batch: TransitionBatch) -> None:
        self.minimize(batch, model=self.loss)
        if self.updates % self.settings.target_update_every == 0:
            self.target.soft_update(self.settings.tau)

    def select_action(self, obs: Nest, action_mask: Tensor | None, greedy: bool) -> Tensor:
        """Choose ε-greedily among the allowed actions."""
        q = self.action_values(obs)
        best = _among(q, action_mask).mode()
        if greedy:
            return best
        random = _among(paddle.zeros_like(q), action_mask).sample()
        return paddle.where(paddle.rand(best.shape) < self.epsilon, random, best)

    def action_values(self, obs: Nest) -> Tensor:
        """Return Q as [N, actions], also for a model that gives quantiles."""
        return _mean(self.model(obs))

    @computed
    def epsilon(self) -> float:
        """The probability of a random action now. It falls linearly once learning has started."""
        s = self.settings
        fallen = min(1.0, max(0, self.steps - s.learning_starts) / s.exploration_steps)
        return 1 - fallen * (1 - s.final_epsilon)

    def scheduled(self) -> dict[str, float]:
        return super().scheduled() | {"epsilon": self.epsilon}

    def check_model(self, obs: Nest, batch: int) -> None:
        q = self.model(obs)
        quantiles = q.shape[2:3] if paddle.is_tensor(q) else []
        check_shape(
            "values of each action's quantiles" if quantiles else "action values",
            q,
            [batch, int(self.action_space.n), *quantiles],
        )


def quantile_huber(quantiles: Tensor, targets: Tensor) -> Tensor:
    """Return QR-DQN's loss (Dabney et al., 2018, equation 10), with κ = 1. Both arguments are [K, N]."""
    count = quantiles.shape[0]
    tau = ((paddle.arange(count, dtype="float32") + 0.5) / count).reshape([count, 1, 1])
    u = targets.unsqueeze(0) - quantiles.unsqueeze(1)
    weight = (tau - (u < 0).astype("float32")).abs()
    return (weight * losses.huber(u, paddle.zeros_like(u))).mean(1).sum(0)


def _mean(q: Tensor) -> Tensor:
    return q if q.ndim == 2 else q.mean(2)


def _leading(q: Tensor) -> Tensor:
    return q if q.ndim == 2 else q.transpose([2, 0, 1])


def _among(values: Tensor, mask: Tensor | None) -> Distribution:
    return masked(Categorical(values), mask)
