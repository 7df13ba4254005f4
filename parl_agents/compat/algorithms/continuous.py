"""PARL's DDPG, TD3, SAC and OAC. Actions lie between -1 and 1."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn

from parl_agents.algorithms import losses
from parl_agents.algorithms.continuous_actor_critic import min_q, q_values
from parl_agents.algorithms.oac import optimistic_shift, upper_bound_gradient
from parl_agents.compat.algorithms.base import ActorCritic, mse, one_step_target
from parl_agents.models.distributions import squashed_sample

Number = float | None


class _Control(ActorCritic):
    """A subclass gives the value of the next state, and the actor's loss."""

    def learn(self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminal: Tensor) -> Any:
        """A step for the critic, one for the actor, and the target's. Gives the two losses."""
        both = self._critic_learn(obs, action, reward, next_obs, terminal), self._actor_learn(obs)
        self.sync_target()
        return both

    def _critic_learn(self, *batch: Tensor) -> Any:
        return self._minimize(self.critic_optimizer, self._critic_loss, *batch)

    def _actor_learn(self, *batch: Tensor) -> Any:
        return self._minimize(self.actor_optimizer, self._actor_loss, *batch)

    def _critic_loss(
        self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminal: Tensor
    ) -> Any:
        with paddle.no_grad():
            y = one_step_target(reward, terminal, self.gamma, self._next_value(next_obs))
        return paddle.add_n([mse(q, y) for q in q_values(self.model, obs, action)])


class DDPG(_Control):
    """`model.policy(obs)` gives the action, and `model.value(obs, action)` its value."""

    def __init__(
        self,
        model: nn.Layer,
        gamma: Number = None,
        tau: Number = None,
        actor_lr: Number = None,
        critic_lr: Number = None,
    ) -> None:
        super().__init__(model, gamma=gamma, tau=tau, actor_lr=actor_lr, critic_lr=critic_lr)

    def predict(self, obs: Tensor) -> Tensor:
        return self.model.policy(obs)

    def _next_value(self, obs: Tensor) -> Tensor:
        return self.target_model.value(obs, self.target_model.policy(obs))

    def _actor_loss(self, obs: Tensor) -> Tensor:
        return -self.model.value(obs, self.model.policy(obs)).mean()


class TD3(_Control):
    """`model.value(obs, action)` gives both critics' values, and `model.Q1` the first."""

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

    def predict(self, obs: Tensor) -> Tensor:
        return self.model.policy(obs)

    def learn(
        self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminal: Tensor
    ) -> Tensor:
        """Gives the critics' loss. Actor and target move at every `policy_freq`th call."""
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
    """`model.policy(obs)` gives a Gaussian's mean and log scale. The temperature `alpha` is fixed."""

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
        return self.model.policy(obs)[0].tanh()

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Actions, and their log densities as [N, 1]."""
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
    """SAC, which explores toward an upper bound on Q."""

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
        """A sample of the policy, with its mean moved toward a higher upper bound on Q."""
        loc, log_scale = self.model.policy(obs)
        gradient = upper_bound_gradient(self.model, obs, loc, self.beta)
        shift = optimistic_shift(gradient, log_scale.exp(), self.delta)
        return squashed_sample(loc + shift, log_scale.expand(loc.shape))[0].detach()
