"""The memory of the built-in off-policy models."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict
from paddle import Tensor, nn

from parl_agents._nests import Nest
from parl_agents.models.attention import AttentionEncoder
from parl_agents.models.encoders import Encoder, divided, public_part
from parl_agents.models.layers import over_time, side_by_side
from parl_agents.models.memory import MEMORIES

_RECALLED = "recalled"


class Recall(nn.Layer):
    """An encoder and a memory. It gives elements of `space`, with the `critic_only` parts as they came."""

    def __init__(self, observation_space: Any, settings: Any, critic_only: tuple[str, ...] = ()) -> None:
        super().__init__()
        (public, private), self._critic_only = divided(observation_space, critic_only), critic_only
        self._attends = settings.encoder == "attention"
        one_layer = settings.model_copy(update={"hidden_sizes": settings.hidden_sizes[:1]})
        self.encoder = (AttentionEncoder if self._attends else Encoder)(public, one_layer)
        self.core = MEMORIES[settings.memory](self.encoder.width, settings)
        features = Box(-np.inf, np.inf, (self.encoder.width + self.core.width,))
        self.space = Dict([(_RECALLED, features), *(private.items() if private else ())])

    def forward(self, obs: Nest, first: Tensor, state: Nest) -> tuple[Nest, Nest]:
        x = over_time(self._encode, public_part(obs, self._critic_only))
        recalled, state = self.core(x, first, state)
        private = {key: obs[key] for key in self._critic_only if key in obs}
        return {_RECALLED: side_by_side([x, recalled]), **private}, state

    def _encode(self, obs: Nest) -> Tensor:
        return self.encoder(obs)[0] if self._attends else self.encoder(obs)
