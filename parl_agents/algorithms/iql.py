"""Implicit Q-learning (Kostrikov et al., 2022), which never asks for the value of an unseen action."""

from __future__ import annotations

import functools
from typing import Any

import paddle
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents.algorithms import losses
from parl_agents.algorithms.learner import Loss, LossOutput, built_in
from parl_agents.algorithms.offline import Imitation
from parl_agents.data.transitions import TransitionBatch
from parl_agents.models.off_policy import IQLModel
from parl_agents.settings.offline import IQLSettings


@built_in
class IQL(Imitation):
    """IQL's `model.value(obs)` is V, and `model.q(obs, action)` gives each Q-network's value."""

    settings_class = IQLSettings
    model_class = IQLModel
    model_methods = ("value(obs)", "q(obs, action)", "get_q_params()")
    compilable = True

    def critic_loss(self, batch: TransitionBatch) -> LossOutput:
        """Return L_Q, equation 6."""
        with self.inference():
            y = batch.reward + batch.discount * self.model.value(batch.next_obs).flatten()
        loss = paddle.add_n([losses.value_error(q, y).mean() for q in _q_values(self.model, batch)])
        return LossOutput(loss, {"q_loss": loss, "mean_value": y})

    def actor_loss(self, batch: TransitionBatch) -> LossOutput:
        """Return L_V, equation 5, plus advantage-weighted regression, equation 7. Both use the target's Q."""
        s, v = self.settings, self.model.value(batch.obs).flatten()
        with self.inference():
            q = functools.reduce(paddle.minimum, _q_values(self.target, batch))
            advantages = q - v
            if s.normalize_advantages:
                advantages = advantages / (advantages.square().mean().sqrt() + 1e-8)
            weights = (s.beta * advantages).exp().clip(max=s.max_weight)
        vf_loss = losses.expectile_error(v, q, s.expectile).mean()
        pi_loss = losses.policy_gradient(self.log_prob(batch), weights).mean()
        return LossOutput(vf_loss + pi_loss, {"vf_loss": vf_loss, "pi_loss": pi_loss})

    def objectives(self) -> dict[str, Loss]:
        return {"critic": self.critic_loss, "actor": self.actor_loss}

    def after_step(self) -> None:
        super().after_step()
        self.target.soft_update(self.settings.tau)

    def parameter_groups(self) -> dict[str, list[Any]]:
        """V learns with the policy, with which it may share an encoder."""
        critic = {id(one): one for one in self.model.get_q_params()}
        rest = [one for one in super().parameter_groups()["model"] if id(one) not in critic]
        return {"critic": list(critic.values()), "actor": rest}


def _q_values(model: Any, batch: TransitionBatch) -> list[Tensor]:
    return [q.flatten() for q in nests.leaves(model.q(batch.obs, batch.action))]
