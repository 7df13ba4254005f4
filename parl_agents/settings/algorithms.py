"""The settings that all algorithms have, and those of the on-policy ones and of evolution strategies."""

from __future__ import annotations

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal, get_args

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

_OptimizerName = Literal["adam", "adamw", "rmsprop", "tf_rmsprop", "dqn_rmsprop"]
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
    """Those of its built-in model."""
    action_kind: ClassVar[str] = "any actions"

    gamma: Fraction = 0.99
    """Discount factor γ."""
    learning_rate: Positive = 1e-3
    """Learning rate, before its schedule."""
    learning_rate_schedule: Schedule = "constant"
    """`constant`, `linear`, `cosine`, pairs, or a function: see [schedules](algorithms.md#schedules)."""
    learning_rate_warmup: Fraction = 0.0
    """Fraction of `steps` over which a further factor on the rate rises linearly from 0 to 1."""
    optimizer: _Optimizer = "adam"
    """`adam`, `adamw`, `rmsprop`, `tf_rmsprop`, `dqn_rmsprop`, or a [factory](algorithms.md#optimisers)."""
    optimizer_epsilon: Positive = 1e-8
    """ε of Adam, AdamW and RMSProp."""
    weight_decay: NonNegative | None = None
    """Decoupled in AdamW, else an L2 penalty. Unset: 0.01 in AdamW, else none."""
    max_grad_norm: Positive | None = 40.0
    """Clip the gradient's global norm to this."""
    correlated_noise: Fraction = 0.0
    """Share of the environments whose [noise is correlated in time](algorithms.md#exploration), at first."""
    noise_steps: Count = 16
    """The correlation time τ of that noise, in steps."""
    compile: Literal["auto"] | bool = "auto"
    """`auto`, `true` or `false`, which is [stock eager Paddle](architecture.md#compile) throughout."""

    @staticmethod
    def takes(action_space: Any) -> bool:
        """Return whether these actions are of `action_kind`."""
        return True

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


class BonusSettings(AlgorithmSettings):
    """The settings of the algorithms that can add an exploration bonus to their rewards."""

    intrinsic_reward: Annotated[bool | Literal["counts", "episodic"] | _Function, _BY_NAME] = False
    """Add [a bonus for new states](exploration.md): `true`, `counts`, `episodic`, or a `Bonus` class."""
    intrinsic_coeff: Positive = 0.5
    """At first, the discounted sum of that bonus is about this share of a typical return."""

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
    """Coefficient of the entropy bonus, before its schedule."""
    entropy_schedule: Schedule = "constant"
    """The schedule of `entropy_coeff`, in the same forms as `learning_rate_schedule`."""
    vf_loss_coeff: NonNegative = 0.5
    """Coefficient of the value loss, which is half the squared error."""
    normalize_advantages: bool | Literal["batch"] = False
    """Centre each minibatch's advantages, and divide by their running deviation, or with `batch` its own."""


class A2CSettings(OnPolicySettings):
    """The settings of A2C."""

    gae_lambda: Fraction = 1.0
    """λ of generalised advantage estimation. 1 gives n-step returns."""


class A3CSettings(A2CSettings):
    """The settings of A3C."""

    optimizer: _Optimizer = "rmsprop"
    """As in the paper, RMSProp."""
    critic_learning_rate: Positive | None = None
    """Learning rate of the parameters under `model.critic`. Unset: `learning_rate`."""


class _MinibatchSettings(OnPolicySettings, BonusSettings):
    epochs: Count = Field(1, le=10_000)
    """Passes over each rollout."""
    minibatch_size: Count | None = None
    """Steps in a minibatch. IMPALA, and a model with memory, round it to whole sequences. Unset: all."""
    popart: bool = False
    """Normalise each task's value targets by [PopArt](multi-task.md#popart). Several tasks switch it on."""


class IMPALASettings(_MinibatchSettings):
    """The settings of IMPALA."""

    vtrace_lambda: Fraction = 1.0
    """λ of V-trace."""
    clip_rho_threshold: Positive = 1.0
    """V-trace's ρ̄: truncation of the importance weights in the value targets."""
    clip_pg_rho_threshold: Positive = 1.0
    """Truncation of the importance weights in the policy gradient."""
    sum_loss: bool = False
    """Follow the gradient of the loss summed over a minibatch's steps, as the paper does, not of its mean."""


class PPOSettings(_MinibatchSettings):
    """The settings of PPO."""

    epochs: Count = Field(4, le=10_000)
    """Passes over each rollout."""
    normalize_advantages: bool | Literal["batch"] = True
    """Centre each minibatch's advantages, and divide by their running deviation, or with `batch` its own."""
    gae_lambda: Fraction = 0.95
    """λ of generalised advantage estimation."""
    clip_range: Positive = 0.2
    """PPO's ε: the probability ratio is clipped to 1 ± ε."""
    clip_schedule: Schedule = "constant"
    """The schedule of `clip_range`, in the same forms as `learning_rate_schedule`."""
    value_clip_range: Positive | None = None
    """Value clipping: the loss also counts the value clipped to this range around its old one."""
    target_kl: Positive | None = None
    """Early stopping: end an update once a minibatch's approximate KL divergence passes this."""
    recompute_advantages: bool = False
    """Estimate the advantages anew before each epoch."""


class REINFORCESettings(OnPolicySettings):
    """The settings of REINFORCE."""

    whole_episodes = True

    normalize_advantages: bool | Literal["batch"] = True
    """Centre the returns, less any baseline, in each batch, and divide them by their running deviation."""
    baseline: bool = False
    """Subtract a learned state-value baseline from each return."""

    def without_effect(self, run: RunContext) -> Ineffective:
        yield from super().without_effect(run)
        if not self.baseline:
            yield "vf_loss_coeff", "without baseline=true"


class ESSettings(AlgorithmSettings):
    """The settings of evolution strategies."""

    model_settings = ModelSettings

    gamma: Fraction = 1.0
    """Discount factor γ of the returns that are ranked."""
    population: Annotated[Integer, Field(ge=2)] = 32
    """Perturbed policies in an update, in mirrored pairs. Each plays once in its actor's environments."""
    noise_scale: Positive = 0.05
    """σ: the standard deviation of the noise on each weight."""

    def without_effect(self, run: RunContext) -> Ineffective:
        yield "correlated_noise noise_steps", "in evolution strategies, which sample no actions"
        yield from super().without_effect(run)

    @field_validator("population")
    @classmethod
    def _is_even(cls, population: int) -> int:
        if population % 2:
            raise ValueError("Input should be even, as the noise is mirrored")
        return population
