"""The settings of the algorithms that train several agents as one."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from gymnasium.spaces import Discrete
from pydantic import Field

from parl_agents.settings.base import Count, NonNegative, Positive
from parl_agents.settings.continuous import ControlSettings
from parl_agents.settings.models import MemberModelSettings
from parl_agents.settings.off_policy import OffPolicySettings, QLearningSettings


class JointSettings(OffPolicySettings):
    """Every algorithm with centralised training"""

    model_settings = MemberModelSettings


class QMIXSettings(QLearningSettings, JointSettings):
    """QMIX and VDN"""

    model_settings = MemberModelSettings

    mixer: Literal["qmix", "vdn"] = "qmix"
    """How the agents' values make the team's: by a monotonic network of the state, or as their sum."""
    mixer_size: Count = 32
    """Width of the mixing network. Its hypernetwork has twice that."""


class MADDPGSettings(JointSettings):
    """MADDPG"""

    action_kind = "one Discrete action, or one Box with finite bounds"

    critic_hidden_sizes: Annotated[list[Count], Field(min_length=1)] = Field(
        default_factory=lambda: [128, 128]
    )
    """Layer widths of each agent's critic."""
    critic_learning_rate: Positive | None = None
    """The critics' learning rate. Unset: `learning_rate`."""
    exploration_noise: NonNegative = 0.1
    """Standard deviation of the Gaussian noise on continuous actions, for actions between -1 and 1."""
    output_penalty: NonNegative = 1e-3
    """Weight of the mean square of the actors' outputs, which keeps softmax and tanh from saturating."""

    @staticmethod
    def takes(action_space: Any) -> bool:
        return isinstance(action_space, Discrete) or ControlSettings.takes(action_space)
