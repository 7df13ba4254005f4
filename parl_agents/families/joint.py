"""The family of the algorithms that train all agents of a team as one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from parl_agents._nests import Nest
from parl_agents.actors.collector import Collector
from parl_agents.config.config import Config
from parl_agents.config.recipes import Recipe
from parl_agents.data.joint import JointView
from parl_agents.data.ring_storage import row_bytes
from parl_agents.envs.observations import Views
from parl_agents.envs.spec import EnvironmentSpec
from parl_agents.envs.vector import EnvStep
from parl_agents.families.memory_check import BYTES_FOR_A_WEIGHT, Footprint, count_weights
from parl_agents.families.replay import ReplayCollector, ReplayFamily

if TYPE_CHECKING:
    from parl_agents.agents import TeamAgent
    from parl_agents.agents.base import LearningAgent
    from parl_agents.agents.team import Roster


class JointFamily(ReplayFamily):
    """The family of QMIX, MADDPG and other `Joint` algorithms, whose policies share one replay buffer."""

    recipe = "_joint"

    def objection(self, recipe: Recipe, environment: EnvironmentSpec) -> str | None:
        if not environment.agents or environment.is_turn_based:
            return f"{recipe.name} needs several agents that act at the same time"
        return super().objection(recipe, environment)

    def memory_needs(self, footprint: Footprint) -> dict[str, int]:
        s, agents = footprint.settings, len(footprint.spaces)
        central = agents * count_weights([footprint.inputs, *s.get("critic_hidden_sizes", ())])
        if s.get("mixer") == "qmix":
            central += 2 * agents * s["mixer_size"] ** 2
        name = footprint.named("the central network", "mixer_size critic_hidden_sizes")
        return super().memory_needs(footprint) | {name: central * BYTES_FOR_A_WEIGHT}

    def row_bytes(self, footprint: Footprint) -> int:
        environment, names = footprint.environment, list(footprint.spaces)
        views = Views(environment.observation_space, environment.settings)
        team = JointView(environment.observation_space, environment.action_space, names, views)
        row = row_bytes(team.observation_space, team.action_space, 1, team.forms)
        return row + footprint.masks_and_states(names)

    def make_algorithm(self, config: Config, model: Any) -> Any:
        return config.recipe.algorithm.member(model, **dict(config.learner))

    def make_team(self, config: Config, roster: Roster) -> TeamAgent:
        from parl_agents.agents.joint import JointAgent

        return JointAgent(roster, config.recipe.algorithm, dict(config.learner))

    def collector(self, agent: LearningAgent) -> type[Collector]:
        return JointCollector


class JointCollector(ReplayCollector):
    """Also records who is present and where episodes end, by which the agents' steps are put side by side."""

    holds_back_last_steps = False

    def extras(self, state: Nest, step: EnvStep) -> dict[str, Nest]:
        return super().extras(state, step) | {"present": step.observed.present, "over": step.over}
