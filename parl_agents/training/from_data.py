"""Runs with a `dataset`: offline ones, which may have no environment, and those whose buffer it fills."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from parl_agents import _spaces as spaces
from parl_agents.actors import Actors
from parl_agents.actors.stored import StoredActors
from parl_agents.config import recipes
from parl_agents.config.config import Config, plan
from parl_agents.config.recipes import Recipe
from parl_agents.data.columns import KEYS, MASKS, Columns
from parl_agents.data.dataset import Dataset
from parl_agents.data.replay_buffer import ReplayBuffer
from parl_agents.envs.absent import Absent
from parl_agents.envs.environment import Environment
from parl_agents.envs.spec import NO_ENV
from parl_agents.envs.vector import SOLO
from parl_agents.errors import InputError
from parl_agents.settings.groups import ActorSettings
from parl_agents.settings.off_policy import OffPolicySettings
from parl_agents.settings.offline import OfflineSettings
from parl_agents.storage import dataset_files
from parl_agents.storage.checkpoints import Checkpoint

if TYPE_CHECKING:
    from parl_agents.agents.interface import LearningAgent

_HELD_OUT_WITHOUT_ENV = 0.1


def named(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As a config can store them."""
    source = settings.get("dataset")
    return dict(settings) | ({} if source is None else {"dataset": dataset_files.name_of(source)})


def planned(
    algorithm: Any, env: Any, model: Any, settings: Mapping[str, Any]
) -> tuple[Config, Environment, Dataset | None]:
    """`plan`, and the dataset if there is one."""
    recipe, source, settings = recipes.of(algorithm), settings.get("dataset"), named(settings)
    if not (env is None or (isinstance(env, str) and env == NO_ENV)):
        config, environment = plan(algorithm, env, model, settings)
        return config, environment, opened(source, config, environment)
    if not issubclass(recipe.settings_class, OfflineSettings):
        offline = _algorithms_of(OfflineSettings)
        raise InputError(f"No env was given. Only these do without one, on a dataset: {offline}.")
    if odd := [key for key in ("env_kwargs", "eval_env_kwargs", "wrappers") if settings.get(key)]:
        raise InputError(f"{odd[0]} needs an environment, and this run has none.")
    columns = _read(source, recipe)
    absent = functools.partial(Absent, *columns.own_spaces())
    defaults = {"eval_every": None, "held_out": _HELD_OUT_WITHOUT_ENV}
    config, environment = plan(algorithm, absent, model, defaults | settings)
    config = dataclasses.replace(config, env=NO_ENV)
    return config, environment, opened(columns, config, environment)


def stand_in(config: Config, source: Any, checkpoint: Checkpoint | None) -> Any:
    """The `env` with which a run goes on if it has none."""
    if config.env != NO_ENV:
        return None
    if checkpoint is None:
        columns = _read(config.run.dataset if source is None else source, config.recipe)
        return functools.partial(Absent, *columns.own_spaces())
    described = (checkpoint.state[name] for name in ("observation_space", "action_space"))
    return functools.partial(Absent, *map(spaces.from_json, described))


def opened(
    source: Any, config: Config, environment: Environment, checkpoint: Checkpoint | None = None
) -> Dataset | None:
    """The run's dataset, or `source` in its place, if that is the one of the `checkpoint`."""
    offline = config.learner if isinstance(config.learner, OfflineSettings) else None
    if (source := config.run.dataset if source is None else source) is None and not offline:
        return None
    _check_run(config, environment)
    if checkpoint and not checkpoint.state.get("dataset"):
        raise InputError("This run began without a dataset. Begin a new one on it, with init_from.")
    columns = source if isinstance(source, Columns) else _read(source, config.recipe)
    needs_next, held_out = (offline.needs_rewards, offline.held_out) if offline else (True, 0.0)
    needs_next_masks, has_masks = not offline or offline.needs_next_masks, MASKS[0] in columns.arrays
    if config.env == NO_ENV and has_masks and spaces.options(environment.action_space):
        environment.masked_agents = checkpoint.state["masked_agents"] if checkpoint else [SOLO]
    if needs_next and not checkpoint:
        columns.check_ends(environment.time_limit)
        if needs_next_masks and environment.masked_agents and not has_masks:
            raise columns.error(
                f"it has no action masks, and the environment has, so {config.algorithm} would learn from "
                "the values of forbidden actions. Record it again, add action_masks with a row for each "
                "observation, or use iql"
            )

    def without(keys: tuple[str, ...]) -> Dataset:
        used = columns.without(keys if environment.masked_agents else keys + MASKS)
        both = environment.observation_space, environment.action_space
        clip, limit = config.environment.clip_rewards, environment.time_limit
        return Dataset(used, *both, needs_next, held_out, clip, limit, needs_next_masks)

    dataset = without(())
    if checkpoint and checkpoint.state["dataset"] != dataset.checksum:
        # The run may be from a release that did not read optional arrays under their other names.
        dataset = without(tuple(key for key in columns.renamed if key not in KEYS[:2]))
        if checkpoint.state["dataset"] != dataset.checksum:
            raise columns.error(
                "these are not the data that the run has learned from so far. Pass those as dataset, "
                "or begin a new run on these with init_from"
            )
    if config.replay and not checkpoint and (rows := _rows(dataset, environment)) > config.replay.buffer_size:
        raise columns.error(f"it needs a buffer_size of {rows:,} or more, not {config.replay.buffer_size:,}")
    return dataset


def as_actors(dataset: Dataset | None, config: Config, steps: int) -> Actors | None:
    """None unless the run is offline."""
    if not (dataset and isinstance(config.learner, OfflineSettings)):
        return None
    return StoredActors(dataset, config.run, config.learner.minibatch_size, steps)


def prepare(agent: LearningAgent, dataset: Dataset, config: Config) -> None:
    """Fit the normalisers unless the weights came with theirs, and fill a replay buffer that is empty."""
    [policy] = agent.policies.values()
    given = policy.preprocessing
    unfitted = given.unfitted()

    def absorb(measured: Mapping[str, Any]) -> None:
        given.absorb({path: one for path, one in measured.items() if path in unfitted})

    if config.replay:
        for rollout in () if policy.buffer.steps else dataset.rollouts():
            policy.buffer.add(rollout)
            absorb(given.measure(rollout))
        return
    fits_frames = given.observations.needs_frames
    for rows in dataset.pieces() if unfitted else ():
        batch = dataset.transitions(rows, config.learner.gamma)
        absorb(given.measure_transitions(batch.obs, batch.reward))
        if fits_frames:
            given.observations.fit_frames(batch.obs)


def _rows(dataset: Dataset, environment: Environment) -> int:
    """How many it takes in a replay buffer. Stacks share frames only where they follow one another."""
    if (stack := environment.settings.frame_stack or 1) == 1:
        return dataset.steps + dataset.episodes
    small = OffPolicySettings.parse({"learning_starts": 0, "buffer_size": 100})
    buffer = ReplayBuffer(environment.observation_space, environment.action_space, small, stack)
    for rollout in dataset.rollouts():
        buffer.add(rollout)
    return buffer.storage.count


def _read(source: Any, recipe: Recipe) -> Columns:
    if source is None:
        raise InputError(f"{recipe.name} learns from stored steps. Give it dataset=PATH.")
    columns = dataset_files.read(source)
    needs_rewards = getattr(recipe.settings_class, "needs_rewards", True)
    columns.check_form(KEYS[: 4 if needs_rewards else 2])
    return columns


def _check_run(config: Config, environment: Environment) -> None:
    name, s = config.algorithm, config.actors
    if environment.agents:
        raise InputError("A dataset holds the steps of one agent, and this environment has several.")
    if config.replay:
        if config.replay.hindsight or getattr(config.network, "memory", "none") != "none":
            raise InputError("A dataset cannot fill the buffer of a run with hindsight or a memory.")
        return
    if not isinstance(config.learner, OfflineSettings):
        raise InputError(
            f"{name} cannot learn from a dataset. These can: {_algorithms_of(OfflineSettings)}. "
            f"Train bc on it, and then {name} with init_from set to that run."
        )
    usual = ActorSettings(num_envs=s.num_envs)
    if odd := [key for key, value in s if value != getattr(usual, key)]:
        raise InputError(f"{odd[0]} is for actors, and {name} has a dataset in their place.")
    if config.run.until_return is not None:
        raise InputError(f"{name} plays no training episodes for until_return. Stop it in a callback.")
    if config.env == NO_ENV and config.run.eval_every:
        raise InputError("eval_every needs an environment, and this run has none.")


def _algorithms_of(kind: type) -> str:
    return ", ".join(
        name for name in recipes.algorithms() if issubclass(recipes.of(name).settings_class, kind)
    )
