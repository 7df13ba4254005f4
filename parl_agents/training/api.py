"""The calls of the package: `train`, `resume`, `load`, `evaluate` and `make_env`."""

from __future__ import annotations

from typing import Any

import gymnasium

from parl_agents import _scripts
from parl_agents._runtime import streams_preserved
from parl_agents.config.policy_mapping import Scripts
from parl_agents.storage.run_folder import RunFolder
from parl_agents.storage.stored_run import Folder, StoredRun
from parl_agents.training.callbacks import Callback
from parl_agents.training.spec import Given, RunSpec
from parl_agents.training.start import started
from parl_agents.training.trained import Run, evaluate, load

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

    `algorithm` is a built-in one's name, or a class of your own, or its `module:Class`.
    `env` is a Gymnasium or PettingZoo id, `module:name`, an environment or vector environment, or a callable
    that makes one. A list of them, or `A,B`, trains one policy on several tasks.
    `model` is a factory `(observation_space, action_space) -> Model`, or its `module:name`;
    it may also return a pair of layers, `(actor, critic)`. `callback` is called after each update, and stops
    the run by returning True. Ctrl-C saves a checkpoint before it is raised.

    `bc`, `iql` and `cql` learn from `dataset`, a path, a data frame or a mapping of arrays, and need no
    `env`. `columns` names those of a table, and `observation_space` and `action_space` declare the spaces.
    `trust` is as in `load`, for the runs of frozen agents and opponents.
    """
    _scripts.running()  # A script that trains outside its guard is never imported.
    spec = RunSpec.new(algorithm, env, model, out, trust, settings)
    with started(spec, callback, quiet) as trainer:
        return _ended(spec, trainer.agent, trainer.run())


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
    _scripts.running()
    folder, changes = RunFolder(run), settings | ({} if steps is None else {"steps": steps})
    StoredRun(folder).config(algorithm, trust)  # So that no lock is left in a folder that is no run.
    with folder.claimed():
        given = Given(env, model, fixed_agents, settings.get("eval_opponent"))
        spec = RunSpec.resumed(StoredRun(folder), algorithm, given, trust, changes)
        with started(spec, callback, quiet) as trainer:
            return _ended(spec, trainer.agent, trainer.run())


def make_env(
    run: Folder, *, algorithm: type | None = None, env: Any = None, trust: bool = False, **kwargs: Any
) -> gymnasium.Env[Any, Any]:
    """Make one environment with a run's wrappers and frames. `kwargs` may hold `render_mode`.

    `trust` is as in `load`.
    """
    with streams_preserved():
        environment = StoredRun(run).config(algorithm, trust).find_env(env)
    return environment.make(**kwargs)


def _ended(spec: RunSpec, agent: Any, summary: dict[str, Any]) -> Run:
    agent.eval()
    return Run(spec.folder.root, agent, summary)
