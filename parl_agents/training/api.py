"""`train`, `load`, `evaluate` and `make_env`."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium

from parl_agents import _spaces as spaces
from parl_agents._runtime import seed_everything
from parl_agents.actors import start_actors
from parl_agents.errors import InputError
from parl_agents.settings.groups import EvaluationSettings
from parl_agents.training import evaluation
from parl_agents.training.build import AgentFactory, choose_device
from parl_agents.training.config import plan
from parl_agents.training.run_folder import RunFolder

if TYPE_CHECKING:
    from parl_agents.agents.policy import PolicyAgent

Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    """A run that has ended."""

    dir: Path
    agent: PolicyAgent
    summary: dict[str, Any]
    """As in `summary.json`."""


def train(
    algorithm: str,
    env: Any,
    *,
    out: Folder | None = None,
    model: Any = None,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Train with the recipe that fits `env`; other keywords, such as `steps`, are settings.

    `env` is a Gymnasium id, `module:name`, or a callable that makes an environment. `model` is a
    factory `(observation_space, action_space) -> Model`, or its `module:name`; it may also return
    a pair of layers, `(actor, critic)`. Ctrl-C saves a checkpoint before it is raised.
    """
    config, environment = plan(algorithm, env, model, settings)
    folder = RunFolder.for_new_run(out, config.algorithm, config.env)
    make_agent = AgentFactory(
        config, config.find_model(model), environment.observation_space, environment.action_space
    )

    from parl_agents.training.loop import Loop  # Only now that the input is good: TensorBoard loads slowly.

    choose_device(config.run.device)
    seed_everything(config.run.seed)
    agent = make_agent()
    agent.alg.optimizer  # noqa: B018 (a model that cannot be optimised is refused before there is a folder)
    with start_actors(
        agent, make_agent, environment, seed=config.run.seed, **config.actors.model_dump()
    ) as actors:
        folder.create(config)
        summary = Loop(config, folder, agent, actors, quiet).run()
    agent.eval()
    return Run(folder.path, agent, summary)


def load(run: Folder, *, best: bool = False, model: Any = None) -> PolicyAgent:
    """The agent of a run's latest checkpoint, or of its `best`. No environment is made."""
    folder = RunFolder(run)
    config = folder.read_config()
    checkpoint = folder.checkpoints.read(best)
    saved_spaces = (
        spaces.from_json(checkpoint.state[name]) for name in ("observation_space", "action_space")
    )
    agent = AgentFactory(config, config.find_model(model), *saved_spaces)()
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
) -> evaluation.Evaluation:
    """Play whole episodes with a run's agent: greedily, unless `stochastic`."""
    checked = EvaluationSettings.parse({"episodes": episodes, "seed": seed})
    environment = RunFolder(run).read_config().find_env(env)
    agent = load(run, best=best, model=model)
    for name in ("observation_space", "action_space"):
        trained, found = getattr(agent, name), getattr(environment, name)
        if spaces.layout(trained) != spaces.layout(found):
            raise InputError(f"The run's {name} is {trained}, but this environment's is {found}.")
    seed_everything(checked.seed)
    return evaluation.play(agent, environment, checked.episodes, checked.seed, greedy=not stochastic)


def make_env(run: Folder, *, env: Any = None, **kwargs: Any) -> gymnasium.Env[Any, Any]:
    """One Gymnasium environment with a run's wrappers and frames. `kwargs` may hold `render_mode`."""
    return RunFolder(run).read_config().find_env(env).make(**kwargs)
