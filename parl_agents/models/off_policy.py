"""The built-in models of the off-policy and offline algorithms, with the methods that PARL's ask for."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from gymnasium.spaces import Box, Dict, Discrete
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.backend.modes import has_hooks
from parl_agents.models.built_in import BuiltIn
from parl_agents.models.encoders import make_encoder, split_critic_only, without_keys
from parl_agents.models.heads import action_vectors
from parl_agents.models.layers import MLP, linear, over_time, side_by_side
from parl_agents.models.memory import MEMORIES
from parl_agents.models.on_policy import DefaultModel
from parl_agents.models.sets import Pointer
from parl_agents.settings.models import (
    ControlModelSettings,
    NetworkSettings,
    QModelSettings,
    QNetworkSettings,
    SACModelSettings,
)

_DEFAULTS = {"hidden_sizes": [256, 256], "activation": "relu"}


class EncodedMLP(nn.Layer):
    """Maps observations, and vectors of `extra` numbers in all, through an MLP to `outputs` numbers."""

    def __init__(
        self, space: Any, extra: int, outputs: int, gain: float, s: NetworkSettings, make: Any = make_encoder
    ) -> None:
        super().__init__()
        self.encoder = make(space, s, mlp=False)
        # An image's encoder already ends in a wide layer. Of a user's, only the width is known.
        if getattr(self.encoder, "has_only_images", True) and not extra:
            self.head = linear(self.encoder.width, outputs, gain)
        else:
            last = linear(s.hidden_sizes[-1], outputs, gain)
            layer_norm = isinstance(s, QNetworkSettings) and s.layer_norm
            self.head = MLP(self.encoder.width + extra, s.hidden_sizes, s.activation, last, layer_norm)
            if getattr(self.encoder, "may_be_zero", False):
                self.head.spread_biases()

    def forward(self, obs: Nest, *extra: Tensor) -> Tensor:
        return self.head(self.head_input(obs, *extra))

    def head_input(self, obs: Nest, *extra: Tensor) -> Tensor:
        """Return the encoded observations beside the extra vectors."""
        return side_by_side([self.encoder(obs), *extra])


class Recall(nn.Layer):
    """An encoder and a memory. Its output is a dict in `space`, with the `critic_only` keys as they came."""

    def __init__(
        self, observation_space: Any, settings: Any, critic_only: tuple[str, ...], make: Any
    ) -> None:
        super().__init__()
        public, private = split_critic_only(observation_space, critic_only)
        self._critic_only = critic_only
        one_layer = settings.model_copy(update={"hidden_sizes": settings.hidden_sizes[:1]})
        self.encoder = make(public, one_layer)
        self.core = MEMORIES[settings.memory](self.encoder.width, settings)
        features = Box(-np.inf, np.inf, (self.encoder.width + self.core.width,))
        self.space = Dict([("recalled", features), *(private.items() if private else ())])

    def forward(self, obs: Nest, first: Tensor, state: Nest) -> tuple[Nest, Nest]:
        x = over_time(self.encoder, without_keys(obs, self._critic_only))
        recalled, state = self.core(x, first, state)
        private = {key: obs[key] for key in self._critic_only if key in obs}
        return {"recalled": side_by_side([x, recalled]), **private}, state


class ReplayModel(BuiltIn):
    """A model that may have a memory. Its other methods then take the features of `recall` as `obs`."""

    memory: Recall | None

    def _add_memory(self, space: Any, s: Any, critic_only: tuple[str, ...] = ()) -> tuple[Any, Any]:
        """Add the memory, if any. Return the input space and the settings of the networks after it."""
        self.memory = None if s.memory == "none" else Recall(space, s, critic_only, self._encoder)
        if self.memory is None:
            return space, s
        return self.memory.space, s.model_copy(update={"encoder": "auto"})

    def _network(self, space: Any, extra: int, outputs: int, gain: float, s: Any) -> EncodedMLP:
        """Make a network on the observations, or on the features of the memory, which has encoded them."""
        make = self._encoder if self.memory is None else make_encoder
        return EncodedMLP(space, extra, outputs, gain, s, make)

    def initial_state(self, batch: int) -> Nest:
        return () if self.memory is None else self.memory.core.initial_state(batch)

    def recall(self, obs: Nest, first: Tensor, state: Nest) -> tuple[Nest, Nest]:
        """Return the memory's features for `obs` [T, B, ...], and the next recurrent state."""
        assert self.memory is not None
        return self.memory(obs, first, state)


class QModel(ReplayModel):
    """DQN's model. It returns each action's value, or its quantiles along a last axis."""

    settings_class = QModelSettings
    compilable = True

    def __init__(self, observation_space: Any, action_space: Any, **settings: Any) -> None:
        super().__init__()
        s = self.settings_class.parse(_DEFAULTS | settings)
        space, s = self._add_memory(observation_space, s)
        self._dueling, self._quantiles = s.dueling, s.quantiles
        self._outputs = spaces.options(action_space) + s.dueling
        self.pointer = None
        if s.pointer is None:
            self.network = self._network(space, 0, self._outputs * s.quantiles, 0.1, s)
        else:
            self.network = self._encoder(space, s)
            self.pointer = Pointer(space, action_space, self.network.width, s, s.quantiles, int(s.dueling))
        self._finish(s)

    @paddle.jit.not_to_static
    def forward(self, obs: Nest) -> Tensor:
        q = self.network(obs)
        if self.pointer is not None:
            q = self.pointer(q, obs) if self._quantiles > 1 else self.pointer(q, obs).squeeze(2)
        elif self._quantiles > 1:
            q = q.reshape([-1, self._outputs, self._quantiles])
        if not self._dueling:
            return q
        value, advantages = q.split([1, -1], 1) if self.pointer is None else (q[:, -1:], q[:, :-1])
        return value + advantages - advantages.mean(1, keepdim=True)


class _ControlModel(ReplayModel):
    """An actor and its critics, which share no layer but a memory. Actions are between -1 and 1."""

    settings_class = ControlModelSettings

    def __init__(self, observation_space: Any, action_space: Any, **settings: Any) -> None:
        super().__init__()
        s, size = self.settings_class.parse(_DEFAULTS | settings), spaces.size(action_space)
        self.critic_only = tuple(s.critic_only)
        space, s = self._add_memory(observation_space, s, self.critic_only)
        public, _ = split_critic_only(space, self.critic_only)
        self.actor, of_critics = self._actor(public, size, s)
        self.critics = nn.LayerList(
            [self._network(space, size, 1, 1.0, of_critics) for _ in range(s.critics)]
        )
        self._finish(s)

    def _actor(self, space: Any, size: int, s: Any) -> tuple[nn.Layer, Any]:
        """Make the actor for actions of this size, and return it with the settings of the critics."""
        return self._network(space, 0, size, 0.01, s), s

    def value(self, obs: Nest, action: Tensor) -> list[Tensor]:
        """Return each critic's value of the action, as [N, 1]."""
        if any(type(one) is not EncodedMLP or has_hooks(one) for one in self.critics):
            return [critic(obs, action) for critic in self.critics]
        inputs = [critic.head_input(obs, action) for critic in self.critics]
        return MLP.each([critic.head for critic in self.critics], inputs)

    def get_actor_params(self) -> list[Tensor]:
        """List the actor's parameters."""
        return self.actor.parameters()

    def get_critic_params(self) -> list[Tensor]:
        """List the parameters of the critics, and of the memory, which learns from their loss."""
        return self.critics.parameters() + ([] if self.memory is None else self.memory.parameters())


class SACModel(_ControlModel):
    """The model of SAC and OAC: a Gaussian actor and its critics. Keywords are model settings."""

    settings_class = SACModelSettings
    compilable = True

    def _actor(self, space: Any, size: int, s: Any) -> tuple[nn.Layer, Any]:
        self.clips_actions = s.cloned_actor == "gaussian"
        if not s.cloned_actor:
            return super()._actor(space, 2 * size, s)
        encoder = self._encoder(space, s)
        return nn.Sequential(("encoder", encoder), ("head", linear(encoder.width, 2 * size, 0.01))), _of_q(s)

    def policy(self, obs: Nest) -> tuple[Tensor, Tensor]:
        """Return the mean and the log scale of a Gaussian.

        The action is its tanh, or with `clips_actions` the nearest number between -1 and 1.
        """
        loc, log_scale = self.actor(without_keys(obs, self.critic_only)).chunk(2, 1)
        return loc, log_scale.clip(-20.0, 2.0)


class TD3Model(_ControlModel):
    """The model of TD3 and DDPG: a deterministic actor and its critics. Keywords are model settings."""

    compilable = True

    def policy(self, obs: Nest) -> Tensor:
        """Return the action."""
        return self.actor(without_keys(obs, self.critic_only)).tanh()

    def Q1(self, obs: Nest, action: Tensor) -> Tensor:
        """Return the first critic's value alone."""
        return self.critics[0](obs, action)


class IQLModel(DefaultModel):
    """IQL's model: the default one, whose critic is V, with two Q-networks for any kind of action."""

    compilable = True

    def __init__(self, observation_space: Any, action_space: Any, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        s = self.settings_class.parse(settings)
        self._action_spaces = nests.leaves(spaces.as_nest(action_space))
        self.q_encoder = self._encoder(observation_space, _of_q(s), mlp=False)
        inputs = self.q_encoder.width + sum(map(spaces.width, self._action_spaces))
        self.q_heads = nn.LayerList(
            [MLP(inputs, s.hidden_sizes, s.activation, linear(s.hidden_sizes[-1], 1, 1.0)) for _ in range(2)]
        )
        self._finish(s)

    def q(self, obs: Nest, action: Nest) -> list[Tensor]:
        """Return each Q-network's value of the action, as [N, 1]."""
        x = side_by_side([self.q_encoder(obs), *action_vectors(self._action_spaces, action)])
        return MLP.each(list(self.q_heads), [x, x])

    def get_q_params(self) -> list[Tensor]:
        """List the parameters of the Q-networks."""
        return self.q_encoder.parameters() + self.q_heads.parameters()


def _of_q(s: NetworkSettings) -> NetworkSettings:
    """Return the settings of IQL's Q-networks, which see sets of entities as flat vectors."""
    return s.model_copy(update={"encoder": "auto"}) if s.encoder == "attention" else s


class CQLModel(BuiltIn):
    """CQL's model. Calling it makes a `QModel` for a Discrete action, and otherwise a `SACModel`."""

    settings_class = NetworkSettings

    def __new__(cls, observation_space: Any, action_space: Any, **settings: Any) -> Any:
        model_class = QModel if isinstance(action_space, Discrete) else SACModel
        return model_class(observation_space, action_space, **settings)
