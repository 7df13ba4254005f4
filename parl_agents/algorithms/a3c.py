"""Asynchronous advantage actor-critic (Mnih et al., 2016)."""

from __future__ import annotations

from parl_agents.algorithms.a2c import A2C
from parl_agents.backend.optimizer import Group
from parl_agents.errors import InputError
from parl_agents.settings.algorithms import A3CSettings


class A3C(A2C):
    """A2C's loss. Each actor computes `gradients` on its own copy, and the learner does `apply`."""

    settings_class = A3CSettings
    settings: A3CSettings
    asynchronous = True

    def _parameter_groups(self) -> list[Group]:
        [(parameters, _)] = groups = super()._parameter_groups()
        if self.settings.critic_learning_rate is None:
            return groups
        if not hasattr(self.model, "critic"):
            raise InputError(
                "critic_learning_rate is for the layer model.critic, which this model lacks. "
                "Unset it, or name the layer so."
            )
        critic = set(map(id, self.model.critic.parameters()))
        return [
            ([p for p in parameters if id(p) not in critic], 1.0),
            (
                [p for p in parameters if id(p) in critic],
                self.settings.critic_learning_rate / self.settings.learning_rate,
            ),
        ]
