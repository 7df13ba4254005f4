"""The built-in model, chosen from the spaces."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import Tensor

from parl_agents._nests import Nest
from parl_agents.core.model import Model
from parl_agents.models.distributions import Distribution
from parl_agents.models.encoders import Encoder
from parl_agents.models.heads import PolicyHead
from parl_agents.models.layers import linear
from parl_agents.settings.groups import ModelSettings

_MOST_TRACED_WEIGHTS = 1_000_000
"""A larger model gains more from the eager layers, which use all cores."""


class DefaultModel(Model):
    """An encoder and a head for the actor, and the same for the critic. Keywords are model settings."""

    def __init__(self, observation_space: Any, action_space: Any, **settings: Any) -> None:
        super().__init__()
        chosen = ModelSettings.parse(settings)
        encoder = Encoder(observation_space, chosen)
        shared = len(encoder.pictures) > 0 if chosen.shared_encoder is None else chosen.shared_encoder
        self.trunk = encoder if shared else None
        self.actor = _Tower(None if shared else encoder, PolicyHead(encoder.width, action_space, chosen))
        self.critic = _Tower(
            None if shared else Encoder(observation_space, chosen),
            linear(encoder.width, 1, gain=0.1 if shared else 1.0),
        )

    @property
    def _traceable(self) -> bool:
        """Whether a static graph is sure to do what this model does, and to be faster."""
        layers = self.sublayers(include_self=True)
        return (
            all(type(layer).__module__.startswith(("parl_agents.", "paddle.")) for layer in layers)
            and not any(isinstance(layer, Encoder) and len(layer.pictures) for layer in layers)
            and all(parameter.place.is_cpu_place() for parameter in self.parameters())
            and sum(math.prod(parameter.shape) for parameter in self.parameters()) <= _MOST_TRACED_WEIGHTS
        )

    def _features(self, obs: Nest) -> Nest:
        return obs if self.trunk is None else self.trunk(obs)

    def policy(self, obs: Nest) -> Distribution:
        return self.actor(self._features(obs))

    def value(self, obs: Nest) -> Tensor:
        return self.critic(self._features(obs)).squeeze(-1)

    def policy_and_value(self, obs: Nest) -> tuple[Distribution, Tensor]:
        features = self._features(obs)
        return self.actor(features), self.critic(features).squeeze(-1)

    @paddle.jit.not_to_static  # Traced as it runs: Paddle cannot rewrite this source, and need not.
    def forward(self, obs: Nest) -> Nest:
        """The greedy actions."""
        return self.policy(obs).mode()


class _Tower(Model):
    def __init__(self, encoder: Encoder | None, head: Any) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    def forward(self, x: Nest) -> Any:
        return self.head(x if self.encoder is None else self.encoder(x))
