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
from parl_agents.models.replay_memory import Recall
from parl_agents.settings.models import ControlModelSettings, NetworkSettings, QModelSettings

_DEFAULTS = {"hidden_sizes": [256, 256], "activation": "relu"}
_PLAIN = {"encoder": "auto"}


class EncodedMLP(nn.Layer):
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
            if self._attends or self.encoder.may_be_zero:
                self.head.spread_biases()

    def forward(self, obs: Nest, *extra: Tensor) -> Tensor:
        return self.head(self.inputs(obs, *extra))

    def inputs(self, obs: Nest, *extra: Tensor) -> Tensor:
        """Of the head."""
        features = self.encoder(obs)
        return side_by_side([features[0] if self._attends else features, *extra])


class ReplayModel(BuiltIn):
    """If it has a memory, its other methods take what `recall` gives in the place of observations."""

    memory: Recall | None

    def _add_memory(self, space: Any, s: Any, critic_only: tuple[str, ...] = ()) -> tuple[Any, Any]:
        """Gives the space and the settings of the networks that come after it."""
        self.memory = None if s.memory == "none" else Recall(space, s, critic_only)
        return (space, s) if self.memory is None else (self.memory.space, s.model_copy(update=_PLAIN))

    def initial_state(self, batch: int) -> Nest:
        return () if self.memory is None else self.memory.core.initial_state(batch)

    def recall(self, obs: Nest, first: Tensor, state: Nest) -> tuple[Nest, Nest]:
        assert self.memory is not None
        return self.memory(obs, first, state)


class QModel(ReplayModel):
    """Gives each action's value, or its quantiles along a last axis. Keywords are model settings."""

    settings_class = QModelSettings
    compilable = True

    def __init__(self, observation_space: Any, action_space: Any, **settings: Any) -> None:
        super().__init__()
        s = self.settings_class.parse(_DEFAULTS | settings)
        space, s = self._add_memory(observation_space, s)
        self._dueling, self._quantiles = s.dueling, s.quantiles
        self._outputs = spaces.options(action_space) + s.dueling
        self.network = EncodedMLP(space, 0, self._outputs * s.quantiles, 0.1, s)
        self._complete(s)

    @paddle.jit.not_to_static
    def forward(self, obs: Nest) -> Tensor:
        q = self.network(obs)
        if self._quantiles > 1:
            q = q.reshape([-1, self._outputs, self._quantiles])
        if not self._dueling:
            return q
        value, advantages = q.split([1, -1], 1)
        return value + advantages - advantages.mean(1, keepdim=True)


class _ControlModel(ReplayModel):
    """An actor and its critics, which share no layer but a memory. Actions are between -1 and 1."""

    settings_class = ControlModelSettings
    _outputs_per_action: ClassVar[int]

    def __init__(self, observation_space: Any, action_space: Any, **settings: Any) -> None:
        super().__init__()
        s, size = self.settings_class.parse(_DEFAULTS | settings), spaces.size(action_space)
        self.critic_only = tuple(s.critic_only)
        observation_space, s = self._add_memory(observation_space, s, self.critic_only)
        public = divided(observation_space, self.critic_only)[0]
        self.actor = EncodedMLP(public, 0, self._outputs_per_action * size, 0.01, s)
        self.critics = nn.LayerList(
            [EncodedMLP(observation_space, size, 1, 1.0, s) for _ in range(s.critics)]
        )
        self._complete(s)

    def value(self, obs: Nest, action: Tensor) -> list[Tensor]:
        if any(type(one) is not EncodedMLP or has_hooks(one) for one in self.critics):
            return [critic(obs, action) for critic in self.critics]
        return MLP.each([one.head for one in self.critics], [one.inputs(obs, action) for one in self.critics])

    def get_actor_params(self) -> list[Tensor]:
        return self.actor.parameters()

    def get_critic_params(self) -> list[Tensor]:
        return self.critics.parameters() + ([] if self.memory is None else self.memory.parameters())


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
