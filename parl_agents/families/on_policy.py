"""The family of the algorithms that learn from their latest rollouts."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from parl_agents.actors.base import Actors
from parl_agents.actors.collector import ActorSpec, Collector, EpisodeCollector
from parl_agents.actors.data_parallel import DataParallel
from parl_agents.actors.pool import ActorPool
from parl_agents.config import env_counts
from parl_agents.config.config import Config
from parl_agents.config.recipes import Recipe
from parl_agents.envs.spec import EnvironmentSpec
from parl_agents.errors import InputError
from parl_agents.families.limits import ConstrainedFamily
from parl_agents.settings.algorithms import PPOSettings, uses_bonus
from parl_agents.settings.groups import ActorSettings
from parl_agents.workers.links import Host

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent


class OnPolicyFamily(ConstrainedFamily):
    """PPO, IMPALA, A2C, A3C, REINFORCE and other subclasses of `OnPolicy`."""

    recipe = "_on_policy"
    agent_class = "parl_agents.agents:PolicyAgent"

    def learns_tasks(self, recipe: Recipe) -> bool:
        return "popart" in recipe.settings_class.model_fields

    def defaults(
        self, recipe: Recipe, tuned: Mapping[str, Any], given: Mapping[str, Any], environment: EnvironmentSpec
    ) -> dict[str, Any]:
        can_grow = not (environment.is_vector or environment.is_instance)
        adapted = super().defaults(
            recipe, {**tuned, **_for_data_parallel(tuned, given, can_grow)}, given, environment
        )
        if recipe.settings_class.whole_episodes:
            adapted |= env_counts.for_whole_episodes(environment, tuned)
        if self.learns_tasks(recipe):
            asked = {"popart": given.get("popart", bool(environment.tasks))}
            if PPOSettings.parse(asked).popart:  # It takes the place of the one scale of all rewards.
                adapted |= {"popart": True, "scale_rewards": False}
        return adapted

    def make_algorithm(self, config: Config, model: Any) -> Any:
        algorithm = super().make_algorithm(config, model)
        if config.tasks:
            algorithm.tasks = config.tasks
        return algorithm

    def least_rollout_steps(self, config: Config) -> int:
        return 1 if config.learner.whole_episodes else config.actors.rollout_steps

    def check_actors(self, agent: LearningAgent, settings: ActorSettings) -> None:
        if agent.alg.asynchronous:
            super().check_actors(agent, settings)
        if not settings.data_parallel:
            return
        if uses_bonus(agent.alg.settings):
            raise InputError(
                "intrinsic_reward needs one learner that sees all steps, and data_parallel has none. "
                "Set data_parallel=false: actors can still collect."
            )
        if settings.overlap:
            raise InputError(
                "With data_parallel the actors do the learning, so nothing overlaps. Set overlap=false."
            )
        if settings.actors and not settings.cluster and sys.platform != "linux":
            raise InputError(
                f"data_parallel needs Linux, and this is {sys.platform}. Set data_parallel=false."
            )

    def collector(self, agent: LearningAgent) -> type[Collector]:
        return EpisodeCollector if agent.alg.settings.whole_episodes else Collector

    def make_actors(
        self, agent: LearningAgent, specs: Sequence[ActorSpec], host: Host | None, settings: ActorSettings
    ) -> Actors:
        if host and settings.data_parallel:
            return DataParallel(agent, host, specs, settings)
        if host and agent.alg.asynchronous:  # Each actor's gradient is an update of its own.
            return ActorPool(host, specs, 1, settings)
        return super().make_actors(agent, specs, host, settings)


def _for_data_parallel(tuned: Mapping[str, Any], given: Mapping[str, Any], can_grow: bool) -> dict[str, Any]:
    """Return what changes in a recipe for one learner if the user's settings have `data_parallel`.

    The minibatch and the learning rate stay, so each gradient step is the one that the recipe was tuned for.
    If `num_envs` `can_grow`, it is rounded up to equal shares. Where an update has minibatches it is doubled
    first, so that each worker acts on more environments at once, and the update takes more minibatches.
    With k times the environments the policy is renewed less often, so the run gets √k times the steps.
    """
    if not ActorSettings.parse({"data_parallel": given.get("data_parallel", False)}).data_parallel:
        return {}
    actors = env_counts.count({"actors": max(2, tuned.get("actors", 0)), **given}, "actors")
    changed: dict[str, Any] = {"actors": actors, "overlap": False}
    if actors < 2 or "num_envs" in given or not can_grow:
        return changed
    usual = env_counts.count(tuned, "num_envs")
    least = 2 * usual if given.get("minibatch_size", tuned.get("minibatch_size")) else usual
    changed["num_envs"] = actors * math.ceil(least / actors)
    if "steps" in tuned:
        changed["steps"] = round(tuned["steps"] * math.sqrt(changed["num_envs"] / usual))
    return changed
