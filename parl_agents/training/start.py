"""Puts a run together, new or from its checkpoint, and hands it to the trainer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import threading
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from parl_agents._runtime import seed_everything, streams_preserved, without_collector
from parl_agents.actors import start_actors
from parl_agents.cluster import xparl
from parl_agents.config import config_file, copy_counts, edits, memory_check, policy_mapping
from parl_agents.config.config import Config
from parl_agents.data.dataset import Dataset
from parl_agents.data.goals import Goals
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.errors import InputError
from parl_agents.settings.offline import OfflineSettings
from parl_agents.settings.policy import policy_settings
from parl_agents.storage.checkpoints import Checkpoint
from parl_agents.storage.replay_files import ReplayFiles
from parl_agents.storage.run_folder import RunFolder
from parl_agents.training import cloned, from_data, frozen, opponents, saver, warm_start
from parl_agents.training.build import AgentFactory
from parl_agents.training.callbacks import Callback, EnvCalls, stored_calls
from parl_agents.training.evaluation import Match
from parl_agents.training.signals import exit_as_error
from parl_agents.training.space_check import check_spaces
from parl_agents.training.stats import WINDOW, RunStats

if TYPE_CHECKING:
    from parl_agents.agents.interface import LearningAgent

_log = logging.getLogger(__name__)
_training = threading.RLock()


@dataclass(frozen=True)
class Run:
    """A run that has ended."""

    dir: Path
    """Absolute."""
    agent: LearningAgent
    summary: dict[str, Any]
    """As in `summary.json`."""


class Given(NamedTuple):
    """What the user passed that a config may not be able to name."""

    env: Any = None
    model: Any = None
    scripts: policy_mapping.Scripts = None
    eval_opponent: Any = None
    dataset: Dataset | None = None


TRAINED_WITH: weakref.WeakKeyDictionary[Any, Given] = weakref.WeakKeyDictionary()
"""By agent. Not in it, as that could then no longer be pickled."""


@contextlib.contextmanager
def _one_at_a_time() -> Iterator[None]:
    if not _training.acquire(blocking=False):
        raise InputError(
            "Another thread of this process is training, and Paddle's random streams and graph mode are "
            "shared by all threads. Train one run after the other, or each in a process of its own."
        )
    try:
        yield
    finally:
        _training.release()


@_one_at_a_time()
def start_run(
    config: Config,
    environment: Environment,
    folder: RunFolder,
    given: Given,
    *,
    quiet: bool,
    callback: Callback | None,
    checkpoint: Checkpoint | None = None,
) -> Run:
    if callback is not None and not callable(callback):
        raise InputError("callback must be a function of one argument.")
    if not checkpoint:
        folder.check_restart()
    factory, weights = _checked_factory(config, environment, folder, given.model, given.scripts, checkpoint)
    earlier_calls = stored_calls(checkpoint, config.trust, callback is not None) if checkpoint else []
    held_out = _held_out(config, environment, given.env)
    goals = Goals(environment) if config.replay and config.replay.hindsight else None

    with without_collector():  # Only now that the input is good: Paddle and the trainer load slowly.
        from parl_agents.backend.devices import choose_device
        from parl_agents.training.trainer import Trainer

        choose_device(config.run.device, factory.models)
    seed_everything(config.run.seed)
    agent = _agent(factory, weights, checkpoint)
    for policy in agent.policies.values() if goals else ():
        policy.goals = goals
    TRAINED_WITH[agent] = Given(env=given.env, eval_opponent=given.eval_opponent)
    validation = _validation(config, agent, held_out, given.eval_opponent, folder)
    stats = RunStats(**checkpoint.state["tally"] if checkpoint else {})
    if checkpoint:
        if edits.of_the_task(config, checkpoint.state):
            stats.recent_returns = []  # Those of the old task must not choose the best checkpoint.
        played_on = held_out if config.run.eval_every else environment
        score = functools.partial(_score, factory, played_on, given.eval_opponent, folder)
        stats.best_return = saver.return_to_beat(folder, config, stats, score)
    seed = actors_seed(config, stats.steps)
    with contextlib.ExitStack() as stack:
        with exit_as_error():
            actors = from_data.as_actors(given.dataset, config, stats.steps) or start_actors(
                agent, factory, environment, seed=seed, **config.actors.model_dump()
            )
        stack.callback(exit_as_error()(actors.close))
        stack.enter_context(folder.claimed())
        for one in (factory, *factory.frozen.values()):
            one.config.trust.seal(one.config.flat(), folder.root)
        folder.begin(config_file.dumps(config.flat()), stats.steps)
        buffers = agent.buffers if config.replay else []
        replay = ReplayFiles(folder.root, buffers, config.replay)
        replay.restore(stats.steps, checkpoint)
        if given.dataset:
            from_data.prepare(agent, given.dataset, config)
        calls = EnvCalls(actors)
        if checkpoint:
            with exit_as_error():
                for name, args, kwargs in earlier_calls:
                    calls(name, *args, **kwargs)
                goes_on = saver.restore_position(actors, checkpoint)
            if not goes_on and stats.steps < config.run.steps:
                _log.warning("The episodes that were open cannot be brought back, so new ones begin.")
        description = factory.describe() | {
            "masked_agents": environment.masked_agents,
            "settings": edits.checksums(config),
            "dataset": given.dataset and given.dataset.checksum,
            "policy_settings": policy_settings(config.flat()),
            "offline": isinstance(config.learner, OfflineSettings),
        }
        trainer = Trainer(
            config,
            environment,
            folder,
            agent,
            description,
            actors,
            stats,
            replay,
            validation,
            calls,
            quiet,
            callback,
        )
        summary = trainer.run()
    agent.eval()
    return Run(folder.root, agent, summary)


def actors_seed(config: Config, steps: int) -> int:
    """Episodes that have to begin anew after `steps` must not be those that the run began with."""
    return env_seeds([config.run.seed, steps], Stream.RENEWAL, 1)[0] if steps else config.run.seed


def _checked_factory(
    config: Config,
    environment: Environment,
    folder: RunFolder,
    model: Any,
    scripts: policy_mapping.Scripts,
    checkpoint: Checkpoint | None,
) -> tuple[AgentFactory, dict[str, np.ndarray]]:
    """And the weights that come from other runs. Errors come at once, before Paddle is loaded."""
    copy_counts.check(config.flat(), environment)
    memory_check.check(config, environment)
    both = environment.observation_space, environment.action_space
    factory = AgentFactory(config, config.find_model(model), *both, scripts=scripts)
    weights: dict[str, np.ndarray] = {}
    fixed = config.team.fixed_agents if config.team else {}
    if config.team:
        policy_mapping.assign(config.team, *both)
        policy_mapping.check_self_play(config.team, environment.is_turn_based)
    for name, role in fixed.items():
        if isinstance(role, str) and policy_mapping.is_script(role):
            policy_mapping.find_script(name, role, scripts)
    if checkpoint:
        factory = AgentFactory.from_description(checkpoint.state, config, model, scripts)
        check_spaces(factory, environment)
    else:
        if config.run.init_from:
            source = folder.locate(config.run.init_from)
            weights = cloned.fitted(warm_start.read(source), source, environment)
            weights = warm_start.carried_over(weights, source, config)
            weights = {key: array for key, array in weights.items() if not key.startswith("fixed/")}
        taken = {
            name: frozen.read(name, _located(role, folder), environment, config.trust.is_given)
            for name, role in fixed.items()
            if isinstance(role, dict)
        }
        factory = dataclasses.replace(factory, frozen={name: pair[0] for name, pair in taken.items()})
        weights |= {key: array for pair in taken.values() for key, array in pair[1].items()}
    factory = dataclasses.replace(
        factory, masked_agents=environment.masked_agents, takes_turns=environment.is_turn_based
    )
    if config.actors.cluster:
        xparl.check_master(config.actors.cluster, config.actors.cluster_key)
    return factory, weights


def _held_out(config: Config, environment: Environment, env: Any) -> Environment:
    """The environment of `eval_every`."""
    if not (kwargs := config.environment.eval_env_kwargs):
        return environment
    if not config.run.eval_every:
        warnings.warn(
            "Without eval_every, eval_env_kwargs applies only after the run, to eval and video.", stacklevel=5
        )
    with streams_preserved():
        held_out = config.find_env(env, environment.settings.env_kwargs | kwargs)
    check_spaces(environment, held_out)
    return held_out


def _validation(
    config: Config, agent: LearningAgent, environment: Environment, opponent: Any, folder: RunFolder
) -> Match:
    others = {}
    if config.team and environment.is_turn_based and (config.run.eval_every or opponent is not None):
        role = config.team.eval_opponent
        role = opponent if callable(opponent) else _located(role, folder) if isinstance(role, dict) else role
        others = opponents.of(agent, environment, role, trust=config.trust.is_given)
    return Match(agent, environment, config.actors.envs_per_process, others)


def _score(
    factory: AgentFactory, environment: Environment, opponent: Any, folder: RunFolder, best: Checkpoint
) -> float:
    """What `best` scores now: in the run's evaluation if it has one, and else as training would play."""
    s = factory.config.run
    with streams_preserved(), exit_as_error():
        agent = factory()
        agent.set_weights(best.arrays["weights"])
        greedy = bool(s.eval_every) or agent.alg.perturbs_weights
        match = _validation(factory.config, agent, environment, opponent, folder)
        episodes = s.eval_episodes if s.eval_every else WINDOW
        return match.play(episodes, s.seed, greedy, Stream.VALIDATION).mean_learner_return


def _located(role: dict[Any, str], folder: RunFolder) -> dict[Any, str]:
    return {key: str(folder.locate(value)) if key == "run" else value for key, value in role.items()}


def _agent(
    factory: AgentFactory, weights: dict[str, np.ndarray], checkpoint: Checkpoint | None
) -> LearningAgent:
    agent = factory()
    if checkpoint:
        agent.set_weights(checkpoint.arrays["weights"])
        agent.set_state(checkpoint.arrays["optimizer"])
    elif source := factory.config.run.init_from:
        agent.set_weights(warm_start.merged(agent.get_weights(), weights, source))
    elif weights:
        agent.set_weights(agent.get_weights() | weights)
    # A bad optimiser or schedule is refused before there is a folder.
    agent.get_state()
    agent.alg.scheduled()
    return agent
