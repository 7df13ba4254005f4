"""The calls of the package: `train`, `resume`, `load`, `evaluate` and `make_env`."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import gymnasium

from parl_agents._references import NOT_IMPORTABLE, name_of
from parl_agents._runtime import streams_preserved
from parl_agents.config import edits, env_arguments, idle, policy_mapping
from parl_agents.config.config import Config, replan
from parl_agents.config.policy_mapping import Scripts
from parl_agents.storage.run_folder import RunFolder, working_directory
from parl_agents.training import cloned, from_data
from parl_agents.training.callbacks import Callback
from parl_agents.training.signals import exit_as_error
from parl_agents.training.start import Given, Run, start_run
from parl_agents.training.stats import RunStats
from parl_agents.training.trained import Folder, evaluate, load

if TYPE_CHECKING:
    pass

__all__ = ["evaluate", "load", "make_env", "resume", "train"]


def train(
    algorithm: str | type,
    env: Any = None,
    *,
    out: Folder | None = None,
    model: Any = None,
    quiet: bool = False,
    callback: Callback | None = None,
    **settings: Any,
) -> Run:
    """Train with the recipe that fits `env`; other keywords, such as `steps`, are settings.

    `algorithm` is a built-in one's name, or a subclass of `OnPolicy` or `OffPolicy`, or its `module:Class`.
    `env` is a Gymnasium or PettingZoo id, `module:name`, an environment or vector environment, or a callable
    that makes one. `model` is a factory `(observation_space, action_space) -> Model`, or its `module:name`;
    it may also return a pair of layers, `(actor, critic)`. `callback` is called after each update, and stops
    the run by returning True. Ctrl-C saves a checkpoint before it is raised.

    `bc`, `iql` and `cql` learn from `dataset`, a path or a mapping of arrays, and need no `env`.
    """
    cwd = working_directory()  # Planning makes an environment, which may change it.
    with exit_as_error():
        settings = cloned.settings(algorithm, model, settings)
        config, environment, dataset = from_data.planned(algorithm, env, model, settings)
    idle.warn(config, environment, settings)
    folder = RunFolder.for_new_run(out, config.algorithm, config.env, cwd)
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
    **settings: Any,
) -> Run:
    """Go on from a run's newest whole checkpoint. `steps` is a new total.

    Other keywords are settings of the run or of its actors. `algorithm`, `env`, `model` and the scripts
    in `fixed_agents` are needed only where they cannot be imported by name.
    """
    folder = RunFolder(run)
    Config.read(folder, algorithm)  # So that no lock is left in a folder that is no run.
    with folder.claimed():
        checkpoint = folder.checkpoints.read() if folder.checkpoints.exist() else None
        stats = RunStats(**checkpoint.state["tally"] if checkpoint else {})
        changes = from_data.named(settings) | ({} if steps is None else {"steps": steps})
        config = replan(
            Config.read(folder, algorithm), changes, stats.steps, stats.seconds, stats.full_mean_return
        )
        policy_mapping.check_unchanged(config.team, fixed_agents)
        if checkpoint:
            edits.warn(config, checkpoint.state, resuming=True)
        env = from_data.stand_in(config, settings.get("dataset"), checkpoint) if env is None else env
        stored = config.environment.env_kwargs
        environment = config.find_env(env, env_arguments.overridden(env, stored))  # As in `train`.
        if lost := stored.keys() - environment.settings.env_kwargs.keys():
            warnings.warn(
                f"The env that was passed sets or lacks {sorted(lost)}, so the run's own do not apply.",
                stacklevel=2,
            )
        if (
            env is not None
            and name_of(env) not in (config.env, NOT_IMPORTABLE)
            and config.env != NOT_IMPORTABLE
        ):
            warnings.warn(
                f"The run goes on with {name_of(env)}, but its config and best checkpoint remain those of "
                f"{config.env}. For another task, begin a new run with init_from.",
                stacklevel=2,
            )
        dataset = from_data.opened(settings.get("dataset"), config, environment, checkpoint)
        given = Given(env, model, fixed_agents, settings.get("eval_opponent"), dataset)
        return start_run(
            config, environment, folder, given, quiet=quiet, callback=callback, checkpoint=checkpoint
        )


def make_env(
    run: Folder, *, algorithm: type | None = None, env: Any = None, **kwargs: Any
) -> gymnasium.Env[Any, Any]:
    """One environment with a run's wrappers and frames. `kwargs` may hold `render_mode`."""
    with streams_preserved():
        environment = Config.read(RunFolder(run), algorithm).find_env(env)
    return environment.make(**kwargs)
