"""`train`, `resume`, `load`, `evaluate` and `make_env`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import gymnasium

from parl_agents._references import NOT_IMPORTABLE, name_of
from parl_agents.config import edits, env_arguments, policy_mapping
from parl_agents.config.config import Config, plan, replan
from parl_agents.config.policy_mapping import Scripts
from parl_agents.errors import InputError
from parl_agents.settings.groups import RunSettings
from parl_agents.settings.tools import EvaluationSettings
from parl_agents.storage.run_folder import RunFolder, working_directory
from parl_agents.training import evaluation, frozen, random_state
from parl_agents.training.build import AgentFactory, choose_device, device_kept
from parl_agents.training.callbacks import Callback
from parl_agents.training.signals import exit_as_error
from parl_agents.training.space_check import check_spaces
from parl_agents.training.start import Run, start_run
from parl_agents.training.stats import RunStats

if TYPE_CHECKING:
    from parl_agents.agents.interface import LearningAgent

Folder = str | os.PathLike[str]


def train(
    algorithm: str | type,
    env: Any,
    *,
    out: Folder | None = None,
    model: Any = None,
    quiet: bool = False,
    callback: Callback | None = None,
    **settings: Any,
) -> Run:
    """Train with the recipe that fits `env`; other keywords, such as `steps`, are settings.

    `algorithm` is a built-in one's name, or a subclass of `OnPolicy` or `OffPolicy`, or its `module:Class`.
    `env` is a Gymnasium or PettingZoo id, `module:name`, or a callable that makes one. `model` is a
    factory `(observation_space, action_space) -> Model`, or its `module:name`; it may also return
    a pair of layers, `(actor, critic)`. `callback` is called after each update, and stops the run by
    returning True. Ctrl-C saves a checkpoint before it is raised.
    """
    cwd = working_directory()  # Planning makes an environment, which may change it.
    with exit_as_error():
        config, environment = plan(algorithm, env, model, settings)
    folder = RunFolder.for_new_run(out, config.algorithm, config.env, cwd)
    scripts = settings.get("fixed_agents")
    return start_run(
        config, environment, folder, model=model, scripts=scripts, quiet=quiet, callback=callback
    )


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
        changes = settings | ({} if steps is None else {"steps": steps})
        config = replan(
            Config.read(folder, algorithm), changes, stats.steps, stats.seconds, stats.full_mean_return
        )
        policy_mapping.check_unchanged(config.team, fixed_agents)
        if checkpoint:
            edits.warn(config, checkpoint.state, resuming=True)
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
        return start_run(
            config,
            environment,
            folder,
            model=model,
            scripts=fixed_agents,
            quiet=quiet,
            callback=callback,
            checkpoint=checkpoint,
        )


def load(
    run: Folder,
    *,
    best: bool = False,
    device: str | None = None,
    algorithm: type | None = None,
    model: Any = None,
    fixed_agents: Scripts = None,
) -> LearningAgent:
    """The agent of a run's latest checkpoint, or of its `best`. No environment is made.

    `device`, by default the run's, becomes Paddle's current one. The roles in `fixed_agents` take the
    place of those that the agents had, whether they learned or not.
    """
    folder = RunFolder(run)
    config = Config.read(folder, algorithm)
    checkpoint = folder.checkpoints.read(best)
    edits.warn(config, checkpoint.state, resuming=False)
    factory = AgentFactory.from_description(checkpoint.state, config, model, fixed_agents)
    weights = checkpoint.arrays["weights"]
    if fixed_agents:
        factory, weights = frozen.substituted(factory, weights, fixed_agents)
    if device is not None:
        choose_device(RunSettings.parse({"device": device}).device)
    elif config.run.device != "auto":
        try:
            choose_device(config.run.device)
        except InputError:
            warnings.warn(
                f"{folder.path} has device={config.run.device}, which is not here. It loads without.",
                stacklevel=2,
            )
    with random_state.preserved():  # New layers draw their first weights.
        agent = factory()
    agent.set_weights(weights)
    agent.eval()
    return agent


def evaluate(
    run: Folder,
    episodes: int = 10,
    *,
    seed: int = 0,
    best: bool = False,
    stochastic: bool = False,
    device: str | None = None,
    algorithm: type | None = None,
    env: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    model: Any = None,
    fixed_agents: Scripts = None,
) -> evaluation.Evaluation:
    """Play whole episodes with a run's agent: greedily, unless `stochastic`.

    What `env` has set and what `env_kwargs` holds win over the run's own `env_kwargs`. The global random
    streams and Paddle's current device stay as they were, so a callback may call this.
    """
    s, folder = EvaluationSettings.parse({"episodes": episodes, "seed": seed}), RunFolder(run)
    config = Config.read(folder, algorithm)
    with random_state.preserved():
        environment = config.find_env(env, env_kwargs)
    with device_kept():
        agent = load(
            folder.root, best=best, device=device, algorithm=algorithm, model=model, fixed_agents=fixed_agents
        )
        check_spaces(agent, environment)
        unmasked = agent.policy_of.keys() - environment.masked_agents
        if any(agent.policies[agent.policy_of[name]].expects_mask for name in unmasked):
            warnings.warn(
                f"{folder.path} was trained with action masks, and this environment gives none.", stacklevel=2
            )
        copies = config.actors.envs_per_process
        return evaluation.play(agent, environment, s.episodes, s.seed, greedy=not stochastic, copies=copies)


def make_env(
    run: Folder, *, algorithm: type | None = None, env: Any = None, **kwargs: Any
) -> gymnasium.Env[Any, Any]:
    """One environment with a run's wrappers and frames. `kwargs` may hold `render_mode`."""
    with random_state.preserved():
        environment = Config.read(RunFolder(run), algorithm).find_env(env)
    return environment.make(**kwargs)
