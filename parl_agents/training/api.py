"""The main functions of the package: `train`, `resume`, `load`, `evaluate` and `make_env`."""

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
    """Train a new agent, and store the run in a folder.

    The algorithm's recipe provides default settings that suit the environment. The call seeds the global
    random generators of Python, NumPy and Paddle. On Ctrl-C, it saves a checkpoint before it raises
    `KeyboardInterrupt`.

    Args:
        algorithm: The name of a built-in algorithm, such as `"ppo"`, or your own class, or its
            `"module:Class"`.
        env: A Gymnasium or PettingZoo id, an environment, a vector environment, a callable that makes one,
            or its `"module:name"`. A list of them, or `"A,B"`, trains one policy on several tasks. The
            offline algorithms need no environment, since they learn from the setting `dataset`.
        out: The run folder, which must not hold a run yet. The default is a new folder under `runs/`.
        model: A factory `(observation_space, action_space) -> Model`, or its `"module:name"`, to use in
            place of the built-in model. It may also return a pair of layers, `(actor, critic)`.
        quiet: Whether to hide the progress display.
        callback: A function that receives an `Update` after each update. It stops the run by returning True.
        trust: Whether other people's runs that serve as frozen agents or opponents may run the code that
            they name. See `load`.
        **settings: Any settings, such as `steps`, `seed` or `gamma`. They override the recipe.

    Returns:
        The finished run, with its folder, its trained agent and its summary.

    Raises:
        InputError: An argument or a setting cannot be used.
        TrainingError: The run failed while it was training.

    Example:
        ```python
        run = pa.train("ppo", "CartPole-v1", steps=50_000, gamma=0.98, out="runs/cartpole")
        print(run.summary["mean_return"])
        ```
    """
    _scripts.running()  # A script that trains outside its guard is never imported.
    spec = RunSpec.new(algorithm, env, model, out, trust, settings)
    with started(spec, callback, quiet) as trainer:
        return _ended(spec, trainer.agent, trainer.run())


def resume(
    run: Folder | Run,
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
    """Continue a run from its latest complete checkpoint.

    The run remembers its algorithm, environment, model and scripted agents by name. Pass them again only if
    they cannot be imported, as with a lambda or a class that was defined in a notebook.

    Args:
        run: The run folder, or the `Run` that `train` returned.
        steps: The new total number of steps, including those already trained. The default is the run's own
            total.
        algorithm: The run's algorithm class.
        env: The run's environment, in any form that `train` accepts.
        model: The run's model factory.
        fixed_agents: The functions of the run's scripted agents, by agent.
        quiet: Whether to hide the progress display.
        callback: A function to call after each update, as in `train`. A run does not remember its callback.
        trust: Whether someone else's run may run the code that it names. See `load`.
        **settings: Changes to settings such as `minutes`, `eval_every` or `actors`. Hyperparameters cannot
            change within a run; to change one, start a new run with `init_from`.

    Returns:
        The finished run, as from `train`.

    Raises:
        InputError: The folder holds no run, another process is training it, or a setting cannot change.
        TrainingError: The run failed while it was training.

    Example:
        ```python
        run = pa.resume("runs/cartpole", steps=100_000)
        ```
    """
    _scripts.running()
    folder, changes = RunFolder(_folder_of(run)), settings | ({} if steps is None else {"steps": steps})
    StoredRun(folder).config(algorithm, trust)  # So that no lock is left in a folder that is no run.
    with folder.claimed():
        given = Given(env, model, fixed_agents, settings.get("eval_opponent"))
        spec = RunSpec.resumed(StoredRun(folder), algorithm, given, trust, changes)
        with started(spec, callback, quiet) as trainer:
            return _ended(spec, trainer.agent, trainer.run())


def make_env(
    run: Folder | Run, *, algorithm: type | None = None, env: Any = None, trust: bool = False, **kwargs: Any
) -> gymnasium.Env[Any, Any]:
    """Make one environment whose observations are those that a run's agent expects.

    It has the run's `env_kwargs`, wrappers and frame preprocessing.

    Args:
        run: The run folder, or the `Run` that `train` returned.
        algorithm: The run's algorithm class, if it cannot be imported by name.
        env: An environment to use in place of the run's, in any form that `train` accepts.
        trust: Whether someone else's run may run the code that it names. See `load`.
        **kwargs: Further keyword arguments for the environment, such as `render_mode`.

    Returns:
        The environment, which the caller has to reset and to close.

    Example:
        ```python
        agent, env = pa.load("runs/cartpole"), pa.make_env("runs/cartpole")
        obs, info = env.reset(seed=0)
        obs, reward, terminated, truncated, info = env.step(agent.predict(obs[None])[0])
        ```
    """
    with streams_preserved():
        environment = StoredRun(_folder_of(run)).config(algorithm, trust).find_env(env)
    return environment.make(**kwargs)


def _folder_of(run: Folder | Run) -> Folder:
    return run.dir if isinstance(run, Run) else run


def _ended(spec: RunSpec, agent: Any, summary: dict[str, Any]) -> Run:
    agent.eval()
    return Run(spec.folder.root, agent, summary)
