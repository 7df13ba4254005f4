"""The built-in models of IQL and CQL."""

from __future__ import annotations

from typing import Any

from gymnasium.spaces import Box, Discrete
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.backend.tensors import constant
from parl_agents.models.action_values import QModel, SACModel
from parl_agents.models.built_in import BuiltIn
from parl_agents.models.default import DefaultModel
from parl_agents.models.encoders import Encoder
from parl_agents.models.heads import is_unit, middle_and_radius
from parl_agents.models.layers import MLP, flat, linear, side_by_side
from parl_agents.settings.models import NetworkSettings


class IQLModel(DefaultModel):
    """PPO's model, whose critic is V, and two Q-networks on any actions. Keywords are model settings."""

    compilable = True

    def __init__(self, observation_space: Any, action_space: Any, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        s, self._actions = self.settings_class.parse(settings), nests.leaves(spaces.as_nest(action_space))
        plain = s.model_copy(update={"encoder": "auto"}) if s.encoder == "attention" else s
        self.q_encoder = Encoder(observation_space, plain, mlp=False)
        inputs = self.q_encoder.width + sum(map(spaces.width, self._actions))
        self.q_heads = nn.LayerList(
            [MLP(inputs, s.hidden_sizes, s.activation, linear(s.hidden_sizes[-1], 1, 1.0)) for _ in range(2)]
        )
        self._complete(s)

    def q(self, obs: Nest, action: Nest) -> list[Tensor]:
        x = side_by_side([self.q_encoder(obs), *map(_as_input, self._actions, nests.leaves(action))])
        return MLP.each(list(self.q_heads), [x, x])

    def get_q_params(self) -> list[Tensor]:
        return self.q_encoder.parameters() + self.q_heads.parameters()


def _as_input(space: Any, action: Tensor) -> Tensor:
    if not isinstance(space, Box) or is_unit(space):
        return flat(space, action, from_zero=True)
    middle, radius = map(constant, middle_and_radius(space))
    return (action - middle) / radius


class CQLModel(BuiltIn):
    """Makes DQN's model for a Discrete action, and else SAC's."""

    settings_class = NetworkSettings

    def __new__(cls, observation_space: Any, action_space: Any, **settings: Any) -> Any:
        kind = QModel if isinstance(action_space, Discrete) else SACModel
        return kind(observation_space, action_space, **settings)
