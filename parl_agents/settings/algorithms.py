"""The settings of all algorithms and of the on-policy ones. Checking them needs no Paddle."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator

from parl_agents import schedules
from parl_agents.settings.base import Count, Fraction, NonNegative, Positive, Settings
from parl_agents.settings.models import ModelSettings, NetworkSettings


def _in_order(pieces: list[tuple[float, float]]) -> list[tuple[float, float]]:
    schedules.check_pieces(pieces)
    return pieces


Schedule = (
    Literal["constant", "linear"] | Annotated[list[tuple[Fraction, NonNegative]], AfterValidator(_in_order)]
)


class AlgorithmSettings(Settings):
    """Every algorithm"""

    whole_episodes: ClassVar[bool] = False
    model_settings: ClassVar[type[NetworkSettings]]
    """Those of its built-in model."""
    action_kind: ClassVar[str] = "any actions"

    gamma: Fraction = 0.99
    """Discount."""
    learning_rate: Positive = 1e-3
    """The optimiser's rate at the start."""
    learning_rate_schedule: Schedule = "constant"
    """`constant`, `linear` (to zero at `steps`), or pairs of [fraction of `steps`, factor]."""
    optimizer: Literal["adam", "rmsprop"] = "adam"
    """The optimiser."""
    optimizer_epsilon: Positive = 1e-8
    """Added to the root of the optimiser's mean squared gradient."""
    max_grad_norm: Positive | None = 40.0
    """Clip the gradient's global norm to this."""

    @staticmethod
    def takes(action_space: Any) -> bool:
        """Whether these actions are of `action_kind`."""
        return True


class OnPolicySettings(AlgorithmSettings):
    """Every on-policy algorithm"""

    model_settings = ModelSettings

    entropy_coeff: NonNegative = 0.01
    """Weight of the entropy bonus at the start."""
    entropy_schedule: Schedule = "constant"
    """As `learning_rate_schedule`."""
    vf_loss_coeff: NonNegative = 0.5
    """Weight of the value loss, which is half the squared error."""
    normalize_advantages: bool = False
    """Standardise the advantages in each minibatch."""


class A2CSettings(OnPolicySettings):
    """A2C"""

    gae_lambda: Fraction = 1.0
    """λ of generalised advantage estimation. 1 gives n-step returns."""


class A3CSettings(A2CSettings):
    """A3C"""

    optimizer: Literal["adam", "rmsprop"] = "rmsprop"
    """The optimiser."""
    critic_learning_rate: Positive | None = None
    """The rate for the parameters under `model.critic`. Unset: `learning_rate`."""


class _MinibatchSettings(OnPolicySettings):
    epochs: Count = 1
    """Passes over each rollout."""
    minibatch_size: Count | None = None
    """Steps in one gradient. IMPALA, and a model with memory, round it to whole sequences. Unset: all."""


class IMPALASettings(_MinibatchSettings):
    """IMPALA"""

    vtrace_lambda: Fraction = 1.0
    """λ of V-trace."""
    clip_rho_threshold: Positive = 1.0
    """Upper limit of the importance weights in the value targets."""
    clip_pg_rho_threshold: Positive = 1.0
    """Upper limit of the importance weights in the policy gradient."""


class PPOSettings(_MinibatchSettings):
    """PPO"""

    epochs: Count = 4
    """Passes over each rollout."""
    normalize_advantages: bool = True
    """Standardise the advantages in each minibatch."""
    gae_lambda: Fraction = 0.95
    """λ of generalised advantage estimation."""
    clip_range: Positive = 0.2
    """How far the probability ratio may leave 1 before it stops earning."""
    value_clip_range: Positive | None = None
    """How far a value may leave its earlier prediction before it stops earning."""
    target_kl: Positive | None = None
    """End an update once a minibatch's estimated KL from the update's start passes this."""
    recompute_advantages: bool = False
    """Estimate the advantages anew before each epoch."""
    actor_values: bool = True
    """Actors record their values, which saves the learner a pass. If false, they skip what they can."""


class REINFORCESettings(OnPolicySettings):
    """REINFORCE"""

    whole_episodes = True

    normalize_advantages: bool = True
    """Standardise the returns, or what the baseline leaves of them, across the batch."""
    baseline: bool = False
    """Subtract a learned value from each return."""
