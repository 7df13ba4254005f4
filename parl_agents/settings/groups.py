"""The settings that do not depend on the algorithm or its model."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from parl_agents.settings.base import (
    Address,
    Argument,
    Count,
    Device,
    Fraction,
    Integer,
    Natural,
    NonNegative,
    Number,
    Positive,
    Settings,
)


class RunSettings(Settings):
    """The run"""

    steps: Count = 1_000_000
    """Environment steps to train for, rounded up to a whole rollout. Schedules span them."""
    minutes: Positive | None = None
    """Stop early after this long."""
    until_return: Number | None = None
    """Stop early once the last 20 episodes have this mean return."""
    seed: Natural = 0
    """Seeds the weights, the environments and the sampling."""
    device: Device = "auto"
    """Where the learner computes: `cpu`, `gpu` or `gpu:N`. `auto` takes a GPU if Paddle sees one."""
    checkpoint_seconds: NonNegative = 60.0
    """Time between checkpoints. 0 writes one after each update."""
    keep_checkpoints: Natural = 3
    """How many of the newest checkpoints stay, beside the best. 0 keeps all."""
    eval_every: Count | None = None
    """Steps between greedy evaluations, on separate environments. They then decide the best checkpoint."""
    eval_episodes: Count = 10
    """Episodes in each."""
    init_from: str | None = None
    """Begin with the weights that fit, from a run's folder, a checkpoint's, or a file of `agent.save`."""


class ActorSettings(Settings):
    """Actors"""

    num_envs: Count = 8
    """Environments, over all actors."""
    rollout_steps: Count = 128
    """Steps of each environment in one rollout. In REINFORCE, the step limit of an episode."""
    actors: Natural = 0
    """Worker processes, or CPUs of the cluster, that step the environments. 0 stays in one process."""
    overlap: bool = False
    """Worker processes collect the next rollout while the learner learns, which costs policy lag."""
    cluster: Address | None = None
    """`HOST:PORT` of an xparl master, on whose cluster the actors run."""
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
        """The most copies of the environment that one process holds."""
        return math.ceil(self.num_envs / max(1, self.actors))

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
    """The environment"""

    env_kwargs: dict[str, Argument] = Field(default_factory=dict)
    """Keyword arguments for `gymnasium.make`, or for the callable."""
    wrappers: list[str | dict[str, dict[str, Argument]]] = Field(default_factory=list)
    """Gymnasium wrappers, innermost first: `module:Name`, or `{module:Name: {keyword: value}}`."""
    observation_keys: list[str] | None = None
    """The parts of a Dict observation to use. Unset: all that have a fixed size."""
    log_info: list[str] = Field(default_factory=list)
    """Keys of an episode's last `info`, logged as `info/KEY`. `is_success` always gives `success_rate`."""
    clip_rewards: bool = False
    """Learn from rewards clipped to [-1, 1]. Reported returns stay raw."""
    stagger_episodes: bool = False
    """On-policy: [pause environments](running.md#long-episodes) once if they end long episodes together."""
    frame_size: Annotated[Integer, Field(ge=12, le=1024)] | None = None
    """Resize images to a square of this side. Unset: 84 on Atari, unchanged elsewhere."""
    frame_stack: Count | None = None
    """Images in one observation. Unset: 4 on Atari, 1 elsewhere."""
    frame_skip: Count | None = None
    """Frames for which an action is repeated. Unset: 4 on Atari, 1 elsewhere."""
    grayscale: bool = False
    """Turn colour images grey. Atari frames always are."""
    noop_max: Natural = 30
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


class TeamSettings(Settings):
    """Several agents"""

    policies: Literal["auto", "shared", "separate"] | dict[str, str] = "auto"
    """`auto` shares among agents with equal spaces. Or `shared`, `separate`, or `{agent: policy name}`."""
    fixed_agents: dict[str, str | dict[Literal["run", "agent"], str]] = Field(default_factory=dict)
    """By agent: `inactive`, a script as `module:function`, or a frozen `{run: DIR}`."""

    @field_validator("policies", "fixed_agents", mode="before")
    @classmethod
    def _names_are_text(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {str(name): str(value) if isinstance(value, int) else value for name, value in given.items()}


class AgentSettings(Settings):
    """Preprocessing, saved with the weights"""

    normalize_observations: bool = False
    """Standardise Box observations other than images by their running mean and variance."""
    scale_rewards: bool = False
    """Divide rewards by the running standard deviation of the discounted return."""
    frame_normalization: Literal["none", "scale", "mean"] = "none"
    """uint8 images stay as they are, are divided by 255, or are centred on random play's mean frame."""
