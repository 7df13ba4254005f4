"""`train`, `resume`, `load`, `evaluate` and `make_env`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import gymnasium

from parl_agents._runtime import seed_everything
from parl_agents.config.config import Config, plan, replan
from parl_agents.config.policy_mapping import Scripts
from parl_agents.settings.tools import EvaluationSettings
from parl_agents.storage.run_folder import RunFolder, working_directory
from parl_agents.training import evaluation
from parl_agents.training.build import AgentFactory
from parl_agents.training.callbacks import Callback
from parl_agents.training.signals import exit_as_error
from parl_agents.training.start import Run, check_spaces, start_run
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
        return start_run(
            config,
            config.find_env(env),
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
    algorithm: type | None = None,
    model: Any = None,
    fixed_agents: Scripts = None,
) -> LearningAgent:
    """The agent of a run's latest checkpoint, or of its `best`. No environment is made."""
    folder = RunFolder(run)
    config = Config.read(folder, algorithm)
    checkpoint = folder.checkpoints.read(best)
    agent = AgentFactory.from_description(checkpoint.state, config, model, fixed_agents)()
    agent.set_weights(checkpoint.arrays["weights"])
    agent.eval()
    return agent


def evaluate(
    run: Folder,
    episodes: int = 10,
    *,
    seed: int = 0,
    best: bool = False,
    stochastic: bool = False,
    algorithm: type | None = None,
    env: Any = None,
    model: Any = None,
    fixed_agents: Scripts = None,
) -> evaluation.Evaluation:
    """Play whole episodes with a run's agent: greedily, unless `stochastic`."""
    checked = EvaluationSettings.parse({"episodes": episodes, "seed": seed})
    environment = Config.read(RunFolder(run), algorithm).find_env(env)
    agent = load(run, best=best, algorithm=algorithm, model=model, fixed_agents=fixed_agents)
    check_spaces(agent, environment)
    seed_everything(checked.seed)
    return evaluation.play(agent, environment, checked.episodes, checked.seed, greedy=not stochastic)


def make_env(
    run: Folder, *, algorithm: type | None = None, env: Any = None, **kwargs: Any
) -> gymnasium.Env[Any, Any]:
    """One environment with a run's wrappers and frames. `kwargs` may hold `render_mode`."""
    return Config.read(RunFolder(run), algorithm).find_env(env).make(**kwargs)
