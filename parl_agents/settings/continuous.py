"""The settings of the off-policy algorithms for continuous actions."""

from __future__ import annotations

from typing import Any

from gymnasium.spaces import Box

from parl_agents import _spaces as spaces
from parl_agents.settings.base import Count, NonNegative, Number, Positive
from parl_agents.settings.models import ControlModelSettings
from parl_agents.settings.off_policy import OffPolicySettings


class ControlSettings(OffPolicySettings):
    """SAC, TD3 and DDPG"""

    model_settings = ControlModelSettings
    action_kind = "one Box of continuous actions with finite bounds"

    critic_learning_rate: Positive | None = None
    """The critics' learning rate. Unset: `learning_rate`."""

    @staticmethod
    def takes(action_space: Any) -> bool:
        return isinstance(action_space, Box) and bool(spaces.bounded(action_space).all())


class SACSettings(ControlSettings):
    """SAC"""

    entropy_coeff: Positive = 0.2
    """Initial temperature α."""
    learn_temperature: bool = True
    """Tune α automatically toward `target_entropy`."""
    target_entropy: Number | None = None
    """In nats, of actions between -1 and 1. Unset: minus the action dimension."""
    policy_delay: Count = 1
    """Critic updates for each update of the actor and the temperature."""


class TD3Settings(ControlSettings):
    """TD3 and DDPG"""

    exploration_noise: NonNegative = 0.1
    """Standard deviation of the Gaussian exploration noise, for actions between -1 and 1."""
    target_noise: NonNegative = 0.2
    """Standard deviation of the noise of target policy smoothing."""
    target_noise_clip: NonNegative = 0.5
    """That noise is clipped to ± this."""
    policy_delay: Count = 2
    """Critic updates for each update of the actor and the target networks."""
