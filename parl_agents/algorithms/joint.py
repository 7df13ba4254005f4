"""Centralised training with decentralised execution: one algorithm over all policies of a team."""

from __future__ import annotations

from typing import Any, ClassVar, TypeVar

from gymnasium.spaces import Tuple
from paddle import nn

from parl_agents.algorithms.off_policy import OffPolicy
from parl_agents.models.built_in import declares_compilable, is_compilable
from parl_agents.models.joint import JointModel, MemberModel
from parl_agents.settings.off_policy import JointSettings

_Settings = TypeVar("_Settings", bound=JointSettings)


class Joint(OffPolicy[_Settings]):
    """Learns from transitions of the whole team, and never acts. A subclass defines `central_network`.

    In a batch, `obs` is as `JointModel` describes it, `reward` is [B, N], and `action` has an entry for each
    agent. Continuous actions lie between -1 and 1.
    """

    family = "parl_agents.families:JointFamily"
    model_class = MemberModel
    member_class: ClassVar[type[OffPolicy[Any]]]
    """What each policy acts by, on its own observation."""

    def __init__(self, model: JointModel, central_space: Any, action_space: Tuple, **settings: Any) -> None:
        super().__init__(model, **settings)
        self.action_space = action_space
        model.central = self.central_network(central_space)

    @classmethod
    def member(cls, model: nn.Layer, **settings: Any) -> OffPolicy[Any]:
        known = cls.member_class.settings_class.model_fields
        return cls.member_class(model, **{name: settings[name] for name in settings.keys() & known})

    def central_network(self, space: Any) -> nn.Layer:
        """What only training needs. It takes elements of `space`."""
        raise NotImplementedError

    def _is_compilable(self) -> bool:
        return declares_compilable(self) and all(map(is_compilable, self.model.members))
