"""PARL's CQL."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor, nn

from parl_agents.algorithms import losses
from parl_agents.algorithms.continuous_actor_critic import min_q, q_values
from parl_agents.compat.algorithms.base import adam
from parl_agents.compat.algorithms.continuous import SAC, Number
from parl_agents.models.distributions import SquashedGaussian


class CQL(SAC):
    """Until `policy_eval_start` calls of `learn`, the actor clones the data."""

    compilable = False

    def __init__(
        self,
        model: nn.Layer,
        gamma: Number = None,
        tau: Number = None,
        actor_lr: Number = None,
        critic_lr: Number = None,
        policy_eval_start: int = 40000,
        with_automatic_entropy_tuning: bool = True,
        with_lagrange: bool = False,
        lagrange_thresh: float = 10.0,
        min_q_version: int = 3,
        min_q_weight: float = 5.0,
        alpha: float = 1.0,
    ) -> None:
        super().__init__(model, gamma, tau, alpha, actor_lr, critic_lr)
        self._set_numbers(lagrange_thresh=lagrange_thresh, min_q_weight=min_q_weight, temp=1.0, alpha_prime=0)
        self.policy_eval_start, self.num_random, self._current_steps = policy_eval_start, 10, 0
        self.with_automatic_entropy_tuning, self.with_lagrange = with_automatic_entropy_tuning, with_lagrange
        self.min_q_version = min_q_version
        self.target_entropy: float | None = None
        self.target_action_gap = self.lagrange_thresh
        self.log_alpha, self.log_alpha_prime = (paddle.to_tensor([0.0], stop_gradient=False) for _ in "12")
        self.alpha_optimizer = adam(self.actor_lr, [self.log_alpha])
        self.alpha_prime_optimizer = adam(self.critic_lr, [self.log_alpha_prime])

    def learn(
        self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminal: Tensor
    ) -> tuple[Tensor, ...]:
        """Gives the critics' loss, its squared TD errors alone, the actor's loss, and the mean Q."""
        self._current_steps += 1
        terms = *self._critic_learn(obs, action, reward, next_obs, terminal), *self._actor_learn(obs, action)
        self.sync_target()
        return terms

    def _next_value(self, obs: Tensor) -> Tensor:
        return min_q(self.target_model, obs, self.sample(obs)[0])

    def _critic_loss(
        self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminal: Tensor
    ) -> tuple[Tensor, Tensor]:
        errors = super()._critic_loss(obs, action, reward, next_obs, terminal)
        gaps = self.min_q_weight * paddle.stack(self._gaps(obs, action, next_obs))
        if self.with_lagrange:
            gaps = gaps - self.target_action_gap
            multiplier = self.log_alpha_prime.exp().clip(0.0, 1e6)
            self.alpha_prime = multiplier.detach()
            _descend(self.alpha_prime_optimizer, -multiplier * gaps.detach().mean())
            return errors + self.alpha_prime * gaps.sum(), errors
        return errors + gaps.sum(), errors

    def _gaps(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> list[Tensor]:
        """Of each critic. Only version 3 weighs the sampled actions by their densities."""
        many, many_next = (one.repeat_interleave(self.num_random, 0) for one in (obs, next_obs))
        uniform = paddle.uniform([len(many), action.shape[-1]]), action.shape[-1] * math.log(0.5)
        now, after = ((one, p.detach().flatten()) for one, p in map(self.sample, (many, many_next)))
        proposals = [uniform, after, now] if self.min_q_version == 3 else [(uniform[0], 0.0), (now[0], 0.0)]
        sampled = [[q - log_p for q in q_values(self.model, many, one)] for one, log_p in proposals]
        gaps = []
        for q, *parts in zip(q_values(self.model, obs, action), *sampled, strict=True):
            parts += [] if self.min_q_version == 3 else [q]
            others = paddle.concat([part.reshape([len(obs), -1]) for part in parts], 1)
            gaps.append(self.temp * losses.conservative_gap(others / self.temp, q / self.temp).mean())
        return gaps

    def _actor_loss(self, obs: Tensor, *taken: Tensor) -> tuple[Tensor, Tensor]:
        action, log_prob = self.sample(obs)
        q, log_prob = min_q(self.model, obs, action), log_prob.flatten()
        if self.with_automatic_entropy_tuning:
            self.target_entropy = -action.shape[-1] if self.target_entropy is None else self.target_entropy
            entropy = -log_prob.detach().mean()
            _descend(
                self.alpha_optimizer, losses.temperature_loss(self.log_alpha, entropy, self.target_entropy)
            )
            self.alpha = self.log_alpha.detach().exp()
        objective = q
        if self._current_steps < self.policy_eval_start:
            loc, log_scale = self.model.policy(obs)
            objective = SquashedGaussian(loc, log_scale.exp()).log_prob(*taken)
        return -losses.soft_value(objective, log_prob, self.alpha).mean(), q.mean()


def _descend(optimizer: paddle.optimizer.Optimizer, loss: Tensor) -> None:
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
