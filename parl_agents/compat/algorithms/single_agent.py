"""PARL's algorithms for one agent. Continuous actions of the off-policy ones lie between -1 and 1."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from parl_agents.algorithms import losses
from parl_agents.algorithms.oac import optimistic_shift, upper_bound_gradient
from parl_agents.algorithms.off_policy import min_q, q_values
from parl_agents.compat.algorithms.base import ActorCriticAdapter, Adapter, adam, one_step_target
from parl_agents.models.distributions import (
    Categorical,
    Distribution,
    Gaussian,
    SquashedGaussian,
    squashed_sample,
)

Number = float | None


class PolicyGradient(Adapter):
    """REINFORCE, for a model whose `forward(obs)` returns the probabilities of the actions."""

    compilable = False  # Each episode has another length.

    def __init__(self, model: nn.Layer, lr: float) -> None:
        super().__init__(model, ["forward"], lr=lr)
        self.optimizer = adam(self.lr, model.parameters())

    def predict(self, obs: Tensor) -> Tensor:
        """Return the probabilities of the actions."""
        return self.model(obs)

    def learn(self, obs: Tensor, action: Tensor, reward: Tensor) -> Tensor:
        """Take a gradient step, and return the loss. `reward` holds each step's return."""
        return self._minimize(self.optimizer, self._loss, obs, action, reward)

    def _loss(self, obs: Tensor, action: Tensor, reward: Tensor) -> Tensor:
        weights = self.model(obs)
        log_prob = (losses.action_value(weights, action.flatten()) / weights.sum(-1)).log()
        return losses.policy_gradient(log_prob, reward.flatten()).mean()


class PPO(Adapter):
    """PPO, for a model whose `policy(obs)` returns logits, or with `continuous_action` mean and scale."""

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
        """Return the greedy actions."""
        return self._policy(obs).mode()

    def value(self, obs: Tensor) -> Tensor:
        """Return the model's values."""
        return self.model.value(obs)

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the values, actions as [1, N, ...], their log probabilities as [1, N], and the entropy."""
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
        """Take a gradient step on a minibatch. Return the value loss, the policy loss and the entropy."""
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
        total = pi_loss + self.value_loss_coef * vf_loss - self.entropy_coef * entropy
        return total, vf_loss, pi_loss, entropy


class DQN(Adapter):
    """DQN, for a model whose `forward(obs)` returns each action's value."""

    gamma: float
    lr: float
    _double = False

    def __init__(self, model: nn.Layer, gamma: float | None = None, lr: float | None = None) -> None:
        super().__init__(model, ["forward"], gamma=gamma, lr=lr)
        self.target_model = copy.deepcopy(model)
        self.mse_loss: Callable[[Tensor, Tensor], Tensor] = F.mse_loss
        self.optimizer = adam(self.lr, model.parameters())

    def predict(self, obs: Tensor) -> Tensor:
        """Return the action values."""
        return self.model(obs)

    def learn(
        self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminal: Tensor
    ) -> Tensor:
        """Take a gradient step on the mean squared TD error, and return that loss."""
        return self._minimize(self.optimizer, self._loss, obs, action, reward, next_obs, terminal)

    def sync_target(self) -> None:
        """Copy the model's weights to the target."""
        self._steps.follow(self.target_model, self.model, 1.0)

    def _loss(
        self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminal: Tensor
    ) -> Tensor:
        q = losses.action_value(self.model(obs), action.flatten())
        with paddle.no_grad():
            next_q = self.target_model(next_obs)
            best = losses.greedy_value(next_q, self.model(next_obs) if self._double else next_q)
            y = one_step_target(reward, terminal, self.gamma, best)
        return self.mse_loss(q.unsqueeze(1), y.unsqueeze(1))


class DDQN(DQN):
    """Double DQN, in which the online model picks the next action."""

    _double = True


class _Control(ActorCriticAdapter):
    """An off-policy actor-critic. A subclass defines `_next_value` for the TD target, and `_actor_loss`."""

    def predict(self, obs: Tensor) -> Tensor:
        """Return the greedy actions."""
        return self.model.policy(obs)

    def learn(self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminal: Tensor) -> Any:
        """Update the critic, the actor and the target. Return the critic's and the actor's loss."""
        both = self._critic_learn(obs, action, reward, next_obs, terminal), self._actor_learn(obs)
        self.sync_target()
        return both

    def _critic_loss(
        self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminal: Tensor
    ) -> Any:
        with paddle.no_grad():
            y = one_step_target(reward, terminal, self.gamma, self._next_value(next_obs))
        return paddle.add_n([F.mse_loss(q, y) for q in q_values(self.model, obs, action)])


class DDPG(_Control):
    """DDPG, for a model whose `policy(obs)` returns the action, and `value(obs, action)` its value."""

    def __init__(
        self,
        model: nn.Layer,
        gamma: Number = None,
        tau: Number = None,
        actor_lr: Number = None,
        critic_lr: Number = None,
    ) -> None:
        super().__init__(model, gamma=gamma, tau=tau, actor_lr=actor_lr, critic_lr=critic_lr)

    def _next_value(self, obs: Tensor) -> Tensor:
        return self.target_model.value(obs, self.target_model.policy(obs))

    def _actor_loss(self, obs: Tensor) -> Tensor:
        return -self.model.value(obs, self.model.policy(obs)).mean()


class TD3(_Control):
    """TD3, for a model whose `value(obs, action)` returns both critics' values, and `Q1` the first."""

    def __init__(
        self,
        model: nn.Layer,
        gamma: Number = None,
        tau: Number = None,
        actor_lr: Number = None,
        critic_lr: Number = None,
        policy_noise: float = 0.2,
        noise_clip: float = 0.5,
        policy_freq: int = 2,
    ) -> None:
        super().__init__(model, gamma=gamma, tau=tau, actor_lr=actor_lr, critic_lr=critic_lr)
        self._set_numbers(policy_noise=policy_noise, noise_clip=noise_clip)
        self._require(model, ["Q1"])
        self.policy_freq, self.total_it = policy_freq, 0

    def learn(
        self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminal: Tensor
    ) -> Tensor:
        """Update the critics, and return their loss. Every `policy_freq` calls, update actor and target
        too."""
        self.total_it += 1
        critic_loss = self._critic_learn(obs, action, reward, next_obs, terminal)
        if self.total_it % self.policy_freq == 0:
            self._actor_learn(obs)
        return critic_loss

    def _actor_learn(self, *batch: Tensor) -> Tensor:
        loss = super()._actor_learn(*batch)
        self.sync_target()
        return loss

    def _next_value(self, obs: Tensor) -> Tensor:
        action = losses.noisy(self.target_model.policy(obs), self.policy_noise, self.noise_clip)
        return min_q(self.target_model, obs, action)

    def _actor_loss(self, obs: Tensor) -> Tensor:
        return -self.model.Q1(obs, self.model.policy(obs)).mean()


class SAC(_Control):
    """SAC with a fixed temperature `alpha`, for a model whose `policy(obs)` returns mean and log scale."""

    def __init__(
        self,
        model: nn.Layer,
        gamma: Number = None,
        tau: Number = None,
        alpha: Number = None,
        actor_lr: Number = None,
        critic_lr: Number = None,
    ) -> None:
        super().__init__(model, gamma=gamma, tau=tau, alpha=alpha, actor_lr=actor_lr, critic_lr=critic_lr)

    def predict(self, obs: Tensor) -> Tensor:
        """Return the greedy actions, which are the tanh of the policy's mean."""
        return self.model.policy(obs)[0].tanh()

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Return actions, and their log densities as [N, 1]."""
        action, log_prob = squashed_sample(*self.model.policy(obs))
        return action, log_prob.unsqueeze(-1)

    def _soft_value(self, critics: nn.Layer, obs: Tensor) -> Tensor:
        action, log_prob = self.sample(obs)
        return losses.soft_value(min_q(critics, obs, action), log_prob.flatten(), self.alpha)

    def _next_value(self, obs: Tensor) -> Tensor:
        return self._soft_value(self.target_model, obs)

    def _actor_loss(self, obs: Tensor) -> Any:
        return -self._soft_value(self.model, obs).mean()


class OAC(SAC):
    """Optimistic actor-critic: SAC that explores toward an upper bound on Q."""

    def __init__(
        self,
        model: nn.Layer,
        gamma: Number = None,
        tau: Number = None,
        alpha: Number = None,
        beta: Number = None,
        delta: Number = None,
        actor_lr: Number = None,
        critic_lr: Number = None,
    ) -> None:
        super().__init__(model, gamma, tau, alpha, actor_lr, critic_lr)
        self._set_numbers(beta=beta, delta=delta)

    def get_optimistic_exploration_action(self, obs: Tensor) -> Tensor:
        """Sample the policy, with its mean moved toward a higher upper bound on Q."""
        loc, log_scale = self.model.policy(obs)
        gradient = upper_bound_gradient(self.model, obs, loc, self.beta)
        shift = optimistic_shift(gradient, log_scale.exp(), self.delta)
        return squashed_sample(loc + shift, log_scale.expand(loc.shape))[0].detach()


class CQL(SAC):
    """Conservative Q-learning. Until `policy_eval_start` calls of `learn`, the actor clones the data."""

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
        self.log_alpha = paddle.to_tensor([0.0], stop_gradient=False)
        self.log_alpha_prime = paddle.to_tensor([0.0], stop_gradient=False)
        self.alpha_optimizer = adam(self.actor_lr, [self.log_alpha])
        self.alpha_prime_optimizer = adam(self.critic_lr, [self.log_alpha_prime])

    def learn(
        self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminal: Tensor
    ) -> tuple[Tensor, ...]:
        """Update all networks. Return the critics' loss, its TD term, the actor's loss and the mean Q."""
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
        """Return each critic's penalty. Only version 3 weighs the sampled actions by their densities."""
        many, many_next = (one.repeat_interleave(self.num_random, 0) for one in (obs, next_obs))
        uniform = paddle.uniform([len(many), action.shape[-1]])
        (now, now_log_p), (later, later_log_p) = self.sample(many), self.sample(many_next)
        proposals: list[tuple[Tensor, Any]] = [(uniform, 0.0), (now, 0.0)]
        if self.min_q_version == 3:
            proposals = [
                (uniform, action.shape[-1] * math.log(0.5)),
                (later, later_log_p.detach().flatten()),
                (now, now_log_p.detach().flatten()),
            ]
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
            alpha_loss = losses.temperature_loss(self.log_alpha, entropy, self.target_entropy)
            _descend(self.alpha_optimizer, alpha_loss)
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
