"""The settings of the algorithms that learn from a replay buffer, alone or as a team."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from gymnasium.spaces import Box, Discrete
from pydantic import Field, ValidationInfo, field_validator

from parl_agents import _spaces as spaces
from parl_agents.settings.algorithms import AlgorithmSettings, BonusSettings
from parl_agents.settings.base import (
    Count,
    Fraction,
    Ineffective,
    Natural,
    NonNegative,
    Number,
    Positive,
    RunContext,
)
from parl_agents.settings.models import (
    ControlModelSettings,
    MemberModelSettings,
    NetworkSettings,
    QModelSettings,
    SACModelSettings,
)


class OffPolicySettings(AlgorithmSettings):
    """The settings of every off-policy algorithm."""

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
    """The α of prioritised replay: a transition is sampled in proportion to this power of its TD error."""
    importance_exponent: Fraction = 0.4
    """The β of prioritised replay: the exponent of its importance weights, which rises to 1 at `steps`."""
    hindsight: bool = False
    """[Hindsight experience replay](off-policy.md#goals) (Andrychowicz et al., 2017), for goals."""
    hindsight_fraction: Fraction = 0.8
    """Share of each minibatch that hindsight relabels: k / (k + 1) for the paper's k."""
    sequence_length: Count = 16
    """With a [memory](memory.md#from-a-replay-buffer): steps of each sequence that are learned from."""
    burn_in: Natural = 4
    """Steps before each sequence, which only bring the stored recurrent state up to date."""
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

    def without_effect(self, run: RunContext) -> Ineffective:
        yield from super().without_effect(run)
        if not self.hindsight:
            yield "hindsight_fraction", "without hindsight=true"
        if not self.prioritized:
            yield "priority_exponent importance_exponent", "without prioritized=true"
        if not run.has_own_model and run.settings.get("memory", "none") == "none":
            yield "sequence_length burn_in", "without a memory"


class QLearningSettings(OffPolicySettings):
    """The settings of DQN, QMIX and VDN."""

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
    """The value of ε after `exploration_steps`."""

    @staticmethod
    def takes(action_space: Any) -> bool:
        return isinstance(action_space, Discrete)


class DQNSettings(QLearningSettings, BonusSettings):
    """The settings of DQN."""

    huber_loss: bool = True
    """The paper's loss, which suits clipped rewards. False is the squared error, which fits the mean."""


class ControlSettings(OffPolicySettings):
    """The settings of SAC, TD3 and DDPG."""

    model_settings = ControlModelSettings
    action_kind = "one Box of continuous actions with finite bounds"

    critic_learning_rate: Positive | None = None
    """The critics' learning rate. Unset: `learning_rate`."""

    @staticmethod
    def takes(action_space: Any) -> bool:
        return isinstance(action_space, Box) and bool(spaces.bounded(action_space).all())


class SACSettings(ControlSettings):
    """The settings of SAC."""

    model_settings = SACModelSettings

    entropy_coeff: Positive = 0.2
    """Initial temperature α."""
    learn_temperature: bool = True
    """Tune α automatically toward `target_entropy`."""
    target_entropy: Number | None = None
    """In nats, of actions between -1 and 1. Unset: minus the action dimension."""
    policy_delay: Count = 1
    """Critic updates for each update of the actor and the temperature."""
    critic_warmup: Natural = 0
    """Critic updates before the actor's first. Its learning rate then rises from 0 over as many again."""
    anchor_coeff: NonNegative = 0.0
    """Weight of the actor's squared distance from a slow average of itself, as a share of the mean |Q|."""

    def without_effect(self, run: RunContext) -> Ineffective:
        yield from super().without_effect(run)
        if not self.learn_temperature:
            yield "target_entropy", "without learn_temperature=true"


class TD3Settings(ControlSettings):
    """The settings of TD3 and DDPG."""

    exploration_noise: NonNegative = 0.1
    """Standard deviation of the Gaussian exploration noise, for actions between -1 and 1."""
    target_noise: NonNegative = 0.2
    """Standard deviation of the noise of target policy smoothing."""
    target_noise_clip: NonNegative = 0.5
    """The target noise is clipped to ± this."""
    policy_delay: Count = 2
    """Critic updates for each update of the actor and the target networks."""

    def without_effect(self, run: RunContext) -> Ineffective:
        yield from super().without_effect(run)
        if not self.target_noise:
            yield "target_noise_clip", "without target_noise"


class OACSettings(SACSettings):
    """The settings of OAC."""

    beta: NonNegative = 4.66
    """β_UB: the upper bound on Q is the critics' mean plus this many times half their difference."""
    delta: NonNegative = 23.53
    """δ: the KL divergence of the exploring policy from the learned one. 0 is SAC."""

    def without_effect(self, run: RunContext) -> Ineffective:
        yield from super().without_effect(run)
        if run.settings.get("critics") == 1:
            yield "beta", "with one critic"


class JointSettings(OffPolicySettings):
    """The settings of every algorithm with centralised training."""

    model_settings = MemberModelSettings


class QMIXSettings(QLearningSettings, JointSettings):
    """The settings of QMIX and VDN."""

    model_settings = MemberModelSettings

    mixer: Literal["qmix", "vdn"] = "qmix"
    """How the agents' values make the team's: by a monotonic network of the state, or as their sum."""
    mixer_size: Count = 32
    """Width of the mixing network. Its hypernetwork has twice that."""

    def without_effect(self, run: RunContext) -> Ineffective:
        yield from super().without_effect(run)
        if self.mixer == "vdn":
            yield "mixer_size", "with mixer=vdn"


class MADDPGSettings(JointSettings):
    """The settings of MADDPG."""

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

    def without_effect(self, run: RunContext) -> Ineffective:
        yield from super().without_effect(run)
        if not any(run.is_continuous):
            yield "exploration_noise", "on discrete actions"

    @staticmethod
    def takes(action_space: Any) -> bool:
        return isinstance(action_space, Discrete) or ControlSettings.takes(action_space)
