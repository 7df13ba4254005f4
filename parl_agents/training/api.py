"""`train`, `resume`, `load`, `evaluate` and `make_env`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import gymnasium

from parl_agents._runtime import seed_everything
from parl_agents.settings.tools import EvaluationSettings
from parl_agents.training import evaluation
from parl_agents.training.build import AgentFactory
from parl_agents.training.callbacks import Callback
from parl_agents.training.config import plan, replan
from parl_agents.training.roles import Scripts
from parl_agents.training.run_folder import RunFolder
from parl_agents.training.runs import Launch, Run, check_spaces
from parl_agents.training.tally import Tally

if TYPE_CHECKING:
    from parl_agents.agents import AnyAgent

Folder = str | os.PathLike[str]


def train(
    algorithm: str,
    env: Any,
    *,
    out: Folder | None = None,
    model: Any = None,
    quiet: bool = False,
    callback: Callback | None = None,
    **settings: Any,
) -> Run:
    """Train with the recipe that fits `env`; other keywords, such as `steps`, are settings.

    `env` is a Gymnasium or PettingZoo id, `module:name`, or a callable that makes one. `model` is a
    factory `(observation_space, action_space) -> Model`, or its `module:name`; it may also return
    a pair of layers, `(actor, critic)`. `callback` is called after each update, and stops the run by
    returning True. Ctrl-C saves a checkpoint before it is raised.
    """
    config, environment = plan(algorithm, env, model, settings)
    folder = RunFolder.for_new_run(out, config.algorithm, config.env)
    return Launch(config, environment, folder, model, settings.get("fixed_agents"), quiet, callback).run()


def resume(
    run: Folder,
    steps: int | str | None = None,
    *,
    env: Any = None,
    model: Any = None,
    fixed_agents: Scripts = None,
    quiet: bool = False,
    callback: Callback | None = None,
    **settings: Any,
) -> Run:
    """Go on from a run's newest whole checkpoint. `steps` is a new total.

    Other keywords are settings of the run or of its actors. `env`, `model` and the scripts in
    `fixed_agents` are needed only where they cannot be imported by name.
    """
    folder = RunFolder(run)
    folder.read_config()  # So that no lock is left in a folder that is no run.
    with folder.claimed():
        checkpoint = folder.checkpoints.read() if folder.checkpoints.exist() else None
        tally = Tally(**checkpoint.state["tally"] if checkpoint else {})
        config = replan(folder.read_config(), tally, settings | ({} if steps is None else {"steps": steps}))
        return Launch(
            config, config.find_env(env), folder, model, fixed_agents, quiet, callback, checkpoint
        ).run()


def load(run: Folder, *, best: bool = False, model: Any = None, fixed_agents: Scripts = None) -> AnyAgent:
    """The agent of a run's latest checkpoint, or of its `best`. No environment is made."""
    folder = RunFolder(run)
    config = folder.read_config()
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
    env: Any = None,
    model: Any = None,
    fixed_agents: Scripts = None,
) -> evaluation.Evaluation:
    """Play whole episodes with a run's agent: greedily, unless `stochastic`."""
    checked = EvaluationSettings.parse({"episodes": episodes, "seed": seed})
    environment = RunFolder(run).read_config().find_env(env)
    agent = load(run, best=best, model=model, fixed_agents=fixed_agents)
    check_spaces(agent, environment)
    seed_everything(checked.seed)
    return evaluation.play(agent, environment, checked.episodes, checked.seed, greedy=not stochastic)


def make_env(run: Folder, *, env: Any = None, **kwargs: Any) -> gymnasium.Env[Any, Any]:
    """One environment with a run's wrappers and frames. `kwargs` may hold `render_mode`."""
    return RunFolder(run).read_config().find_env(env).make(**kwargs)
