"""Models whose actor and critic are two networks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from gymnasium.spaces import Box
from paddle import Tensor, nn

from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.backend.layers import Linear
from parl_agents.core.model import Hooks, Model, Weights, get_weights, set_weights
from parl_agents.errors import InputError, unknown
from parl_agents.models.distributions import Gaussian
from parl_agents.models.heads import middle_and_radius, require_bounds


class ActorCritic(Model):
    """Two plain Paddle layers: `actor(obs)` stands for `policy(obs)`, `critic(obs)` for `value(obs)`."""

    def __init__(self, actor: nn.Layer, critic: nn.Layer) -> None:
        super().__init__()
        if not (isinstance(actor, nn.Layer) and isinstance(critic, nn.Layer)):
            raise InputError("The actor and the critic must be Paddle layers.")
        self.actor, self.critic = actor, critic
        self.policy_output = Hooks(actor).policy_output

    def policy(self, obs: Nest) -> Any:
        return self.actor(obs)

    def value(self, obs: Nest) -> Tensor:
        return self.critic(obs)

    def forward(self, obs: Nest) -> Any:
        return self.actor(obs)

    def get_weights(self, network: str | None = None) -> Weights:
        """The weights of both networks, or of the `"actor"` or the `"critic"` alone."""
        return get_weights(self._network(network))

    def set_weights(self, weights: Mapping[str, np.ndarray], network: str | None = None) -> None:
        """Take what `get_weights` gave for the same `network`."""
        set_weights(self._network(network), weights)

    def _network(self, name: str | None) -> nn.Layer:
        if name is not None and name not in ("actor", "critic"):
            raise unknown("network", name, ("actor", "critic"))
        return self if name is None else getattr(self, name)


class ClassicA3CModel(ActorCritic):
    """The classic A3C model for continuous control: two 512-256 ReLU6 networks with Xavier weights."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        require_bounds(action_space, "ClassicA3CModel", "Use the built-in model.")
        if not isinstance(observation_space, Box):
            raise InputError(
                f"ClassicA3CModel needs Box observations, not {observation_space}. Use the built-in model."
            )
        inputs = spaces.size(observation_space)
        super().__init__(_ClassicActor(inputs, action_space), _classic_network(inputs, 1))


class _ClassicActor(nn.Layer):
    def __init__(self, inputs: int, space: Box) -> None:
        super().__init__()
        self.network = _classic_network(inputs, 2 * spaces.size(space))
        self._middle, self._radius = map(paddle.to_tensor, middle_and_radius(space))

    def forward(self, obs: Tensor) -> Gaussian:
        loc, scale = self.network(obs).chunk(2, -1)
        return Gaussian(self._middle + self._radius * loc.tanh(), F.softplus(scale) + 1e-5)


def _classic_network(inputs: int, outputs: int) -> nn.Layer:
    def xavier(inputs: int, outputs: int) -> Linear:
        return Linear(inputs, outputs, weight_attr=nn.initializer.XavierUniform())

    return nn.Sequential(
        _Flatten(), xavier(inputs, 512), nn.ReLU6(), xavier(512, 256), nn.ReLU6(), xavier(256, outputs)
    )


class _Flatten(nn.Layer):
    def forward(self, x: Tensor) -> Tensor:
        return x if x.ndim == 2 else x.reshape([x.shape[0], -1])
