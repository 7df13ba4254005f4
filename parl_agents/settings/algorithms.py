"""The settings that all algorithms have, and those of the on-policy ones and of evolution strategies."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, get_args

from pydantic import AfterValidator, Field, PlainSerializer, field_validator

from parl_agents import schedules
from parl_agents._references import NOT_IMPORTABLE, name_of
from parl_agents.errors import InputError
from parl_agents.settings.base import (
    Count,
    Fraction,
    Ineffective,
    Integer,
    NonNegative,
    Positive,
    RunContext,
    Settings,
)
from parl_agents.settings.models import ModelSettings, NetworkSettings

_OptimizerName = Literal["adam", "adamw", "soap", "rmsprop", "tf_rmsprop", "dqn_rmsprop"]
OPTIMIZERS = get_args(_OptimizerName)


def _in_order(pieces: list[tuple[float, float]]) -> list[tuple[float, float]]:
    schedules.check_pieces(pieces)
    if pieces[-1][0] > 1:
        raise ValueError("Each pair is a fraction of the run, up to 1, and a factor: not a step and a rate")
    return pieces


def _function(given: Any) -> Any:
    if not (callable(given) or (isinstance(given, str) and (":" in given or given == NOT_IMPORTABLE))):
        raise ValueError("Input should be a function, or its module:name")
    return given


_Function = Annotated[Any, AfterValidator(_function)]
_BY_NAME = PlainSerializer(lambda given: name_of(given) if callable(given) else given, when_used="json")
_Pieces = Annotated[list[tuple[NonNegative, NonNegative]], AfterValidator(_in_order)]
_Optimizer = Annotated[_OptimizerName | _Function, _BY_NAME]
Schedule = Annotated[Literal["constant", "linear", "cosine"] | _Pieces | _Function, _BY_NAME]


class AlgorithmSettings(Settings):
    """The settings of every algorithm."""

    model_settings: ClassVar[type[NetworkSettings]] = NetworkSettings
    """The class that holds the settings of the algorithm's built-in model."""
    action_kind: ClassVar[str] = "any actions"

    gamma: Fraction = 0.99
    """Discount factor γ."""
    learning_rate: Positive = 1e-3
    """Learning rate of the optimiser, which `learning_rate_schedule` multiplies."""
    learning_rate_schedule: Schedule = "constant"
    """How the learning rate [changes over the run](../algorithms/index.md): `constant`, `linear` or `cosine`
    decay to 0, a list of `[progress, factor]` pairs, or a function from the progress (0 to 1) to a factor."""
    learning_rate_warmup: Fraction = 0.0
    """Fraction of `steps` during which the learning rate rises linearly from 0."""
    optimizer: _Optimizer = "adam"
    """The optimiser: `adam`, `adamw`, `soap`, `rmsprop`, `tf_rmsprop`, `dqn_rmsprop`, or [a function that
    makes a Paddle optimiser](../guides/optimizers.md)."""
    optimizer_epsilon: Positive = 1e-8
    """The ε in the denominator of Adam, AdamW, SOAP and RMSProp."""
    weight_decay: NonNegative | None = None
    """Weight decay: decoupled in AdamW and SOAP, and an L2 penalty otherwise. If unset, only AdamW has any
    (0.01)."""
    max_grad_norm: Positive | None = 40.0
    """Largest global norm of the gradient. A larger gradient is scaled down to it."""
    correlated_noise: Fraction = 0.0
    """Fraction of the parallel environments whose [exploration noise is correlated in
    time](../algorithms/index.md). It falls linearly to 0 over the run."""
    noise_steps: Count = 16
    """Correlation time τ of `correlated_noise`, in steps."""
    compile: Literal["auto"] | bool = "auto"
    """Whether to run the model and the loss as [recorded graphs](architecture.md), which is faster. `auto`
    does so for small models that allow it. `false` runs plain eager Paddle, which helps in debugging."""

    if not TYPE_CHECKING:  # mypy would otherwise accept any name.

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):
                return super().__getattr__(name)
            raise AttributeError(
                f"{type(self).__name__} has no setting {name!r}. To add one, make it a field of a subclass, "
                "and name that subclass as your algorithm's settings_class."
            )

    @staticmethod
    def takes(action_space: Any) -> bool:
        """Return whether these actions are of `action_kind`."""
        return True

    def gamma_at(self, progress: float) -> float:
        """Return the discount factor γ once the fraction `progress` of the run is done."""
        return self.gamma

    def without_effect(self, run: RunContext) -> Ineffective:
        if not self.correlated_noise:
            yield "noise_steps", "without correlated_noise"
        elif run.settings.get("distribution") == "beta" and all(run.is_continuous):
            yield "correlated_noise noise_steps", "on a Beta distribution"
        if self.optimizer not in OPTIMIZERS:
            yield "optimizer_epsilon", "on an optimizer factory, which sets its own"

    def check_intent(self, given: Collection[str]) -> None:
        """Refuse what is valid, but hardly what the user meant by the `given` settings of a new run."""
        for name, pieces in self:
            if name.endswith("_schedule") and isinstance(pieces, list):
                pauses = name == "learning_rate_schedule" and any(not value for _, value in pieces[:-1])
                if pauses or pieces[-1][0] == 1:
                    raise InputError(
                        f"{name} is ambiguous: each pair's factor holds until the next pair, and nothing is "
                        "interpolated. For ramps, use learning_rate_warmup, linear, cosine or a function."
                    )


class HorizonSettings(AlgorithmSettings):
    """The settings of the algorithms whose discount factor can change over a run."""

    steps_to_final_gamma: ClassVar[int]
    """The number of steps that a run needs to reach the recipe's `final_gamma`. A shorter run ends on a lower
    γ, because a walker learns to move only slowly under a long horizon."""

    final_gamma: Fraction | None = Field(None, lt=1)
    """If set, the discount factor moves from `gamma` to this value over the run, so that its horizon
    1 / (1 − γ) changes by a constant factor per step. If you set `gamma` alone, γ stays constant."""

    def gamma_at(self, progress: float) -> float:
        if self.final_gamma is None:
            return self.gamma
        return schedules.discount(self.gamma, self.final_gamma, progress)

    def check_intent(self, given: Collection[str]) -> None:
        super().check_intent(given)
        if self.gamma == 1 and self.final_gamma is not None:
            raise InputError(
                "With gamma=1 the horizon is infinite, so it cannot shrink by a constant factor toward that "
                "of final_gamma. Set gamma below 1, or leave out final_gamma."
            )


class BonusSettings(AlgorithmSettings):
    """The settings of the algorithms that can add an exploration bonus to their rewards."""

    intrinsic_reward: Annotated[bool | Literal["counts", "episodic"] | _Function, _BY_NAME] = False
    """Adds [an exploration bonus](../guides/exploration.md) for new states to the reward: `counts` (or
    `true`), `episodic`, or a `Bonus` class of your own."""
    intrinsic_coeff: Positive = 0.5
    """Weight of the exploration bonus: its discounted sum starts at about this fraction of a typical return.
    The weight falls linearly to 0 over the run."""

    def without_effect(self, run: RunContext) -> Ineffective:
        yield from super().without_effect(run)
        if not self.intrinsic_reward:
            yield "intrinsic_coeff", "without intrinsic_reward"


def uses_bonus(settings: AlgorithmSettings) -> bool:
    """Return whether an algorithm with these settings adds an exploration bonus to its rewards."""
    return isinstance(settings, BonusSettings) and settings.intrinsic_reward is not False


class OnPolicySettings(AlgorithmSettings):
    """The settings of every on-policy algorithm."""

    model_settings = ModelSettings
    whole_episodes: ClassVar[bool] = False
    """Whether each column of a rollout is one episode, from its start to its end."""

    entropy_coeff: NonNegative = 0.01
    """Coefficient of the entropy bonus, which `entropy_schedule` multiplies."""
    entropy_schedule: Schedule = "constant"
    """How `entropy_coeff` changes over the run. It takes the same values as `learning_rate_schedule`."""
    vf_loss_coeff: NonNegative = 0.5
    """Coefficient of the value loss, which is half the squared error."""
    normalize_advantages: bool | Literal["batch"] = False
    """Whether to standardise the advantages of each minibatch. `true` divides by a running standard
    deviation, and `batch` by that of the minibatch."""


class A2CSettings(OnPolicySettings):
    """The settings of A2C."""

    gae_lambda: Fraction = 1.0
    """The λ of generalised advantage estimation (GAE). A value of 1 gives n-step returns."""


class A3CSettings(A2CSettings):
    """The settings of A3C."""

    optimizer: _Optimizer = "rmsprop"
    """The optimiser. A3C's default is RMSProp, as in the paper."""
    critic_learning_rate: Positive | None = None
    """Learning rate of the parameters under `model.critic`. If unset, it is `learning_rate`."""


class _MinibatchSettings(OnPolicySettings, BonusSettings):
    epochs: Count = Field(1, le=10_000)
    """Number of passes over each rollout."""
    minibatch_size: Count | None = None
    """Number of steps in a minibatch. IMPALA and recurrent models round it to whole sequences. If unset, the
    whole rollout is one minibatch."""
    popart: bool = False
    """Whether to normalise each task's value targets with [PopArt](../guides/multi-task.md). It is on by
    default when a run has several tasks."""


class IMPALASettings(_MinibatchSettings):
    """The settings of IMPALA."""

    vtrace_lambda: Fraction = 1.0
    """The λ of V-trace, which multiplies the trace coefficients c."""
    clip_rho_threshold: Positive = 1.0
    """The ρ̄ of V-trace: the level at which importance weights are truncated in the value targets."""
    clip_pg_rho_threshold: Positive = 1.0
    """Level at which importance weights are truncated in the policy gradient."""
    sum_loss: bool = False
    """Whether the loss is the sum over a minibatch's steps, as in the paper, rather than the mean."""


class PPOSettings(_MinibatchSettings, HorizonSettings):
    """The settings of PPO."""

    steps_to_final_gamma = 1_000_000

    epochs: Count = Field(4, le=10_000)
    """Number of passes over each rollout."""
    normalize_advantages: bool | Literal["batch"] = True
    """Whether to standardise the advantages of each minibatch. `true` divides by a running standard
    deviation, and `batch` by that of the minibatch."""
    gae_lambda: Fraction = 0.95
    """The λ of generalised advantage estimation (GAE)."""
    clip_range: Positive = 0.2
    """The ε of PPO: the probability ratio is clipped to [1 − ε, 1 + ε]."""
    clip_schedule: Schedule = "constant"
    """How `clip_range` changes over the run. It takes the same values as `learning_rate_schedule`."""
    value_clip_range: Positive | None = None
    """Range of PPO's value clipping around the old value. If unset, values are not clipped."""
    target_kl: Positive | None = None
    """If set, an update stops early once a minibatch's approximate KL divergence exceeds this value."""
    recompute_advantages: bool = False
    """Whether to recompute the advantages before each epoch."""


def _central_critic(run: RunContext, reason: str) -> Ineffective:
    if not run.settings.get("init_from"):  # Weights that have a central critic fit only with the setting.
        yield "central_critic", reason


class REINFORCESettings(OnPolicySettings):
    """The settings of REINFORCE."""

    whole_episodes = True

    normalize_advantages: bool | Literal["batch"] = True
    """Whether to standardise the returns of each batch, after any baseline is subtracted. `true` divides by a
    running standard deviation, and `batch` by that of the batch."""
    baseline: bool = False
    """Whether to subtract a learned state-value baseline from each return."""

    def without_effect(self, run: RunContext) -> Ineffective:
        yield from super().without_effect(run)
        if not self.baseline:
            yield "vf_loss_coeff", "without baseline=true"
            yield from _central_critic(run, "without baseline=true")


class ESSettings(AlgorithmSettings):
    """The settings of evolution strategies."""

    model_settings = ModelSettings

    gamma: Fraction = 1.0
    """Discount factor γ of the returns that are ranked."""
    population: Annotated[Integer, Field(ge=2)] = 32
    """Number of perturbed policies in an update. It must be even, as they come in mirrored pairs. Each plays
    one episode in each of its actor's environments."""
    noise_scale: Positive = 0.05
    """Standard deviation σ of the noise that is added to each weight."""

    def without_effect(self, run: RunContext) -> Ineffective:
        yield "correlated_noise noise_steps", "in evolution strategies, which sample no actions"
        yield from _central_critic(run, "in evolution strategies, which have no critic")
        yield from super().without_effect(run)

    @field_validator("population")
    @classmethod
    def _is_even(cls, population: int) -> int:
        if population % 2:
            raise ValueError("Input should be even, as the noise is mirrored")
        return population
