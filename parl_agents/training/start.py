"""The one way to start a run: from its spec to a trainer."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from parl_agents._runtime import seed_everything, streams_preserved, without_collector
from parl_agents._signals import exit_as_error
from parl_agents.actors.base import Actors
from parl_agents.cluster.xparl import check_master
from parl_agents.config import config_file, edits, env_counts, policy_mapping
from parl_agents.envs.environment import Environment, Stream
from parl_agents.errors import InputError
from parl_agents.families.base import SourceSpec
from parl_agents.families.memory_check import check_memory
from parl_agents.settings.models import policy_settings
from parl_agents.storage.checkpoints import Checkpoint
from parl_agents.storage.replay_files import ReplayFiles
from parl_agents.storage.run_folder import RunFolder
from parl_agents.storage.stored_run import StoredRun
from parl_agents.training import opponents, saver, tracking, warm_start
from parl_agents.training.best import Criterion
from parl_agents.training.build import AgentFactory, spaces_on
from parl_agents.training.callbacks import Callback, EnvCalls, stored_calls
from parl_agents.training.evaluation import Evaluation, Evaluator, check_spaces
from parl_agents.training.spec import Given, RunSpec, source_seed
from parl_agents.training.stats import WINDOW, RunStats

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent
    from parl_agents.training.trainer import Trainer

_log = logging.getLogger(__name__)
_training = threading.RLock()
TRAINED_WITH: weakref.WeakKeyDictionary[Any, Given] = weakref.WeakKeyDictionary()
"""What each agent's run was given. It is kept apart from the agent, which could otherwise not be pickled."""


@contextlib.contextmanager
def started(spec: RunSpec, callback: Callback | None, quiet: bool) -> Iterator[Trainer]:
    """Build the agent and its source of experience, claim the folder, and yield the trainer."""
    config, folder, checkpoint, family = spec.config, spec.folder, spec.checkpoint, spec.config.recipe.family
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function of one argument, not {type(callback).__name__}.")
    with _one_at_a_time(), contextlib.ExitStack() as stack:
        check_memory(config, spec.environment)
        Criterion(config, callback is not None).check(spec.environment)
        factory, weights = _checked_factory(spec)
        earlier_calls = stored_calls(checkpoint, config.trust, callback is not None) if checkpoint else []
        held_out = _held_out(spec)
        with without_collector():  # Paddle and the trainer load slowly, so only now that the input is good.
            from parl_agents.backend.tensors import choose_device
            from parl_agents.training.trainer import Trainer

            choose_device(config.run.device, factory.models)
        seed_everything(config.run.seed)
        agent = _agent(spec, factory, weights)
        validation = _validation(spec, agent, held_out)
        stats = _stats(spec, factory, held_out)

        with exit_as_error():
            seed = source_seed(config, stats.steps)
            source = family.make_source(
                agent, SourceSpec(config, spec.environment, factory, spec.dataset, stats.steps, seed)
            )
        stack.callback(exit_as_error()(source.close))
        if config.actors.actors and not isinstance(source, Actors):
            raise InputError(
                f"{config.algorithm} has its own source of experience, and no actors. Set actors=0."
            )
        stack.enter_context(folder.claimed())
        _write_config(spec, factory, stats.steps)
        buffers = ReplayFiles(folder.root, agent.buffers)
        buffers.restore(stats.steps, checkpoint)
        if spec.dataset:
            family.take_dataset(agent, spec.dataset)
        calls = EnvCalls(source)
        if checkpoint:
            with exit_as_error():
                for name, args, kwargs in earlier_calls:
                    calls(name, *args, **kwargs)
                goes_on = saver.restore_position(source, checkpoint)
            if not goes_on and stats.steps < config.run.steps:
                _log.warning("The episodes that were in progress cannot be restored, so new ones begin.")
        state = saver.RunState(agent, source, stats, buffers, calls, _description(spec, factory))
        yield Trainer(spec, state, validation, callback, quiet)


def rehearse(spec: RunSpec) -> None:
    """Build the run's agent once, on the CPU, so that bad input is refused now. Nothing is written."""
    Criterion(spec.config).check(spec.environment)
    factory, weights = _checked_factory(spec)
    held_out = _held_out(spec)
    with without_collector():
        from parl_agents.backend.tensors import choose_device

        choose_device("cpu", factory.models)
    _validation(spec, _agent(spec, factory, weights), held_out)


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


def _checked_factory(spec: RunSpec) -> tuple[AgentFactory, dict[str, np.ndarray]]:
    """Return what makes the agent, and the weights that come from other runs. Paddle is not loaded."""
    config, environment, (_, model, scripts, _) = spec.config, spec.environment, spec.given
    tracking.check_installed(config)
    env_counts.check(config.flat(), environment)
    config.recipe.family.check_start(config, environment, spec.checkpoint)
    both = environment.observation_space, environment.action_space
    config = dataclasses.replace(config, tasks=tuple(environment.tasks))
    factory = AgentFactory(config, config.find_model(model), *both, scripts=scripts)
    weights = spec.warm_start.weights_for(config, environment) if spec.warm_start else {}
    fixed = config.team.fixed_agents if config.team else {}
    if config.team:
        policy_mapping.assign(config.team, *both)
        policy_mapping.check_self_play(config.team, environment.is_turn_based)
    frozen = {}
    for name, role in fixed.items():
        if isinstance(role, str) and policy_mapping.is_script(role):
            policy_mapping.find_script(name, role, scripts)
        elif isinstance(role, dict) and not spec.checkpoint:
            role = _located(role, spec.folder)
            frozen[name], taken = opponents.read_frozen(name, role, environment, config.trust.is_given)
            weights |= taken
    if spec.checkpoint:
        factory = AgentFactory.from_description(spec.checkpoint.state, config, model, scripts)
        if factory.config.tasks != config.tasks:
            had, has = (", ".join(one.tasks) or "a single one" for one in (factory.config, config))
            raise InputError(
                f"The run's tasks are {had}, and cannot change to {has}. Start a new run with init_from set "
                "to this one."
            )
        check_spaces(factory, environment)
    if config.actors.cluster:
        check_master(config.actors.cluster, config.actors.cluster_key)
    found = {"masked_agents": environment.masked_agents, "takes_turns": environment.is_turn_based}
    return dataclasses.replace(factory, frozen=frozen or factory.frozen, **found), weights


def _agent(spec: RunSpec, factory: AgentFactory, weights: dict[str, np.ndarray]) -> LearningAgent:
    agent = factory()
    if spec.checkpoint:
        agent.set_weights(spec.checkpoint.arrays.get("learner") or spec.checkpoint.arrays["weights"])
        agent.set_state(spec.checkpoint.arrays["optimizer"])
    elif spec.warm_start:
        agent.set_weights(warm_start.merged(agent.get_weights(), weights, spec.warm_start.path))
    elif weights:
        agent.set_weights(agent.get_weights() | weights)
    # These refuse a bad optimiser or schedule, before there is a folder.
    agent.get_state()
    agent.alg.scheduled()
    TRAINED_WITH[agent] = Given(env=spec.given.env, eval_opponent=spec.given.eval_opponent)
    return agent


def _held_out(spec: RunSpec) -> Environment:
    """Return the environment of `eval_every`."""
    config, environment = spec.config, spec.environment
    if not (kwargs := config.environment.eval_env_kwargs):
        return environment
    if not config.run.eval_every:
        warnings.warn(
            "Without eval_every, eval_env_kwargs applies only after the run, to eval and video.", stacklevel=5
        )
    with streams_preserved():
        held_out = config.find_env(spec.given.env, environment.settings.env_kwargs | kwargs)
    if config.network.encoder != "attention":  # Its sets may be larger there, which takes the agent to tell.
        check_spaces(environment, held_out)
    return held_out


def _validation(spec: RunSpec, agent: LearningAgent, environment: Environment) -> Evaluator:
    """Return what `eval_every` plays."""
    config, opponent, others = spec.config, spec.given.eval_opponent, {}
    if environment is not spec.environment:
        check_spaces(spaces_on(agent, environment), environment)
    if config.team and environment.is_turn_based and (config.run.eval_every or opponent is not None):
        role = opponent if callable(opponent) else config.team.eval_opponent
        role = _located(role, spec.folder) if isinstance(role, dict) else role
        others = opponents.of(agent, environment, role, trust=config.trust.is_given)
    return Evaluator(agent, environment, config.actors.envs_per_process, others)


def _stats(spec: RunSpec, factory: AgentFactory, held_out: Environment) -> RunStats:
    """Return the run's counters, with the score that a new best checkpoint has to beat."""
    stats, s = RunStats.of(spec.checkpoint), spec.config.run
    stats.tasks = stats.tasks or {name: RunStats() for name in spec.environment.tasks}

    def play(best: Checkpoint) -> Evaluation:
        """Play `best` in the run's evaluation if it has one, and else as training would."""
        with streams_preserved(), exit_as_error():
            agent = factory()
            agent.set_weights(best.arrays["weights"])
            evaluator = _validation(spec, agent, held_out if s.eval_every else spec.environment)
            episodes = s.eval_episodes if s.eval_every else WINDOW
            greedy = bool(s.eval_every) or not agent.alg.can_sample
            return evaluator.evaluate(episodes, s.seed, greedy, Stream.VALIDATION)

    if spec.checkpoint:
        if edits.of_the_task(spec.config, spec.checkpoint.state):
            for one in (stats, *stats.tasks.values()):
                one.recent_returns, one.extremes = [], []  # The old task must not choose the best checkpoint.
        best = saver.result_to_beat(StoredRun(spec.folder), spec.config, stats, play)
        stats.set_best(best.score if best else None)
        stats.best_costs = dict(best.costs) if best else {}
    return stats


def _write_config(spec: RunSpec, factory: AgentFactory, steps: int) -> None:
    for one in (factory, *factory.frozen.values()):
        one.config.trust.seal(one.config.flat(), spec.folder.root)
    if (stored := StoredRun(spec.folder)).exists():
        stored.prepare_rewrite()
    spec.folder.begin(config_file.dumps(spec.config.flat()), steps)


def _description(spec: RunSpec, factory: AgentFactory) -> dict[str, Any]:
    """Return the part of a checkpoint's state that does not change during the run."""
    return (
        factory.describe()
        | spec.config.recipe.family.checkpoint_state(spec.config)
        | {
            "settings": edits.checksums(spec.config),
            "dataset": spec.dataset and spec.dataset.checksum,
            "policy_settings": policy_settings(spec.config.flat()),
        }
    )


def _located(role: dict[Any, str], folder: RunFolder) -> dict[Any, str]:
    return {key: str(folder.locate(value)) if key == "run" else value for key, value in role.items()}
