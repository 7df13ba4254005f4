"""What a run asks of a family of algorithms."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from parl_agents import schedules
from parl_agents._references import resolved
from parl_agents.actors import hosts
from parl_agents.actors.base import Actors, Source
from parl_agents.actors.collector import ActorSpec, Collector
from parl_agents.actors.pool import ActorPool
from parl_agents.config import env_counts, recipes
from parl_agents.config.config import Config
from parl_agents.config.recipes import Recipe
from parl_agents.data.dataset import Dataset
from parl_agents.envs.spec import EnvironmentSpec
from parl_agents.errors import InputError
from parl_agents.families.memory_check import Footprint
from parl_agents.settings.groups import ActorSettings, RunSettings
from parl_agents.storage.checkpoints import Checkpoint
from parl_agents.storage.run_folder import RunFolder
from parl_agents.workers.links import Host

if TYPE_CHECKING:
    from parl_agents.agents import ActingAgent, TeamAgent
    from parl_agents.agents.base import LearningAgent
    from parl_agents.agents.team import Roster


class Family:
    """Wires the algorithms of one kind into a run, as a builder does in Acme (Hoffman et al., 2020).

    An algorithm names its family in the class attribute `family`. A family has no state, and overrides only
    the methods in which it differs. By default, actors collect rollouts of a fixed length.
    """

    recipe: ClassVar[str] = "_shared"
    """The recipe of an algorithm that has no built-in ancestor."""
    agent_class: ClassVar[type | str] = "parl_agents.agents:ActingAgent"
    """The agent of each policy, or its `module:name`, unless the algorithm has an `agent_class`."""
    needs_environment: ClassVar[bool] = True
    """False if it learns from a dataset alone. It then defines `read_spaces`."""
    takes_constraints: ClassVar[bool] = False
    """True if some of its algorithms can train under `cost_limits`."""

    # The settings. These methods are called before Paddle loads.

    def objection(self, recipe: Recipe, environment: EnvironmentSpec) -> str | None:
        """Return why the algorithm of `recipe` cannot learn in this environment, or None if it can."""
        space, settings = environment.action_space, recipe.settings_class
        each = list(space.values()) if environment.agents else [space]
        if odd := [part for part in each if not settings.takes(part)]:
            return f"{recipe.name} needs {settings.action_kind}, not {odd[0]}"
        if environment.tasks and not self.learns_tasks(recipe):
            return f"{recipe.name} learns one task, and cannot take a list of {len(environment.tasks)}"
        network = recipe.model_settings
        if environment.settings.central_critic and network and "critic_only" not in network.model_fields:
            return f"{recipe.name} has no separate critic, so it cannot have a central one"
        if environment.settings.cost_limits and not self.takes_constraints:
            return f"{recipe.name} cannot keep cost_limits"
        return None

    def learns_tasks(self, recipe: Recipe) -> bool:
        """Return whether the algorithm of `recipe` can train one policy on several tasks."""
        return False

    def defaults(
        self, recipe: Recipe, tuned: Mapping[str, Any], given: Mapping[str, Any], environment: EnvironmentSpec
    ) -> dict[str, Any]:
        """Adapt the recipe's `tuned` settings to the environment, and to those that the user has `given`."""
        adapted = dict(tuned) | env_counts.from_environment(environment, tuned, given)
        if tuned.get("final_gamma"):
            is_constant = "gamma" in (*given, *recipe.own) or environment.settings.cost_limits
            adapted["final_gamma"] = None if is_constant else _final_gamma(recipe, tuned, given)
        return adapted | env_counts.for_tasks(environment, adapted, given)

    def resumed(self, config: Config, changes: Mapping[str, Any], flat: dict[str, Any]) -> dict[str, Any]:
        """Adapt a resumed run's settings `flat`, which are those of `config` with the user's `changes`."""
        flat = env_counts.fitted(flat, changes)
        if "num_envs" not in changes and flat["num_envs"] != config.actors.num_envs:
            warnings.warn(f"num_envs rises to {flat['num_envs']}, so that each actor has one.", stacklevel=5)
        return flat

    def check(self, config: Config, environment: EnvironmentSpec) -> None:
        """Refuse settings that the family cannot serve, in a new run or a resumed one."""

    def check_start(self, config: Config, environment: Any, checkpoint: Checkpoint | None) -> None:
        """Make the last checks, which may play the environment or read a resumed run's `checkpoint`."""

    def check_edits(self, edited: Collection[str], folder: RunFolder) -> None:
        """Refuse to resume if the run in `folder` cannot honour the settings that were `edited` there."""

    def best_by(self, config: Config) -> str | None:
        """Return the default of the setting `best_by`, or None for the return."""
        return None

    def memory_needs(self, footprint: Footprint) -> dict[str, int]:
        """Return the bytes that the family needs beside the actors and the networks, by what they are for."""
        return {}

    def least_rollout_steps(self, config: Config) -> int:
        """Return the steps that a rollout is sure to have, for the estimate of memory."""
        return config.actors.rollout_steps

    # Stored data.

    def read_spaces(self, recipe: Recipe, dataset: Any) -> tuple[Any, tuple[Any, Any]]:
        """For a run without an environment, return the dataset as it was read, and its two spaces."""
        raise InputError(
            f"No env was given. Only these do without one, on a dataset: {offline_algorithms()}."
        )

    def open_dataset(
        self, source: Any, config: Config, environment: EnvironmentSpec, checkpoint: Checkpoint | None
    ) -> Dataset | None:
        """Open the run's `dataset`, which is `source`, or return None if it has none."""
        if source is None:
            return None
        raise InputError(
            f"{config.algorithm} cannot learn from a dataset. These can: {offline_algorithms()}. "
            f"Train bc on it, and then {config.algorithm} with init_from set to that run."
        )

    def take_dataset(self, agent: LearningAgent, dataset: Dataset) -> None:
        """Give the agent what it needs of the dataset before its first update."""

    def settings_from_offline(
        self, recipe: Recipe, source: Path, stored: Mapping[str, Any], weights: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return the settings that `init_from` takes from an offline run, beside those of its network."""
        return {}

    def weights_from_offline(self, config: Config, weights: dict[str, Any]) -> dict[str, Any]:
        """Convert an offline run's weights for this family's agent, for `init_from`."""
        return weights

    def checkpoint_state(self, config: Config) -> dict[str, Any]:
        """Return JSON values that each checkpoint is to keep."""
        return {}

    # The agents.

    def make_algorithm(self, config: Config, model: Any) -> Any:
        """Make the algorithm by which one policy acts."""
        return config.recipe.algorithm(model, **dict(config.learner))

    def make_policy(
        self, config: Config, model: Any, observation_space: Any, action_space: Any
    ) -> ActingAgent:
        """Make the agent of one policy."""
        algorithm = self.make_algorithm(config, model)
        kind = resolved(algorithm.agent_class or self.agent_class)
        return kind(algorithm, observation_space, action_space, **self.agent_keywords(config))

    def agent_keywords(self, config: Config) -> dict[str, Any]:
        """Return the keywords of the agent's constructor."""
        return dict(config.agent)

    def make_team(self, config: Config, roster: Roster) -> TeamAgent:
        """Make the agent of an environment with several agents that act at the same time."""
        from parl_agents.agents import TeamAgent

        return TeamAgent(roster)

    def evaluated(self, config: Config, agent: LearningAgent, costs: Mapping[str, float]) -> None:
        """React to a periodic evaluation, in which the greedy policy had these `costs`, if any."""

    # The source of experience.

    def make_source(self, agent: LearningAgent, run: SourceSpec) -> Source:
        """Make what the training loop takes its experience from."""
        settings = run.config.actors.model_dump()
        return hosts.start_actors(agent, run.make_agent, run.environment, seed=run.seed, **settings)

    def check_actors(self, agent: LearningAgent, settings: ActorSettings) -> None:
        """Refuse settings of the actors with which this agent cannot learn."""
        if settings.data_parallel:
            raise InputError(
                "data_parallel is for synchronous on-policy gradients, as in PPO, IMPALA and A2C."
            )

    def collector(self, agent: LearningAgent) -> type[Collector]:
        """Return the class that steps an actor's environments."""
        return Collector

    def make_actors(
        self, agent: LearningAgent, specs: Sequence[ActorSpec], host: Host | None, settings: ActorSettings
    ) -> Actors:
        """Start an actor for each spec on `host`, or without a host the only one in this process."""
        if host is None:
            return hosts.InProcess(agent, specs[0])
        return ActorPool(host, specs, len(specs), settings)


class SourceSpec(NamedTuple):
    """What a family is given to make a run's source of experience."""

    config: Config
    """The settings of the run."""
    environment: Any
    """An `Environment`, or only its spec if the run has none."""
    make_agent: Callable[[], LearningAgent]
    """Makes an agent like the learner's, in any process."""
    dataset: Dataset | None
    """What `open_dataset` returned."""
    steps: int
    """The steps that a resumed run has behind it."""
    seed: int
    """It differs with `steps`, so that a resumed run does not play the first episodes again."""


def offline_algorithms() -> str:
    """Return the names of the built-in algorithms that can do without an environment, for a message."""
    return ", ".join(name for name in recipes.algorithms() if not recipes.of(name).family.needs_environment)


def _final_gamma(recipe: Recipe, tuned: Mapping[str, Any], given: Mapping[str, Any]) -> float:
    """Return the recipe's `final_gamma`, lowered for a run that is shorter than `steps_to_final_gamma`."""
    steps = RunSettings.parse({"steps": given.get("steps", tuned["steps"])}).steps
    progress = steps / recipe.settings_class.steps_to_final_gamma
    return round(schedules.discount(tuned["gamma"], tuned["final_gamma"], progress), 4)
