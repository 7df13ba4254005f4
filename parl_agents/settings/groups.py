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
"""In the order in which they apply, whichever order they are given in."""


class RunSettings(Settings):
    """The settings of the run."""

    preset: str | None = None
    """[Published settings](presets.md): `paper` or `cleanrl`, `atari100k`, `machado`. One name or a list."""
    steps: Count = Field(1_000_000, le=10**18)
    """Environment steps to train for, rounded up to a whole rollout. Schedules span them."""
    minutes: Positive | None = None
    """Stop early after this long."""
    until_return: Number | None = None
    """Stop early once the last 20 episodes have this mean return."""
    seed: Natural = 0
    """Seeds the weights, the environments and the sampling."""
    device: Device = "auto"
    """Where the learner computes: `cpu`, `gpu` or `gpu:N`. `auto` takes a GPU for a large model."""
    checkpoint_seconds: NonNegative = 60.0
    """Time between checkpoints. 0 writes one after each update."""
    log_seconds: NonNegative = 3.0
    """Time between lines of metrics. 0 writes one after each update."""
    keep_checkpoints: Natural = 3
    """How many of the newest checkpoints stay, beside the best. 0 keeps all."""
    eval_every: Count | None = None
    """Steps between greedy evaluations, on separate environments. They then decide the best checkpoint."""
    eval_episodes: Count = 10
    """Number of episodes in each of those evaluations."""
    best_by: Annotated[str, Field(pattern=r"^-?[^-\s]")] | None = None
    """The metric that [chooses the best checkpoint](limits.md#the-best-checkpoint). `-NAME`: the lowest."""
    dataset: str | None = None
    """[Stored steps](datasets.md): what BC, IQL and CQL learn from, or the first in a replay buffer."""
    columns: Roles | None = None
    """Which [columns of a table](datasets.md#tables) hold the observations, actions, rewards and episodes."""
    observation_space: Space | None = None
    """Without an env: [the space](datasets.md#spaces-without-an-environment) of the observations."""
    action_space: Space | None = None
    """Without an env: that of the actions, such as `Discrete(3)` or `Box(-1, 1, (2,))`."""
    init_from: str | None = None
    """Begin with the weights that fit, from a run's folder, a checkpoint's, or a file of `agent.save`."""
    track: Literal["wandb", "mlflow"] | None = None
    """Also log the settings, the metrics and a video to this [tracker](trackers.md)."""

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
"""They say where a run's work goes, and have no effect without the first."""


class ActorSettings(Settings):
    """The settings of actors."""

    num_envs: Count = 8
    """Number of parallel environments, over all actors."""
    rollout_steps: Count = 128
    """Steps of each environment in one rollout. In REINFORCE and ES, the step limit of an episode."""
    actors: Natural = 0
    """Worker processes, or CPUs of the cluster, that step the environments. 0 stays in one process."""
    overlap: bool = False
    """Worker processes collect the next rollout while the learner learns, which costs policy lag."""
    cluster: Address | None = None
    """`HOST:PORT` of an xparl master, on whose cluster the actors run."""
    cluster_key: str | Literal[False] | None = None
    """The file with [the cluster's key](cluster.md#the-key), or `false` for none. Unset: the default file."""
    cluster_files: list[str] = Field(default_factory=list)
    """Paths or glob patterns of the [data files to send](cluster.md#your-own-code) along with the code."""
    data_parallel: bool = False
    """On-policy: [each actor learns](data-parallel.md) from its own rollouts, and gradients are averaged."""
    max_lag: Natural | None = None
    """Drop a rollout whose weights are more updates old than this. Unset: 20; in A3C, 20 for each actor."""
    actor_timeout: Positive | None = None
    """Seconds for a rollout before its actor is replaced. Unset: [by the slowest](failures.md#actors)."""
    max_restarts: Natural = 5
    """Replacements of lost workers. On a cluster: for each actor, since the last rollout arrived."""
    cluster_timeout: Positive = 90.0
    """Seconds without any actor on the cluster, after which the run saves and fails."""

    @property
    def envs_per_process(self) -> int:
        """The most environments that one process holds."""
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
            raise ValueError("A cluster hosts actors, and actors is 0")
        return cluster

    @field_validator("actors")
    @classmethod
    def _each_has_an_environment(cls, actors: int, others: ValidationInfo) -> int:
        if actors > others.data.get("num_envs", actors):
            raise ValueError(f"Each actor needs an environment, and num_envs is {others.data['num_envs']}")
        return actors


class EnvSettings(Settings):
    """The settings of the environment."""

    env_kwargs: dict[str, Argument] = Field(default_factory=dict)
    """Keyword arguments for `gymnasium.make`, or for the callable."""
    eval_env_kwargs: dict[str, Argument] = Field(default_factory=dict)
    """Held-out evaluation: these come over `env_kwargs` for `eval_every`, `eval` and `video`."""
    wrappers: list[str | dict[str, dict[str, Argument]]] = Field(default_factory=list)
    """Gymnasium wrappers, innermost first: `module:Name`, or `{module:Name: {keyword: value}}`."""
    vectorize: bool = False
    """Make an id [by its `vector_entry_point`](environments.md#vector-environments)."""
    autoreset_mode: Literal["next_step", "same_step", "disabled"] | None = None
    """How a [vector environment](environments.md#vector-environments) resets, if its metadata do not say."""
    observation_keys: list[str] | None = None
    """The keys of a Dict observation to use. Unset: all of them."""
    log_info: list[str] = Field(default_factory=list)
    """Keys of an episode's last `info`, logged as `info/KEY`. `is_success` always gives `success_rate`."""
    cost_limits: dict[str, Number] = Field(default_factory=dict)
    """PPO and SAC: for each key of `info`, [a limit](limits.md) on the mean of its sum over an episode."""
    clip_rewards: bool = False
    """Learn from rewards clipped to [-1, 1]. Reported returns stay raw."""
    stagger_episodes: bool = False
    """On-policy: [pause environments](running.md#long-episodes) once if they end long episodes together."""
    frame_size: Annotated[Integer, Field(ge=12, le=1024)] | None = None
    """Resize images to a square of this side. Unset: 84 on Atari, unchanged elsewhere."""
    frame_stack: Annotated[Count, Field(le=1024)] | None = None
    """Images in one observation. Unset: 4 on Atari, 1 elsewhere."""
    frame_skip: Annotated[Count, Field(le=10_000)] | None = None
    """Frames for which an action is repeated. Unset: 4 on Atari, 1 elsewhere."""
    grayscale: bool = False
    """Turn colour images grey. Atari frames always are."""
    noop_max: Natural = Field(default=30, le=10_000)
    """Atari: a game opens with fewer than this many idle frames, drawn at random."""
    fire_on_reset: bool = True
    """Atari: press FIRE as a game opens."""
    terminal_on_life_loss: bool = False
    """Atari: a lost life ends the episode for learning. The game, and its score, go on."""
    sticky_actions: Fraction | None = None
    """Atari: the chance that a frame repeats the last action. Unset: as the id says."""
    central_critic: bool = False
    """Several agents: each one's critic also sees the global state, as in MAPPO."""
    observe_others: bool = False
    """Several agents: each also sees the others' observations, as a set of entities."""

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
    """Spell a member of Gymnasium's `AutoresetMode`, its name or its value as the setting does."""
    return re.sub(r"[-_]?step$", "_step", str(getattr(mode, "name", mode)).lower())


_ROLE = re.compile(rf"random|inactive|self|{NOT_IMPORTABLE}|[\w.]+:[\w.]+")
"""Any other opponent is the folder of a run."""


class TeamSettings(Settings):
    """The settings of several agents."""

    policies: Literal["auto", "shared", "separate"] | dict[str, str] = "auto"
    """`auto` shares among agents with equal spaces. Or `shared`, `separate`, or `{agent: policy name}`."""
    fixed_agents: dict[str, str | dict[Literal["run", "agent"], str]] = Field(default_factory=dict)
    """By agent: `inactive`, `random`, a script as `module:function`, or a frozen `{run: DIR}`."""
    opponent_pool: Natural = Field(default=20, le=10_000)
    """Turn-based games: how many earlier policies self-play keeps as opponents."""
    pool_share: Fraction = 0.5
    """The share of games against one of those. The others are against the present policy."""
    eval_opponent: str | dict[Literal["run", "agent"], str] | None = None
    """In evaluations: `random`, `self`, `module:function` or a run. Unset: `fixed_agents`, else random."""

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
    """Standardise Box observations other than images by their running mean and variance."""
    observation_scale: Positive = Field(1.0, le=10)
    """The standard deviation that `normalize_observations` gives them, at most 10."""
    scale_rewards: bool | Literal["std"] = False
    """Divide rewards by the [size of the discounted return](algorithms.md#units), or by its `std`."""
    frame_normalization: Literal["none", "scale", "mean"] = "none"
    """uint8 images stay as they are, are divided by 255, or are centred on random play's mean frame."""

    def without_effect(self, run: RunContext) -> Ineffective:
        images = [one for one in run.observations if spaces.image_shape(one)]
        if not self.normalize_observations:
            yield "observation_scale", "without normalize_observations"
        elif not any(isinstance(one, Box) and one not in images for one in run.observations):
            yield "observation_scale", "on images and discrete observations"
        if not any(one.dtype == np.uint8 for one in images):
            yield "frame_normalization", "without uint8 images"
