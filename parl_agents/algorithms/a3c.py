"""Asynchronous advantage actor-critic (Mnih et al., 2016)."""

from __future__ import annotations

from typing import Any

from parl_agents.algorithms.a2c import A2C
from parl_agents.algorithms.learner import built_in
from parl_agents.core.bases import Hooks
from parl_agents.errors import InputError
from parl_agents.settings.algorithms import A3CSettings


@built_in
class A3C(A2C):
    """A3C has A2C's loss. Each actor computes a gradient on its own weights, and the learner applies it."""

    settings_class: type[Any] = A3CSettings
    settings: A3CSettings
    compilable = asynchronous = learns_in_eval_mode = True

    def parameter_groups(self) -> dict[str, list[Any]]:
        s, groups = self.settings, super().parameter_groups()
        if s.critic_learning_rate is None:
            return groups
        if (critic := Hooks(self.model).critic) is None:
            raise InputError(
                "critic_learning_rate is for the layer model.critic, which this model lacks. "
                "Unset it, or name the layer so."
            )
        own = set(map(id, critic.parameters()))
        faster = {"params": critic.parameters(), "learning_rate": s.critic_learning_rate / s.learning_rate}
        return {"model": [*(one for one in groups["model"] if id(one) not in own), faster]}
