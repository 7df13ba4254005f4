"""The settings of the algorithms that learn from a replay buffer, alone or as a team."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from gymnasium.spaces import Box, Discrete
from pydantic import Field, ValidationInfo, field_validator

from parl_agents import _spaces as spaces
from parl_agents.settings.algorithms import AlgorithmSettings, BonusSettings, HorizonSettings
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
    """Largest global norm of the gradient. A larger gradient is scaled down to it."""
    learning_starts: Natural = 1000
    """Number of steps with uniformly random actions before the first gradient step."""
    buffer_size: Count = Field(1_000_000, validate_default=True)
    """Capacity of the replay buffer, in steps."""
    save_buffer: bool = True
    """Whether each checkpoint also saves the replay buffer, so that a resumed run keeps it."""
    minibatch_size: Count = 256
    """Number of transitions in a minibatch."""
    updates_per_step: Positive = Field(1.0, le=10_000)
    """Replay ratio: the number of gradient steps for each environment step, however fast the actors are."""
    n_step: Count = Field(1, le=100)
    """Number of steps n in the n-step returns."""
    prioritized: bool = False
    """Whether to use prioritised experience replay (Schaul et al., 2016)."""
    priority_exponent: Fraction = 0.6
    """The α of prioritised replay: a transition is sampled in proportion to this power of its TD error."""
    importance_exponent: Fraction = 0.4
    """The β of prioritised replay: the exponent of its importance weights, which rises to 1 at `steps`."""
    hindsight: bool = False
    """Whether to use [hindsight experience replay](../guides/replay.md) (Andrychowicz et al., 2017), which
    needs a goal-conditioned environment."""
    hindsight_fraction: Fraction = 0.8
    """Fraction of each minibatch whose goals are relabelled. It is k / (k + 1) for the paper's k."""
    sequence_length: Count = 16
    """Number of steps that a [recurrent model](../guides/recurrent.md) learns from in each replayed
    sequence."""
    burn_in: Natural = 4
    """Number of extra steps before each replayed sequence, which only refresh the stored recurrent state."""
    tau: Fraction = Field(0.005, gt=0)
    """Polyak coefficient τ of the target networks."""

    @field_validator("buffer_size")
    @classmethod
    def _holds_the_start(cls, size: int, others: ValidationInfo) -> int:
        if size < (least := max(100, others.data.get("learning_starts", 0))):
            raise ValueError(
                f"The buffer must hold {least:,} steps or more, which is learning_starts or 100, whichever "
                "is larger"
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
            yield "sequence_length burn_in", "without a recurrent model"


class QLearningSettings(OffPolicySettings):
    """The settings of DQN, QMIX and VDN."""

    model_settings: ClassVar[type[NetworkSettings]] = QModelSettings
    action_kind = "one Discrete action"

    tau: Fraction = Field(1.0, gt=0)
    """Polyak coefficient τ of the target network. With 1, each update is a full copy."""
    target_update_every: Count = 250
    """Number of gradient steps between updates of the target network."""
    double: bool = True
    """Whether to use double Q-learning (van Hasselt et al., 2016)."""
    exploration_steps: Count = 50_000
    """Number of steps after `learning_starts` during which ε falls linearly from 1 to `final_epsilon`."""
    final_epsilon: Fraction = 0.01
    """Final ε of ε-greedy exploration: the probability of a random action after `exploration_steps`."""

    @staticmethod
    def takes(action_space: Any) -> bool:
        return isinstance(action_space, Discrete)


class DQNSettings(QLearningSettings, BonusSettings):
    """The settings of DQN."""

    huber_loss: bool = True
    """Whether to use the paper's Huber loss, which suits clipped rewards. Otherwise the loss is the squared
    error, which fits the mean of the targets."""


class ControlSettings(OffPolicySettings):
    """The settings of SAC, TD3 and DDPG."""

    model_settings = ControlModelSettings
    action_kind = "one Box of continuous actions with finite bounds"

    critic_learning_rate: Positive | None = None
    """Learning rate of the critics. If unset, it is `learning_rate`."""

    @staticmethod
    def takes(action_space: Any) -> bool:
        return isinstance(action_space, Box) and bool(spaces.bounded(action_space).all())


class SACSettings(ControlSettings, HorizonSettings):
    """The settings of SAC."""

    model_settings = SACModelSettings
    steps_to_final_gamma = 300_000

    entropy_coeff: Positive = 0.2
    """Temperature α, the weight of the entropy. With `learn_temperature`, this is its initial value."""
    learn_temperature: bool = True
    """Whether to tune α automatically, so that the policy's entropy approaches `target_entropy`."""
    target_entropy: Number | None = None
    """Target entropy in nats, for actions rescaled to [-1, 1]. If unset, it is minus the action dimension."""
    policy_delay: Count = 1
    """Number of critic updates for each update of the actor and the temperature."""
    critic_warmup: Natural = 0
    """Number of critic updates before the actor's first update. The actor's learning rate then rises from 0
    over the same number of updates."""
    anchor_coeff: NonNegative = 0.0
    """Coefficient of a penalty on the actor's squared distance from its own moving average, relative to the
    mean absolute Q-value. It steadies the fine-tuning of an offline policy, and fades out over 12,000
    updates."""

    def without_effect(self, run: RunContext) -> Ineffective:
        yield from super().without_effect(run)
        if not self.learn_temperature:
            yield "target_entropy", "without learn_temperature=true"


class TD3Settings(ControlSettings):
    """The settings of TD3 and DDPG."""

    exploration_noise: NonNegative = 0.1
    """Standard deviation σ of the Gaussian exploration noise, for actions rescaled to [-1, 1]."""
    target_noise: NonNegative = 0.2
    """Standard deviation of the noise that target policy smoothing adds to the target action."""
    target_noise_clip: NonNegative = 0.5
    """The c of target policy smoothing: its noise is clipped to [−c, c]."""
    policy_delay: Count = 2
    """Number of critic updates d for each update of the actor and the target networks."""

    def without_effect(self, run: RunContext) -> Ineffective:
        yield from super().without_effect(run)
        if not self.target_noise:
            yield "target_noise_clip", "without target_noise"


class OACSettings(SACSettings):
    """The settings of OAC."""

    beta: NonNegative = 4.66
    """The β_UB of OAC: the upper bound on Q is the critics' mean plus β_UB times half their difference."""
    delta: NonNegative = 23.53
    """The δ of OAC: the KL divergence of the exploration policy from the learned one. With 0, OAC is SAC."""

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
    """How the agents' Q-values are combined: by a monotonic mixing network (`qmix`) or as a sum (`vdn`)."""
    mixer_size: Count = 32
    """Width of the mixing network. Its hypernetwork is twice as wide."""
    cut_returns: bool = False
    """Whether an n-step return ends before a step at which any agent explored, as in Watkins's Q(λ)."""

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
    """Widths of the hidden layers of each agent's critic."""
    critic_learning_rate: Positive | None = None
    """Learning rate of the critics. If unset, it is `learning_rate`."""
    exploration_noise: NonNegative = 0.1
    """Standard deviation of the Gaussian exploration noise on continuous actions, rescaled to [-1, 1]."""
    output_penalty: NonNegative = 1e-3
    """Coefficient of an L2 penalty on the actors' outputs, which keeps softmax and tanh from saturating."""

    def without_effect(self, run: RunContext) -> Ineffective:
        yield from super().without_effect(run)
        if not any(run.is_continuous):
            yield "exploration_noise", "on discrete actions"

    @staticmethod
    def takes(action_space: Any) -> bool:
        return isinstance(action_space, Discrete) or ControlSettings.takes(action_space)
