"""PARL's PolicyGradient and PPO."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor, nn

from parl_agents.algorithms import losses
from parl_agents.compat.algorithms.base import Adapter, adam
from parl_agents.models.distributions import Categorical, Distribution, Gaussian


class PolicyGradient(Adapter):
    """`model(obs)` gives the probabilities of the actions."""

    compilable = False  # Each episode has another length.

    def __init__(self, model: nn.Layer, lr: float) -> None:
        super().__init__(model, ["forward"], lr=lr)
        self.optimizer = adam(self.lr, model.parameters())

    def predict(self, obs: Tensor) -> Tensor:
        """The probabilities."""
        return self.model(obs)

    def learn(self, obs: Tensor, action: Tensor, reward: Tensor) -> Tensor:
        """`reward` is each step's return. Gives the loss."""
        return self._minimize(self.optimizer, self._loss, obs, action, reward)

    def _loss(self, obs: Tensor, action: Tensor, reward: Tensor) -> Tensor:
        weights = self.model(obs)
        log_prob = (losses.action_value(weights, action.flatten()) / weights.sum(-1)).log()
        return losses.policy_gradient(log_prob, reward.flatten()).mean()


class PPO(Adapter):
    """`model.policy(obs)` gives logits, or with `continuous_action` a Gaussian's mean and scale."""

    def __init__(
        self,
        model: nn.Layer,
        clip_param: float = 0.1,
        value_loss_coef: float = 0.5,
        entropy_coef: float = 0.01,
        initial_lr: float = 2.5e-4,
        eps: float = 1e-5,
        max_grad_norm: float = 0.5,
        use_clipped_value_loss: bool = True,
        norm_adv: bool = True,
        continuous_action: bool = False,
    ) -> None:
        super().__init__(model, ["policy", "value"], clip_param=clip_param, value_loss_coef=value_loss_coef)
        self._set_numbers(
            entropy_coef=entropy_coef, initial_lr=initial_lr, eps=eps, max_grad_norm=max_grad_norm
        )
        self.use_clipped_value_loss, self.norm_adv = use_clipped_value_loss, norm_adv
        self.continuous_action = continuous_action
        clip = nn.ClipGradByNorm(self.max_grad_norm)
        self.optimizer = adam(self.initial_lr, model.parameters(), epsilon=self.eps, grad_clip=clip)

    def predict(self, obs: Tensor) -> Tensor:
        return self._policy(obs).mode()

    def value(self, obs: Tensor) -> Tensor:
        return self.model.value(obs)

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The values, actions as [1, N, ...], their log probabilities as [1, N], and the entropy."""
        value, policy = self.model.value(obs), self._policy(obs)
        action, entropy = policy.sample().unsqueeze(0), policy.entropy()
        return value, action, policy.log_prob(action), entropy.mean() if self.continuous_action else entropy

    def learn(
        self,
        batch_obs: Tensor,
        batch_action: Tensor,
        batch_value: Tensor,
        batch_return: Tensor,
        batch_logprob: Tensor,
        batch_adv: Tensor,
        lr: float | None = None,
    ) -> tuple[float, float, float]:
        """One step on a minibatch. Gives the value loss, the policy's loss and the entropy."""
        if lr is not None:
            self.optimizer.set_lr(float(lr))
        columns = [one.flatten() for one in (batch_value, batch_return, batch_logprob, batch_adv)]
        _, *terms = self._minimize(self.optimizer, self._loss, batch_obs, batch_action, *columns)
        return tuple(term.item() for term in terms)

    def _policy(self, obs: Tensor) -> Distribution:
        output = self.model.policy(obs)
        return Gaussian(*output) if self.continuous_action else Categorical(output)

    def _loss(
        self,
        obs: Tensor,
        action: Tensor,
        old_values: Tensor,
        targets: Tensor,
        old_log_prob: Tensor,
        adv: Tensor,
    ) -> tuple[Tensor, ...]:
        values, policy, n = self.model.value(obs).flatten(), self._policy(obs), adv.shape[0]
        if self.norm_adv:  # With Bessel's correction.
            adv = losses.standardize(adv, paddle.full([n], 1 / n)) * math.sqrt((n - 1) / n)
        log_prob = policy.log_prob(action if self.continuous_action else action.astype("int64").flatten())
        pi_loss = losses.clipped_surrogate(log_prob - old_log_prob, adv, self.clip_param).mean()
        if self.use_clipped_value_loss:
            vf_loss = losses.clipped_value_error(values, old_values, targets, self.clip_param).mean()
        else:
            vf_loss = losses.value_error(values, targets).mean()
        entropy = policy.entropy().mean()
        return (
            pi_loss + self.value_loss_coef * vf_loss - self.entropy_coef * entropy,
            vf_loss,
            pi_loss,
            entropy,
        )
