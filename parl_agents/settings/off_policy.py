"""The settings of the algorithms that learn from a replay buffer."""

from __future__ import annotations

from typing import Any, ClassVar

from gymnasium.spaces import Box, Discrete
from pydantic import Field, ValidationInfo, field_validator

from parl_agents.settings.algorithms import AlgorithmSettings
from parl_agents.settings.base import Count, Fraction, Natural, Positive
from parl_agents.settings.models import NetworkSettings, QModelSettings


class OffPolicySettings(AlgorithmSettings):
    """Every off-policy algorithm"""

    action_kind = "one Discrete action, or one Box"

    max_grad_norm: Positive | None = None
    """Clip the gradient's global norm to this."""
    learning_starts: Natural = 1000
    """Steps with uniformly random actions before the first gradient step."""
    buffer_size: Count = Field(1_000_000, validate_default=True)
    """Capacity of the replay buffer, in steps."""
    save_buffer: bool = True
    """Write the buffer's new transitions into the run folder with each checkpoint."""
    minibatch_size: Count = 256
    """Transitions in a minibatch."""
    updates_per_step: Positive = Field(1.0, le=10_000)
    """Replay ratio: gradient steps for each environment step, however fast the actors are."""
    n_step: Count = Field(1, le=100)
    """n of the n-step returns."""
    prioritized: bool = False
    """Prioritised experience replay by TD error (Schaul et al., 2016)."""
    priority_exponent: Fraction = 0.6
    """Its α: a transition is sampled in proportion to this power of its TD error."""
    importance_exponent: Fraction = 0.4
    """Its β, the exponent of the importance-sampling weights. It rises to 1 at `steps`."""
    hindsight: bool = False
    """[Hindsight experience replay](off-policy.md#goals) (Andrychowicz et al., 2017), for goals."""
    hindsight_fraction: Fraction = 0.8
    """Share of each minibatch that it relabels: k / (k + 1) for the paper's k."""
    sequence_length: Count = 16
    """With a [memory](memory.md#from-a-replay-buffer): steps of each sequence that are learned from."""
    burn_in: Natural = 4
    """Steps before those, which only bring the stored memory up to date."""
    tau: Fraction = Field(0.005, gt=0)
    """Polyak coefficient τ of the target networks."""

    @field_validator("buffer_size")
    @classmethod
    def _holds_the_start(cls, size: int, others: ValidationInfo) -> int:
        if size < (least := max(100, others.data.get("learning_starts", 0))):
            raise ValueError(
                f"The buffer must hold {least:,} steps or more: learning_starts, and at least 100"
            )
        return size

    @staticmethod
    def takes(action_space: Any) -> bool:
        return isinstance(action_space, (Discrete, Box))


class QLearningSettings(OffPolicySettings):
    """DQN, QMIX and VDN"""

    model_settings: ClassVar[type[NetworkSettings]] = QModelSettings
    action_kind = "one Discrete action"

    tau: Fraction = Field(1.0, gt=0)
    """Polyak coefficient τ of the target network. 1 is a hard update."""
    target_update_every: Count = 250
    """Gradient steps between updates of the target network."""
    double: bool = True
    """Double Q-learning (van Hasselt et al., 2016)."""
    exploration_steps: Count = 50_000
    """Steps after `learning_starts` over which the ε of ε-greedy exploration falls linearly from 1."""
    final_epsilon: Fraction = 0.01
    """ε afterwards."""

    @staticmethod
    def takes(action_space: Any) -> bool:
        return isinstance(action_space, Discrete)


class DQNSettings(QLearningSettings):
    """DQN"""

    huber_loss: bool = True
    """The paper's loss, which suits clipped rewards. False is the squared error, which fits the mean."""
