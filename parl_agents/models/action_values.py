"""The built-in models of the off-policy algorithms. They have the methods that PARL's ask for."""

from __future__ import annotations

from typing import Any, ClassVar

import paddle
from paddle import Tensor, nn

from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.backend.modes import has_hooks
from parl_agents.models.attention import AttentionEncoder
from parl_agents.models.built_in import BuiltIn
from parl_agents.models.encoders import Encoder, divided, public_part
from parl_agents.models.layers import MLP, linear, side_by_side
from parl_agents.settings.models import ControlModelSettings, NetworkSettings, QModelSettings

_DEFAULTS = {"hidden_sizes": [256, 256], "activation": "relu"}


class _Network(nn.Layer):
    """From observations, and vectors of `extra` numbers, through an MLP to `outputs` numbers."""

    def __init__(self, space: Any, extra: int, outputs: int, gain: float, s: NetworkSettings) -> None:
        super().__init__()
        self._attends = s.encoder == "attention"
        self.encoder = AttentionEncoder(space, s) if self._attends else Encoder(space, s, mlp=False)
        if not (extra or self._attends or self.encoder.vectors):  # An image's encoder ends in a wide layer.
            self.head = linear(self.encoder.width, outputs, gain)
        else:
            last = linear(s.hidden_sizes[-1], outputs, gain)
            self.head = MLP(self.encoder.width + extra, s.hidden_sizes, s.activation, last)

    def forward(self, obs: Nest, *extra: Tensor) -> Tensor:
        return self.head(self.inputs(obs, *extra))

    def inputs(self, obs: Nest, *extra: Tensor) -> Tensor:
        """Of the head."""
        features = self.encoder(obs)
        return side_by_side([features[0] if self._attends else features, *extra])


class QModel(BuiltIn):
    """Gives each action's value. Keywords are model settings."""

    settings_class = QModelSettings
    compilable = True

    def __init__(self, observation_space: Any, action_space: Any, **settings: Any) -> None:
        super().__init__()
        s = self.settings_class.parse(_DEFAULTS | settings)
        self._dueling = s.dueling
        self.network = _Network(observation_space, 0, spaces.options(action_space) + s.dueling, 0.1, s)
        self._complete(s)

    @paddle.jit.not_to_static
    def forward(self, obs: Nest) -> Tensor:
        if not self._dueling:
            return self.network(obs)
        value, advantages = self.network(obs).split([1, -1], 1)
        return value + advantages - advantages.mean(1, keepdim=True)


class _ControlModel(BuiltIn):
    """An actor and its critics, which share no layer. Actions are between -1 and 1."""

    settings_class = ControlModelSettings
    _outputs_per_action: ClassVar[int]

    def __init__(self, observation_space: Any, action_space: Any, **settings: Any) -> None:
        super().__init__()
        s, size = self.settings_class.parse(_DEFAULTS | settings), spaces.size(action_space)
        self.critic_only = tuple(s.critic_only)
        public = divided(observation_space, self.critic_only)[0]
        self.actor = _Network(public, 0, self._outputs_per_action * size, 0.01, s)
        self.critics = nn.LayerList([_Network(observation_space, size, 1, 1.0, s) for _ in range(s.critics)])
        self._complete(s)

    def value(self, obs: Nest, action: Tensor) -> list[Tensor]:
        if any(type(one) is not _Network or has_hooks(one) for one in self.critics):
            return [critic(obs, action) for critic in self.critics]
        return MLP.each([one.head for one in self.critics], [one.inputs(obs, action) for one in self.critics])

    def get_actor_params(self) -> list[Tensor]:
        return self.actor.parameters()

    def get_critic_params(self) -> list[Tensor]:
        return self.critics.parameters()


class SACModel(_ControlModel):
    """Keywords are model settings."""

    compilable = True
    _outputs_per_action = 2

    def policy(self, obs: Nest) -> tuple[Tensor, Tensor]:
        """The mean and the log scale of a Gaussian, whose tanh is the action."""
        loc, log_scale = self.actor(public_part(obs, self.critic_only)).chunk(2, 1)
        return loc, log_scale.clip(-20.0, 2.0)


class TD3Model(_ControlModel):
    """Keywords are model settings."""

    compilable = True
    _outputs_per_action = 1

    def policy(self, obs: Nest) -> Tensor:
        return self.actor(public_part(obs, self.critic_only)).tanh()

    def Q1(self, obs: Nest, action: Tensor) -> Tensor:
        return self.critics[0](obs, action)
