"""The settings that do not depend on the algorithm or its model."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from gymnasium.spaces import Box
from pydantic import Field, ValidationInfo, field_validator

from parl_agents import _spaces as spaces
from parl_agents._references import NOT_IMPORTABLE, name_of
from parl_agents.errors import unknown
from parl_agents.settings.base import (
    Address,
    Argument,
    Count,
    Device,
    Fraction,
    Ineffective,
    Integer,
    Natural,
    NonNegative,
    Number,
    Positive,
    RunContext,
    Settings,
)
from parl_agents.settings.datasets import Roles, Space

PRESETS = ("paper", "cleanrl", "atari100k", "machado")
"""The presets apply in this order, whichever order they are given in."""


class RunSettings(Settings):
    """The settings of the run."""

    preset: str | None = None
    """[Published settings](../guides/presets.md) to use: `paper`, `cleanrl`, `atari100k`, `machado`, or a
    list."""
    steps: Count = Field(1_000_000, le=10**18)
    """Total number of environment steps to train for, rounded up to a whole rollout. Schedules span this many
    steps. In offline learning, it counts gradient steps."""
    minutes: Positive | None = None
    """If set, training stops early after this many minutes."""
    until_return: Number | None = None
    """If set, training stops early once the mean return of the last 20 episodes reaches this value."""
    seed: Natural = 0
    """Random seed of the initial weights, the environments and all sampling."""
    device: Device = "auto"
    """Device of the learner: `cpu`, `gpu` or `gpu:N`. `auto` uses a GPU, if there is one, for a large
    model."""
    checkpoint_seconds: NonNegative = 60.0
    """Seconds between checkpoints. With 0, one is written after every update."""
    log_seconds: NonNegative = 3.0
    """Seconds between logged lines of metrics. With 0, one is written after every update."""
    keep_checkpoints: Natural = 3
    """Number of recent checkpoints to keep, in addition to the best one. With 0, all are kept."""
    eval_every: Count | None = None
    """If set, the greedy policy is evaluated on separate environments every this many steps. These
    evaluations then choose the best checkpoint."""
    eval_episodes: Count = 10
    """Number of episodes in each evaluation of `eval_every`."""
    best_by: Annotated[str, Field(pattern=r"^-?[^-\s]")] | None = None
    """Name of the metric whose highest value [chooses the best checkpoint](../guides/limits.md). Write
    `-NAME` for the lowest value."""
    dataset: str | None = None
    """Path of a [dataset](../guides/datasets.md). BC, IQL and CQL learn from it, and an off-policy algorithm
    starts with it in its replay buffer."""
    columns: Roles | None = None
    """Which [columns of a table](../guides/datasets.md) hold the observations, actions, rewards and episode
    ids."""
    observation_space: Space | None = None
    """The observation space of a [dataset](../guides/datasets.md), for a run without an environment."""
    action_space: Space | None = None
    """The action space of a dataset, for a run without an environment: `Discrete(3)`, `Box(-1, 1, (2,))`."""
    init_from: str | None = None
    """A run folder, a checkpoint folder or an `agent.save` file whose weights the run starts from. Only the
    weights that fit the new model are loaded."""
    track: Literal["wandb", "mlflow"] | None = None
    """An [experiment tracker](../guides/trackers.md) that also receives the settings, the metrics and a
    video."""

    @field_validator("preset", mode="before")
    @classmethod
    def _are_known(cls, given: Any) -> str | None:
        """Join the names with commas, in the order of `PRESETS`."""
        parts = given if isinstance(given, (list, tuple)) else [] if given is None else [given]
        names = set(",".join(map(str, parts)).lower().replace(",", " ").split()) - {"none"}
        if odd := sorted(names - {*PRESETS}):
            raise ValueError(str(unknown("preset", odd[0], PRESETS)))
        return ",".join(name for name in PRESETS if name in names) or None


CLUSTER_SETTINGS = ("cluster", "cluster_key", "cluster_files")
"""These settings say where a run's work goes. The last two have no effect without `cluster`."""


class ActorSettings(Settings):
    """The settings of actors."""

    num_envs: Count = 8
    """Total number of parallel environments, which are divided among the actors."""
    rollout_steps: Count = 128
    """Number of steps that each environment takes in one rollout. In REINFORCE and ES, it is the step limit
    of an episode."""
    actors: Natural = 0
    """Number of worker processes (or cluster CPUs) that step the environments. With 0, the learner's own
    process steps them."""
    overlap: bool = False
    """Whether the actors collect the next rollout during an update. This is faster, but adds policy lag."""
    cluster: Address | None = None
    """Address (`HOST:PORT`) of the master of an xparl [cluster](../guides/cluster.md) on which the actors
    run."""
    cluster_key: str | Literal[False] | None = None
    """Path of the cluster's key file, or `false` for a cluster without a key. If unset, it is the file that
    `parl-agents cluster start` makes."""
    cluster_files: list[str] = Field(default_factory=list)
    """Paths or glob patterns of data files to send to the cluster along with your code."""
    data_parallel: bool = False
    """Whether [each actor computes gradients](../guides/data-parallel.md) from its own rollouts, which are
    then averaged. It is for on-policy algorithms."""
    max_lag: Natural | None = None
    """Largest policy lag, in updates. A rollout that was collected with older weights is dropped. If unset,
    it is 20, or in A3C 20 for each actor."""
    actor_timeout: Positive | None = None
    """Seconds that an actor may take for a rollout before it is replaced. If unset, it is 120 for the first
    rollout, and then ten times the slowest so far, but at least 30."""
    max_restarts: Natural = 5
    """Number of times that lost actors are replaced before the run saves and fails. On a cluster, the count
    is for each actor, and restarts whenever a rollout arrives."""
    cluster_timeout: Positive = 90.0
    """Seconds that a run waits without any actor on the cluster before it saves and fails."""

    @property
    def envs_per_process(self) -> int:
        """The largest number of environments that one process holds."""
        return math.ceil(self.num_envs / max(1, self.actors))

    @field_validator("cluster_key", mode="before")
    @classmethod
    def _is_absolute(cls, path: Any) -> Any:
        """Make the path absolute, so that a run resumes from any directory."""
        is_path = path and isinstance(path, (str, os.PathLike))
        return os.path.abspath(os.path.expanduser(path)) if is_path else path

    @field_validator("cluster_files", mode="before")
    @classmethod
    def _are_texts(cls, given: Any) -> Any:
        """One path stands for a list of one, and None for an empty one."""
        paths = given if isinstance(given, (list, tuple)) else [] if given is None else [given]
        return [os.fspath(path) if isinstance(path, os.PathLike) else path for path in paths]

    @field_validator("cluster")
    @classmethod
    def _has_actors(cls, cluster: str | None, others: ValidationInfo) -> str | None:
        if cluster and others.data.get("actors") == 0:
            raise ValueError("A cluster hosts actors, but actors is 0. Set actors to 1 or more")
        return cluster

    @field_validator("actors")
    @classmethod
    def _each_has_an_environment(cls, actors: int, others: ValidationInfo) -> int:
        if actors > others.data.get("num_envs", actors):
            raise ValueError(
                f"Each actor needs an environment, but num_envs is {others.data['num_envs']}. Raise "
                "num_envs, or use fewer actors"
            )
        return actors


class EnvSettings(Settings):
    """The settings of the environment."""

    env_kwargs: dict[str, Argument] = Field(default_factory=dict)
    """Keyword arguments for `gymnasium.make`, or for your function that makes the environment."""
    eval_env_kwargs: dict[str, Argument] = Field(default_factory=dict)
    """Keyword arguments that override `env_kwargs` in evaluations (`eval_every`, `eval` and `video`), for
    example to select held-out levels."""
    wrappers: list[str | dict[str, dict[str, Argument]]] = Field(default_factory=list)
    """Gymnasium wrappers to apply, innermost first: `module:Name` or `{module:Name: {keyword: value}}`."""
    vectorize: bool = False
    """Whether to make an environment id as one [vector environment](../guides/environments.md), through its
    `vector_entry_point`."""
    autoreset_mode: Literal["next_step", "same_step", "disabled"] | None = None
    """How a vector environment resets after an episode. It is needed only if its metadata do not say."""
    observation_keys: list[str] | None = None
    """The keys of a Dict observation that the agent uses. If unset, it uses all of them."""
    log_info: list[str] = Field(default_factory=list)
    """Keys of an episode's last `info` to log as the metrics `info/KEY`. The key `is_success` is always
    logged, as `success_rate`."""
    cost_limits: dict[str, Number] = Field(default_factory=dict)
    """[Cost limits](../guides/limits.md) for PPO and SAC, as `{KEY: limit}`. Each limit bounds the mean over
    episodes of an episode's sum of `info[KEY]`."""
    clip_rewards: bool = False
    """Whether to clip rewards to [-1, 1] for learning. Reported returns are not clipped."""
    stagger_episodes: bool = False
    """Whether to spread out parallel environments whose [long episodes](../guides/training.md) end at the
    same step, by pausing them once. It is for on-policy algorithms."""
    frame_size: Annotated[Integer, Field(ge=12, le=1024)] | None = None
    """Images are resized to a square of this many pixels a side. If unset, only Atari's are, to 84. The
    Atari recipes set 42."""
    frame_stack: Annotated[Count, Field(le=1024)] | None = None
    """Number of consecutive frames in one observation. If unset, it is 4 on Atari and 1 elsewhere."""
    frame_skip: Annotated[Count, Field(le=10_000)] | None = None
    """Number of frames for which each action is repeated. If unset, it is 4 on Atari and 1 elsewhere."""
    grayscale: bool = False
    """Whether to convert colour images to greyscale. Atari frames are always converted."""
    noop_max: Natural = Field(default=30, le=10_000)
    """An Atari game starts with a random number of no-op frames, which is less than this."""
    fire_on_reset: bool = True
    """Whether to press FIRE at the start of an Atari game."""
    terminal_on_life_loss: bool = False
    """Whether a lost life in an Atari game ends the episode for learning. The game and its score continue."""
    sticky_actions: Fraction | None = None
    """Probability that an Atari frame repeats the previous action. If unset, the environment id decides."""
    central_critic: bool = False
    """Whether each agent's critic also sees the global state of a multi-agent environment, as in MAPPO."""
    observe_others: bool = False
    """Whether each agent also sees the other agents' observations, as a set of entities."""

    @field_validator("autoreset_mode", mode="before")
    @classmethod
    def _in_any_spelling(cls, mode: Any) -> Any:
        return mode if mode is None else autoreset_name(mode)

    @field_validator("cost_limits", mode="before")
    @classmethod
    def _in_one_order(cls, limits: Any) -> Any:
        """Sort the keys, as costs are stored by their place. None stands for no limits."""
        if limits is not None and not isinstance(limits, Mapping):
            raise ValueError("Input should give a limit for each key of info, such as {fuel: 25}")
        return dict(sorted((limits or {}).items(), key=lambda pair: str(pair[0])))

    @field_validator("env_kwargs", "eval_env_kwargs")
    @classmethod
    def _time_limit_is_a_number(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(limit := kwargs.get("max_episode_steps"), (str, float)) or limit == math.inf:
            return kwargs
        return kwargs | dict(_TimeLimit.parse({"max_episode_steps": limit}))


class _TimeLimit(Settings):
    max_episode_steps: Integer = Field(ge=-1)  # For Gymnasium, -1 lifts the limit.


def autoreset_name(mode: Any) -> str:
    """Return the setting's spelling of a Gymnasium `AutoresetMode`, or of its name or value."""
    return re.sub(r"[-_]?step$", "_step", str(getattr(mode, "name", mode)).lower())


_ROLE = re.compile(rf"random|inactive|self|{NOT_IMPORTABLE}|[\w.]+:[\w.]+")
"""Any other opponent is the folder of a run."""


class TeamSettings(Settings):
    """The settings of several agents."""

    policies: Literal["auto", "shared", "separate"] | dict[str, str] = "auto"
    """Which agents share a policy: all (`shared`), none (`separate`), those with equal spaces (`auto`), or as
    given by `{agent: policy name}`."""
    fixed_agents: dict[str, str | dict[Literal["run", "agent"], str]] = Field(default_factory=dict)
    """Agents that do not learn, as `{agent: behaviour}`. A behaviour is `inactive`, `random`, a script as
    `module:function`, or the frozen policy of a run as `{run: DIR}`."""
    opponent_pool: Natural = Field(default=20, le=10_000)
    """Number of earlier policies that self-play keeps as opponents, in a turn-based game."""
    pool_share: Fraction = 0.5
    """Fraction of self-play games against the opponent pool. The rest are against the current policy."""
    eval_opponent: str | dict[Literal["run", "agent"], str] | None = None
    """Opponent in evaluations of a turn-based game: `random`, `self`, `module:function` or a run folder. If
    unset, it is the one in `fixed_agents`, or else `random`."""

    @field_validator("eval_opponent", mode="before")
    @classmethod
    def _as_a_role(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            return {
                key: os.fspath(one) if isinstance(one, os.PathLike) else one for key, one in given.items()
            }
        if isinstance(given, os.PathLike) or (isinstance(given, str) and not _ROLE.fullmatch(given)):
            return {"run": os.fspath(given)}
        return name_of(given) if callable(given) else given

    @field_validator("policies", "fixed_agents", mode="before")
    @classmethod
    def _names_are_text(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {str(name): str(value) if isinstance(value, int) else value for name, value in given.items()}


class AgentSettings(Settings):
    """The settings of preprocessing, which is saved with the weights."""

    normalize_observations: bool = False
    """Whether to standardise Box observations, except images, by their running mean and variance."""
    observation_scale: Positive = Field(1.0, le=10)
    """Standard deviation of the observations after `normalize_observations`. It is at most 10."""
    scale_rewards: bool | Literal["std"] = False
    """Whether to divide rewards by the [typical size of the discounted return](../algorithms/index.md). `std`
    divides by its standard deviation, as Stable-Baselines3's `VecNormalize` does."""
    frame_normalization: Literal["none", "scale", "mean"] = "none"
    """How uint8 images are normalised: `none` leaves them as they are, `scale` divides them by 255, and
    `mean` centres them on the mean frame of random play."""

    def without_effect(self, run: RunContext) -> Ineffective:
        images = [one for one in run.observations if spaces.image_shape(one)]
        if not self.normalize_observations:
            yield "observation_scale", "without normalize_observations"
        elif not any(isinstance(one, Box) and one not in images for one in run.observations):
            yield "observation_scale", "on images and discrete observations"
        if not any(one.dtype == np.uint8 for one in images):
            yield "frame_normalization", "without uint8 images"
