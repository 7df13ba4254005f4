"""The calls of the package: `train`, `resume`, `load`, `evaluate` and `make_env`."""

from __future__ import annotations

import dataclasses
from typing import Any

import gymnasium

from parl_agents._references import NOT_IMPORTABLE, name_of
from parl_agents._runtime import streams_preserved
from parl_agents.config import copy_counts, edits, env_arguments, idle, policy_mapping
from parl_agents.config.config import Config, replan
from parl_agents.config.policy_mapping import Scripts
from parl_agents.config.trust import ENV_ARGUMENTS, Trust, names_code
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.envs.instances import lent
from parl_agents.envs.spec import NO_ENV
from parl_agents.errors import InputError
from parl_agents.storage.run_folder import RunFolder, working_directory
from parl_agents.training import cloned, from_data
from parl_agents.training.callbacks import Callback
from parl_agents.training.signals import exit_as_error
from parl_agents.training.start import Given, Run, actors_seed, start_run
from parl_agents.training.stats import RunStats
from parl_agents.training.trained import Folder, evaluate, load

__all__ = ["evaluate", "load", "make_env", "resume", "train"]


def train(
    algorithm: str | type,
    env: Any = None,
    *,
    out: Folder | None = None,
    model: Any = None,
    quiet: bool = False,
    callback: Callback | None = None,
    trust: bool = False,
    **settings: Any,
) -> Run:
    """Train with the recipe that fits `env`; other keywords, such as `steps`, are settings.

    `algorithm` is a built-in one's name, or a subclass of `OnPolicy` or `OffPolicy`, or its `module:Class`.
    `env` is a Gymnasium or PettingZoo id, `module:name`, an environment or vector environment, or a callable
    that makes one. `model` is a factory `(observation_space, action_space) -> Model`, or its `module:name`;
    it may also return a pair of layers, `(actor, critic)`. `callback` is called after each update, and stops
    the run by returning True. Ctrl-C saves a checkpoint before it is raised.

    `bc`, `iql` and `cql` learn from `dataset`, a path or a mapping of arrays, and need no `env`.
    `trust` is as in `load`, for the runs of frozen agents and opponents.
    """
    cwd = working_directory()  # Planning makes an environment, which may change it.
    with exit_as_error():
        completed = cloned.settings(algorithm, model, settings)
        config, environment, dataset = from_data.planned(algorithm, env, model, completed)
    idle.check(config, environment, settings)
    folder = RunFolder.for_new_run(out, config.algorithm, config.env, cwd)
    config = dataclasses.replace(config, trust=Trust.of({}, folder.root, trust))
    given = Given(env, model, settings.get("fixed_agents"), settings.get("eval_opponent"), dataset)
    return start_run(config, environment, folder, given, quiet=quiet, callback=callback)


def resume(
    run: Folder,
    steps: int | str | None = None,
    *,
    algorithm: type | None = None,
    env: Any = None,
    model: Any = None,
    fixed_agents: Scripts = None,
    quiet: bool = False,
    callback: Callback | None = None,
    trust: bool = False,
    **settings: Any,
) -> Run:
    """Go on from a run's newest whole checkpoint. `steps` is a new total.

    Other keywords are settings of the run or of its actors. `algorithm`, `env`, `model` and the scripts
    in `fixed_agents` are needed only where they cannot be imported by name. `trust` is as in `load`.
    """
    folder = RunFolder(run)
    Config.read(folder, algorithm, trust)  # So that no lock is left in a folder that is no run.
    with folder.claimed():
        checkpoint = folder.checkpoints.read() if folder.checkpoints.exist() else None
        stats = RunStats(**checkpoint.state["tally"] if checkpoint else {})
        changes = from_data.named(settings) | ({} if steps is None else {"steps": steps})
        config = replan(
            Config.read(folder, algorithm, trust), changes, stats.steps, stats.seconds, stats.full_mean_return
        )
        policy_mapping.check_unchanged(config.team, fixed_agents)
        config = _trusted(config, env, model, fixed_agents, checkpoint is not None)
        env = from_data.stand_in(config, settings.get("dataset"), checkpoint) if env is None else env
        seeds = env_seeds(actors_seed(config, stats.steps), Stream.TRAINING, 1)
        config, environment = _with_env(config, lent(env, seeds))
        copy_counts.check_sharing(environment, config.actors.actors, config.run.eval_every)
        if checkpoint:
            edits.check_resume(config, checkpoint.state, folder)
        dataset = from_data.opened(settings.get("dataset"), config, environment, checkpoint)
        given = Given(env, model, fixed_agents, settings.get("eval_opponent"), dataset)
        return start_run(
            config, environment, folder, given, quiet=quiet, callback=callback, checkpoint=checkpoint
        )


def make_env(
    run: Folder, *, algorithm: type | None = None, env: Any = None, trust: bool = False, **kwargs: Any
) -> gymnasium.Env[Any, Any]:
    """One environment with a run's wrappers and frames. `kwargs` may hold `render_mode`.

    `trust` is as in `load`.
    """
    with streams_preserved():
        environment = Config.read(RunFolder(run), algorithm, trust).find_env(env)
    return environment.make(**kwargs)


def _trusted(config: Config, env: Any, model: Any, scripts: Scripts, has_checkpoint: bool) -> Config:
    """Refuse a resume that needs anything which the user neither trusts nor has passed again.

    The config keeps its doubts about a name that was only replaced, so that it is not sealed.
    """
    passed = {key: name_of(one) for key, one in _by_setting(env, model, scripts).items() if one is not None}
    stored = _by_setting(config.env, config.model, config.team.fixed_agents if config.team else None)
    trust = config.trust.without(*ENV_ARGUMENTS) if names_code(env) else config.trust
    trust.without(*passed, *["init_from"] * has_checkpoint).check_all()
    named_again = [key for key in passed if passed[key] == stored[key]]
    return dataclasses.replace(config, trust=trust.without(*named_again))


def _by_setting(env: Any, model: Any, roles: Scripts) -> dict[str, Any]:
    scripts = {f"fixed_agents.{name}": role for name, role in (roles or {}).items()}
    return {"env": env, "model": model} | scripts


def _with_env(config: Config, env: Any) -> tuple[Config, Environment]:
    """The environment of a resumed run. If `env` has another name, the config takes that."""
    stored = config.environment.env_kwargs
    environment = config.find_env(env, env_arguments.overridden(env, stored))  # As in `train`.
    if lost := sorted(stored.keys() - environment.settings.env_kwargs.keys()):
        raise InputError(
            f"The env that was passed sets or lacks {', '.join(lost)}, so the run's env_kwargs would not "
            "apply. Pass one that takes them as keywords. For another task, begin a new run with init_from."
        )
    if (name := name_of(env)) in (None, NOT_IMPORTABLE, config.env) or config.env in (NOT_IMPORTABLE, NO_ENV):
        return config, environment
    trust = config.trust.without("env")
    return dataclasses.replace(config, env=name, environment=environment.settings, trust=trust), environment
