"""Conservative Q-learning (Kumar et al., 2020): CQL(H), on double DQN or on SAC."""

from __future__ import annotations

import math
from typing import Any

import paddle
from gymnasium.spaces import Discrete
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.algorithms import losses
from parl_agents.algorithms.dqn import DQN
from parl_agents.algorithms.learner import Loss, LossOutput, built_in
from parl_agents.algorithms.off_policy import min_q, missing_method, q_values
from parl_agents.algorithms.offline import Offline
from parl_agents.algorithms.sac import SAC
from parl_agents.backend.tensors import constant
from parl_agents.data.transitions import TransitionBatch
from parl_agents.errors import InputError
from parl_agents.models.distributions import Categorical, masked, squashed_sample
from parl_agents.models.heads import middle_and_radius
from parl_agents.models.off_policy import CQLModel
from parl_agents.models.outputs import check_shape
from parl_agents.settings.offline import CQLSettings


@built_in
class CQL(Offline):
    """CQL takes a model of DQN's form for a Discrete action, and of SAC's form for a Box."""

    settings_class = CQLSettings
    model_class = CQLModel
    compilable = True

    def discrete_loss(self, batch: TransitionBatch) -> LossOutput:
        """Return the loss of equation 4, for a Discrete action."""
        with self.inference():
            best = losses.greedy_value(
                self.target(batch.next_obs), self.model(batch.next_obs), batch.next_mask
            )
        every = self.model(batch.obs)
        allowed = masked(Categorical(every), batch.mask).parameters()["logits"]
        return self._penalized([losses.action_value(every, batch.action)], [allowed], batch, best)

    def critic_loss(self, batch: TransitionBatch) -> LossOutput:
        """Return the loss of equation 4, for a Box.

        The soft maximum is estimated by importance sampling (appendix F), and y has no entropy term.
        """
        n, size = self.settings.action_samples, spaces.size(self.action_space)
        with self.inference():
            next_value = min_q(
                self.target, batch.next_obs, squashed_sample(*self.model.policy(batch.next_obs))[0]
            )
            loc, log_scale = self.model.policy(batch.obs)
            own, log_prob = squashed_sample(*(one.expand([n, *loc.shape]) for one in (loc, log_scale)))
            uniform = (paddle.randn(own.shape) / math.sqrt(2)).erf()
            log_density = paddle.concat([log_prob, paddle.full_like(log_prob, -size * math.log(2))])
            middle, radius = map(constant, middle_and_radius(self.action_space))
            actions = paddle.concat([((batch.action - middle) / radius).unsqueeze(0), own, uniform])
        obs = nests.map_leaves(lambda leaf: paddle.concat([leaf] * (1 + 2 * n)), batch.obs)
        values = [q.reshape([1 + 2 * n, -1]) for q in q_values(self.model, obs, actions.flatten(0, 1))]
        sampled = [(q[1:] - log_density - math.log(2 * n)).transpose([1, 0]) for q in values]
        return self._penalized([q[0] for q in values], sampled, batch, next_value)

    def _penalized(
        self, taken: list[Tensor], others: list[Tensor], batch: TransitionBatch, next_value: Tensor
    ) -> LossOutput:
        """Add the conservative penalty to the TD loss. The lists have an item for each Q-network."""
        y = batch.reward + batch.discount * next_value
        q_loss = paddle.add_n([losses.value_error(q, y).mean() for q in taken])
        gap = paddle.add_n([one.mean() for one in map(losses.conservative_gap, others, taken)])
        loss = q_loss + self.settings.conservative_coeff * gap
        return LossOutput(loss, {"q_loss": q_loss, "conservative_gap": gap, "mean_value": y})

    def actor_loss(self, batch: TransitionBatch) -> LossOutput:
        """Return SAC's losses of the actor and of the temperature."""
        action, log_prob = squashed_sample(*self.model.policy(batch.obs))
        alpha, entropy = self.log_temperature.detach().exp(), -log_prob.mean()
        pi_loss = -losses.soft_value(min_q(self.model, batch.obs, action), log_prob, alpha).mean()
        loss = pi_loss + losses.temperature_loss(self.log_temperature, entropy.detach(), -action.shape[1])
        return LossOutput(loss, {"pi_loss": pi_loss, "entropy": entropy, "temperature": alpha})

    def objectives(self) -> dict[str, Loss]:
        if self._is_discrete:
            return {"model": self.discrete_loss}
        return {"critic": self.critic_loss, "actor": self.actor_loss}

    def after_step(self) -> None:
        self.target.soft_update(self.settings.tau)

    def select_action(self, obs: Nest, action_mask: Tensor | None, greedy: bool) -> Tensor:
        if self._is_discrete:
            policy = masked(Categorical(self.model(obs)), action_mask)
            return policy.mode() if greedy else policy.sample()
        loc, log_scale = self.model.policy(obs)
        middle, radius = map(constant, middle_and_radius(self.action_space))
        return middle + radius * (loc.tanh() if greedy else squashed_sample(loc, log_scale)[0])

    def parameter_groups(self) -> dict[str, list[Any]]:
        if self._is_discrete:
            return super().parameter_groups()
        critic = {id(one): one for one in self.model.get_critic_params()}
        actor = [one for one in self.model.get_actor_params() if id(one) not in critic]
        temperature = {"params": [self.log_temperature], "weight_decay": 0.0}
        return {"critic": list(critic.values()), "actor": [*actor, temperature]}

    def check_model(self, obs: Nest, batch: int) -> None:
        self._is_discrete = isinstance(self.action_space, Discrete)
        if method := missing_method(self.model, (DQN if self._is_discrete else SAC).model_methods):
            raise InputError(f"For {self.action_space}, CQL needs a model with {method}.")
        if self._is_discrete:
            check_shape("action values", self.model(obs), [batch, int(self.action_space.n)])
            return
        start = paddle.nn.initializer.Constant(math.log(self.settings.entropy_coeff))
        self.log_temperature = paddle.create_parameter([1], "float32", default_initializer=start)
