"""Loads a trained agent, and evaluates it or a rule in the environment that the caller asks for."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parl_agents._references import NOT_IMPORTABLE, resolve
from parl_agents._runtime import streams_preserved
from parl_agents.config.config import Config
from parl_agents.config.policy_mapping import RANDOM, SELF, Scripts
from parl_agents.config.trust import Trust
from parl_agents.envs import costs
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.envs.lookup import lent
from parl_agents.errors import InputError, unknown
from parl_agents.settings.groups import EnvSettings, RunSettings
from parl_agents.settings.tools import EvaluationSettings
from parl_agents.storage.stored_run import Folder, StoredRun
from parl_agents.training import opponents
from parl_agents.training.build import AgentFactory, spaces_on
from parl_agents.training.evaluation import Evaluation, Evaluator, StandIn, check_spaces
from parl_agents.training.spec import Given
from parl_agents.training.start import TRAINED_WITH

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent
    from parl_agents.agents.fixed import Fixed

LOAD_KEYWORDS = ("best", "device", "algorithm", "model", "fixed_agents")
"""The keywords of an evaluation that apply to a run's folder alone."""


@dataclass(frozen=True)
class Run:
    """A run that has ended, as `train` and `resume` return it."""

    dir: Path
    """The run's folder, as an absolute path."""
    agent: LearningAgent
    """The trained agent."""
    summary: dict[str, Any]
    """The content of `summary.json`, such as `steps`, `mean_return` and `status`."""


def load(
    run: Folder | Run,
    *,
    best: bool = False,
    device: str | None = None,
    algorithm: type | None = None,
    model: Any = None,
    fixed_agents: Scripts = None,
    trust: bool = False,
) -> LearningAgent:
    """Load the agent of a stored run. No environment is made.

    Args:
        run: A run, its folder, or a checkpoint within that.
        best: Load the best checkpoint in place of the latest.
        device: The device, by default the run's. It becomes Paddle's current one.
        algorithm: The algorithm's class, if the run cannot import it by name.
        model: The model's class or function, if the run cannot import it by name.
        fixed_agents: Roles that replace those which the named agents had, whether they learned or not.
        trust: Allow code that someone else's run names, such as its model. A run that you made on this
            machine does not need this, nor does code that you pass again.

    Returns:
        The agent, in evaluation mode.

    Raises:
        InputError: The folder holds no run, or it names untrusted code, which the message shows.

    Example:
        ```py
        agent = pa.load("runs/cartpole", best=True)
        actions = agent.predict(observations)
        ```
    """
    stored = StoredRun(run.dir if isinstance(run, Run) else run)
    config, checkpoint = stored.policy(best, algorithm, trust)
    factory = AgentFactory.from_description(checkpoint.state, config, model, fixed_agents)
    weights = checkpoint.arrays["weights"]
    if fixed_agents:
        factory, weights = opponents.substituted(factory, weights, fixed_agents)
    from parl_agents.backend.tensors import choose_device  # It loads Paddle.

    try:
        choose_device(RunSettings.parse({"device": device or config.run.device}).device, factory.models)
    except InputError:
        if device or config.run.device == "auto":
            raise
        warnings.warn(
            f"{stored.folder.path} has device={config.run.device}, which is not here, so it loads on "
            "Paddle's current device.",
            stacklevel=2,
        )
    with streams_preserved():  # New layers draw their first weights.
        agent = factory()
    agent.set_weights(weights)
    agent.eval()
    return agent


def evaluate(
    run: Folder | Run | LearningAgent | Callable[..., Any],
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
    opponent: Any = None,
    trust: bool = False,
    **settings: Any,
) -> Evaluation:
    """Play whole episodes with a policy, and return their returns and metrics.

    The global random streams and Paddle's current device stay as they were, so a callback may call this.

    Args:
        run: A run or its folder, an agent, `"random"`, or a function from one observation to one action, or
            its `module:name`. A function gets the mask if it has a parameter `action_mask`. It plays one
            episode after another, and its method `reset`, if it has one, is called before each.
        episodes: The number of episodes, for each task.
        seed: The seed from which each episode's own is derived.
        best: As in `load`.
        stochastic: Sample the actions. By default the policy is greedy.
        device: As in `load`.
        algorithm: As in `load`.
        env: The environment, by default the run's. A function and `"random"` need one.
        env_kwargs: Keywords for the environment. These, and what `env` has set, win over the run's own
            `env_kwargs` and `eval_env_kwargs`.
        model: As in `load`.
        fixed_agents: As in `load`.
        opponent: In a turn-based game, the policy takes each side in turn against this: `"random"`,
            `"self"`, a function, an agent, or a run's folder.
        trust: As in `load`. It also holds for an opponent's run.
        **settings: Settings of the environment, such as `log_info` or `wrappers`. With `"random"`,
            `pointer=KEY` restricts the actions to the present entities of that set.

    Returns:
        The return, the length and the metrics of each episode.

    Example:
        ```py
        result = pa.evaluate("runs/cartpole", episodes=20)
        print(result.mean_return, result.std_return)
        ```
    """
    if hasattr(episodes, "step"):
        raise InputError("The second argument of evaluate is episodes. Pass the environment as env=.")
    s = EvaluationSettings.parse({"episodes": episodes, "seed": seed})
    env = lent(env, env_seeds(s.seed, Stream.EVALUATION, s.episodes))
    settings |= dict(zip(LOAD_KEYWORDS, (best, device, algorithm, model, fixed_agents), strict=True))
    with open_evaluator(run, env, env_kwargs, opponent, trust, s.seed, stochastic, **settings) as evaluator:
        return evaluator.evaluate(s.episodes, s.seed, greedy=not stochastic)


def resolve_policy(policy: Any) -> Any:
    """Return the function that a `module:name` names, or the folder of a `Run`. All else stays as it is."""
    if isinstance(policy, str) and re.fullmatch(r"[\w.]+:[\w.]+", policy) and not os.path.exists(policy):
        if not callable(function := resolve(policy)):
            raise InputError(f"{policy} must be a function, not a {type(function).__name__}.")
        return function
    return policy.dir if isinstance(policy, Run) else policy


def is_rule(policy: Any) -> bool:
    """Tell whether a result of `resolve_policy` is a function or `random`, rather than a run or an agent."""
    return callable(policy) or (isinstance(policy, str) and policy == RANDOM)


@contextlib.contextmanager
def open_evaluator(
    run: Any,
    /,
    env: Any = None,
    env_kwargs: Any = None,
    opponent: Any = None,
    trust: bool = False,
    seed: int = 0,
    stochastic: bool = False,
    **settings: Any,
) -> Iterator[Evaluator]:
    """Yield a policy with its environment and opponents. The arguments are those of `evaluate`.

    Within the block, the agent's device is Paddle's current one.
    """
    loading = {name: value for name in LOAD_KEYWORDS if (value := settings.pop(name, None))}
    pointer = settings.pop("pointer", None) if is_rule(run := resolve_policy(run)) else None
    if "deterministic" in settings:
        raise InputError("There is no keyword deterministic. A policy is greedy unless stochastic=True.")
    if odd := sorted(settings.keys() - EnvSettings.model_fields.keys()):
        raise unknown("setting of an evaluation:", odd[0], ["env", "opponent", *EnvSettings.model_fields])
    if is_rule(run):
        if loading:
            raise InputError(
                f"{', '.join(loading)}: that is for a run's folder, not a function or random. Leave it out."
            )
        if stochastic and callable(run):
            raise InputError("stochastic is for a run's policy. A function has to add its own noise.")
        if env is None:
            raise InputError("A function or random play has no environment. Give one, as env= or as ENV.")
        environment = _environment(None, env, env_kwargs, settings)
        _check_keywords(environment, opponent, settings, seed)
        environment.action_space.seed(seed)  # A function may sample from it.
        others = _opponents_of_rule(environment, opponent, seed, trust)
        yield Evaluator(_stand_in(environment, run, seed, pointer), environment, 1, others)
        return
    stored = StoredRun(run) if isinstance(run, (str, os.PathLike)) else None
    config = stored.config(loading.get("algorithm"), trust) if stored else _config_of(run, loading, trust)
    substitutes = loading.get("fixed_agents", ())
    if config:  # Who else plays is checked before anything is made.
        replaced = [f"fixed_agents.{name}" for name in substitutes]
        replaced += [] if opponent is None else ["eval_opponent"]
        config.trust.without(*replaced).check("fixed_agents", "eval_opponent")
    given = Given() if stored else TRAINED_WITH.get(run, Given())
    if config and config.env == NOT_IMPORTABLE and env is None and given.env is not None:
        own = config.environment  # As in training, these win over a partial's.
        env, env_kwargs = given.env, own.env_kwargs | own.eval_env_kwargs | dict(env_kwargs or {})
    environment = _environment(config, env, env_kwargs, settings)
    _check_keywords(environment, opponent, settings, seed)

    from parl_agents.backend.tensors import device_kept  # It loads Paddle.

    with device_kept():
        agent = load(stored.folder.root, trust=trust, **loading) if stored else run
        check_spaces(spaces_on(agent, environment), environment)
        _check_masks(agent, environment)
        others = {}
        if config and config.team and environment.is_turn_based:
            needs_no_other = agent.fixed.keys() <= set(map(str, substitutes)) and len(agent.policy_of) < 2
            if opponent is None and not needs_no_other:
                opponent = given.eval_opponent if callable(given.eval_opponent) else config.team.eval_opponent
            others = opponents.of(agent, environment, opponent, substitutes, trust)
        yield Evaluator(agent, environment, config.actors.envs_per_process if config else 1, others)


def _stand_in(environment: Environment, rule: Any, seed: int, pointer: str | None = None) -> StandIn:
    if callable(rule):
        return StandIn.of_function(environment, rule)
    return StandIn.random(environment, seed, pointer)


def _check_keywords(environment: Environment, opponent: Any, settings: Mapping[str, Any], seed: int) -> None:
    if opponent is not None and not environment.is_turn_based:
        raise InputError("opponent is for turn-based games. Among agents that act at once, use fixed_agents.")
    if settings.get("cost_limits"):  # A key that the caller asks for is refused, not left out.
        with streams_preserved():
            costs.check_reported(environment, seed)


def _opponents_of_rule(environment: Environment, opponent: Any, seed: int, trust: bool) -> dict[str, Fixed]:
    """Return who moves against a function or random play, by player. The default is random play."""
    if not environment.is_turn_based or opponent == SELF:
        return {}
    if is_rule(opponent := RANDOM if opponent is None else resolve_policy(opponent)):
        return _stand_in(environment, opponent, seed + 1).fixed
    other = load(opponent, trust=trust) if isinstance(opponent, (str, os.PathLike)) else opponent
    with streams_preserved():
        return {name: opponents.in_memory(environment, name, other) for name in environment.agents}


def _check_masks(agent: LearningAgent, environment: Environment) -> None:
    unmasked = agent.policy_of.keys() - environment.masked_agents
    if any(agent.policies[agent.policy_of[name]].expects_mask for name in unmasked):
        raise InputError(
            "The agent was trained with action masks, and this environment gives none, so it would take "
            "forbidden actions. Give one as info['action_mask'], with all ones if nothing is forbidden."
        )


def _config_of(agent: Any, loading: Mapping[str, Any], trust: bool) -> Config | None:
    """Return the config of an agent in memory, or None if it comes from no run."""
    from parl_agents.agents.base import LearningAgent

    if not isinstance(agent, LearningAgent):
        raise InputError(
            "A policy is a run's folder, an agent such as a PolicyAgent or one from load, a function, or "
            f"'random', not a {type(agent).__name__}."
        )
    if loading:
        raise InputError(
            f"{', '.join(loading)}: that is for a run's folder, and this agent is in memory. Pass the folder."
        )
    if not agent.config:
        return None
    # An agent from `load` keeps the doubts about its run's environment.
    return dataclasses.replace(agent.config, trust=Trust(is_given=True)) if trust is True else agent.config


@streams_preserved()
def _environment(
    config: Config | None, env: Any, env_kwargs: Any, settings: Mapping[str, Any]
) -> Environment:
    """Make the run's environment for evaluation, with what the caller passed over the run's own settings."""
    if config is None:
        if env is None:
            raise InputError("This agent comes from no run, so pass its environment as env=.")
        own = EnvSettings.parse({"env_kwargs": env_kwargs or {}, **settings})
        return Environment(env, env_kwargs=own.eval_env_kwargs | own.env_kwargs, **settings)
    own = EnvSettings.parse(config.environment.model_dump() | dict(settings))
    own = own.model_copy(update={"env_kwargs": own.env_kwargs | own.eval_env_kwargs})
    config = dataclasses.replace(config, environment=own, trust=config.trust.without(*settings))
    environment = config.find_env(env, env_kwargs)
    applied = (env.keywords if isinstance(env, functools.partial) else {}) | environment.settings.env_kwargs
    held_out = {key: value for key, value in own.eval_env_kwargs.items() if key not in (env_kwargs or ())}
    if lost := [key for key, value in held_out.items() if repr(applied.get(key, ...)) != repr(value)]:
        raise InputError(
            f"The env that was passed sets or lacks {', '.join(lost)}, so the run's eval_env_kwargs would "
            "not apply, and the score might be of the training data. Pass one that takes them as keywords, "
            "give their values as env_kwargs, or pass eval_env_kwargs={} to take the env as it is."
        )
    return environment
