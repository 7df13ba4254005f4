"""Asynchronous advantage actor-critic (Mnih et al., 2016)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from parl_agents.algorithms.a2c import A2C
from parl_agents.core.model import Hooks, Weights
from parl_agents.errors import InputError
from parl_agents.settings.algorithms import A3CSettings

_ENTROPY_COEFF = "algorithm/entropy_coeff"


class A3C(A2C):
    """A2C's loss. Each actor computes its gradient on a copy of the weights, and the learner applies it."""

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

    def get_weights(self) -> Weights:
        """An `entropy_coeff` that was set goes with them to the actors, where the loss is."""
        held = vars(self).get("entropy_coeff")
        return super().get_weights() | ({} if held is None else {_ENTROPY_COEFF: np.array(held)})

    def set_weights(self, params: Mapping[str, np.ndarray]) -> None:
        super().set_weights({name: array for name, array in params.items() if name != _ENTROPY_COEFF})
        if _ENTROPY_COEFF in params:
            self.entropy_coeff = float(params[_ENTROPY_COEFF])
