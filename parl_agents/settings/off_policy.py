"""The settings of the algorithms that learn from a replay buffer."""

from __future__ import annotations

from typing import Any

from gymnasium.spaces import Box, Discrete
from pydantic import Field, ValidationInfo, field_validator

from parl_agents import _spaces as spaces
from parl_agents.settings.algorithms import AlgorithmSettings
from parl_agents.settings.base import Count, Fraction, Natural, NonNegative, Number, Positive
from parl_agents.settings.models import ControlModelSettings, QModelSettings


class OffPolicySettings(AlgorithmSettings):
    """Every off-policy algorithm"""

    max_grad_norm: Positive | None = None
    """Clip the gradient's global norm to this."""
    learning_starts: Natural = 1000
    """Steps of random play before the first update."""
    buffer_size: Count = Field(1_000_000, validate_default=True)
    """Steps that the replay buffer holds."""
    save_buffer: bool = True
    """Write the buffer's new transitions into the run folder with each checkpoint."""
    minibatch_size: Count = 256
    """Steps in one update."""
    updates_per_step: Positive = 1.0
    """Updates for each environment step, however fast the actors are."""
    n_step: Count = Field(1, le=100)
    """Rewards that are summed before a target bootstraps."""
    prioritized: bool = False
    """Draw steps by the size of their last error (Schaul et al., 2016), rather than uniformly."""
    priority_exponent: Fraction = 0.6
    """The power of that error to which a step's chance is proportional."""
    importance_exponent: Fraction = 0.4
    """How much of the bias of those chances is undone at the start. It rises to 1 at `steps`."""
    tau: Fraction = Field(0.005, gt=0)
    """The part of the way that a target network moves toward its model."""

    @field_validator("buffer_size")
    @classmethod
    def _holds_the_start(cls, size: int, others: ValidationInfo) -> int:
        if size < (least := max(100, others.data.get("learning_starts", 0))):
            raise ValueError(
                f"The buffer must hold {least:,} steps or more: learning_starts, and at least 100"
            )
        return size


class ControlSettings(OffPolicySettings):
    """SAC, TD3 and DDPG"""

    model_settings = ControlModelSettings
    action_kind = "one Box of continuous actions with finite bounds"

    critic_learning_rate: Positive | None = None
    """The critics' rate at the start. Unset: `learning_rate`."""

    @staticmethod
    def takes(action_space: Any) -> bool:
        return isinstance(action_space, Box) and bool(spaces.bounded(action_space).all())


class SACSettings(ControlSettings):
    """SAC"""

    entropy_coeff: Positive = 0.2
    """The temperature at the start."""
    learn_temperature: bool = True
    """Move the temperature so that the policy has `target_entropy`."""
    target_entropy: Number | None = None
    """In nats, of actions between -1 and 1. Unset: minus their number."""


class TD3Settings(ControlSettings):
    """TD3 and DDPG"""

    exploration_noise: NonNegative = 0.1
    """Standard deviation of the noise on the actors' actions, in halves of their range."""
    target_noise: NonNegative = 0.2
    """That of the noise on the actions in a target."""
    target_noise_clip: NonNegative = 0.5
    """The most that this noise can be."""
    policy_delay: Count = 2
    """Updates of the critics for one of the actor and of the target networks."""


class DQNSettings(OffPolicySettings):
    """DQN"""

    model_settings = QModelSettings
    action_kind = "one Discrete action"

    tau: Fraction = Field(1.0, gt=0)
    """The part of the way that the target network moves toward the model."""
    target_update_every: Count = 250
    """Updates between two such moves."""
    double: bool = True
    """The model picks the next action, and the target network values it (van Hasselt et al., 2016)."""
    exploration_steps: Count = 50_000
    """Steps after `learning_starts` over which the chance of a random action falls from 1."""
    final_epsilon: Fraction = 0.01
    """That chance afterwards."""

    @staticmethod
    def takes(action_space: Any) -> bool:
        return isinstance(action_space, Discrete)
