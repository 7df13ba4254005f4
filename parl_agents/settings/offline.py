"""The settings of the algorithms that learn from a dataset."""

from __future__ import annotations

from typing import Any, ClassVar

from gymnasium.spaces import Discrete
from pydantic import Field

from parl_agents.settings.algorithms import AlgorithmSettings
from parl_agents.settings.base import Count, Fraction, Ineffective, NonNegative, Number, Positive, RunContext
from parl_agents.settings.models import ModelSettings
from parl_agents.settings.off_policy import ControlSettings


class OfflineSettings(AlgorithmSettings):
    """The settings of every offline algorithm."""

    needs_rewards: ClassVar[bool] = True
    needs_next_masks: ClassVar[bool] = False
    """Whether its targets take the best of the actions that are allowed next."""

    max_grad_norm: Positive | None = None
    """The gradient's global norm is clipped to this."""
    minibatch_size: Count = 256
    """The number of transitions in a minibatch."""
    held_out: Fraction = Field(0.0, lt=1)
    """The share of episodes that are kept for validation. Without an environment, the default is 0.1."""
    estimate_every: Count | None = None
    """The number of updates between [estimates](../guides/estimate.md) on the held-out episodes. Without an
    environment, the default is a tenth of `steps`, and at least 1,000."""

    def without_effect(self, run: RunContext) -> Ineffective:
        name = run.settings["algorithm"]
        yield "correlated_noise noise_steps", f"in {name}, which samples no actions to learn from"
        yield from super().without_effect(run)
        if not self.needs_rewards:
            yield "gamma scale_rewards clip_rewards estimate_every", f"in {name}, which reads no rewards"
        if not self.held_out:
            yield "estimate_every", "without held_out"


class _LikelihoodSettings(OfflineSettings):
    model_settings = ModelSettings

    min_log_scale: Number = -2.0
    """The least log standard deviation of a Gaussian policy, which deterministic data would drive to -∞."""

    def without_effect(self, run: RunContext) -> Ineffective:
        yield from super().without_effect(run)
        if not any(run.is_continuous):
            yield "min_log_scale", "on discrete actions"
        if run.settings.get("distribution") == "beta":
            yield "min_log_scale", "on a Beta distribution"


class BCSettings(_LikelihoodSettings):
    """The settings of BC."""

    needs_rewards = False


class IQLSettings(_LikelihoodSettings):
    """The settings of IQL."""

    tau: Fraction = Field(0.005, gt=0)
    """The Polyak coefficient of the target network."""
    expectile: Fraction = Field(0.7, gt=0, lt=1)
    """The paper's τ: V is this expectile of Q over the data's actions. 0.5 is SARSA."""
    beta: NonNegative = 3.0
    """The inverse temperature β of the advantage weights. 0 is behaviour cloning."""
    max_weight: Positive = 100.0
    """The weights exp(β A) are clipped to this."""
    normalize_advantages: bool = False
    """Divide A by its root mean square in each minibatch, so that β fits any scale of rewards."""


class CQLSettings(OfflineSettings):
    """The settings of CQL."""

    needs_next_masks = True
    action_kind = "one Discrete action, or one Box of continuous actions with finite bounds"

    tau: Fraction = Field(0.005, gt=0)
    """The Polyak coefficient τ of the target networks."""
    conservative_coeff: NonNegative = 5.0
    """The paper's α: the weight of the penalty beside half the squared TD error."""
    action_samples: Count = 10
    """For continuous actions, this many uniform ones and as many of the policy's give the soft maximum."""
    entropy_coeff: Positive = 1.0
    """For continuous actions, this is the initial temperature, which is tuned as in SAC."""

    def without_effect(self, run: RunContext) -> Ineffective:
        yield from super().without_effect(run)
        if not any(run.is_continuous):
            yield "action_samples entropy_coeff", "on discrete actions"

    @staticmethod
    def takes(action_space: Any) -> bool:
        return isinstance(action_space, Discrete) or ControlSettings.takes(action_space)
