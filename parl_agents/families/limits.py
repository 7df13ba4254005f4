"""The part of a family that trains under `cost_limits`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from parl_agents._references import resolve
from parl_agents._runtime import streams_preserved
from parl_agents._signals import exit_as_error
from parl_agents.config import env_counts
from parl_agents.config.config import Config, part_of
from parl_agents.config.recipes import Recipe
from parl_agents.envs.costs import check_reported
from parl_agents.envs.spec import EnvironmentSpec
from parl_agents.errors import InputError
from parl_agents.families.base import Family
from parl_agents.settings.groups import RunSettings
from parl_agents.storage.checkpoints import Checkpoint

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent

_MODULE = "parl_agents.algorithms.lagrangian"
_VARIANTS = {"ppo": "LagrangianPPO", "sac": "LagrangianSAC"}
_EXCLUDED = {
    "data_parallel": "whose workers would each steer multipliers of their own",
    "popart": "which leaves the rewards no fixed unit to weigh the costs against",
    "hindsight": "as the costs of another goal are not known",
}
_ENVS = 8
_EPISODES, _FEWEST_EVALUATIONS, _MOST_EVALUATIONS = 20, 10, 40


class ConstrainedFamily(Family):
    """A family that answers `cost_limits` with the Lagrangian variant of its algorithm, and evaluations."""

    takes_constraints = True

    def objection(self, recipe: Recipe, environment: EnvironmentSpec) -> str | None:
        if (reason := super().objection(recipe, environment)) or not environment.settings.cost_limits:
            return reason
        if recipe.ancestor not in _VARIANTS:
            return f"{recipe.name} cannot keep cost_limits"
        if recipe.name in _VARIANTS or issubclass(recipe.algorithm, resolve(f"{_MODULE}:Lagrangian")):
            return None
        base = f"{_MODULE}.{_VARIANTS[recipe.ancestor]}"
        return f"{recipe.name} cannot keep cost_limits unless it derives from {base}"

    def defaults(
        self, recipe: Recipe, tuned: Mapping[str, Any], given: Mapping[str, Any], environment: EnvironmentSpec
    ) -> dict[str, Any]:
        adapted = super().defaults(recipe, tuned, given, environment)
        if not environment.settings.cost_limits:
            return adapted
        fewer = {} if environment.is_vector else _fewer_envs(adapted, given)
        return adapted | fewer | _evaluations({**adapted, **given}, environment)

    def check_start(self, config: Config, environment: Any, checkpoint: Checkpoint | None) -> None:
        keys, flat = list(config.environment.cost_limits), config.flat()
        if checkpoint and keys != (had := checkpoint.state.get("cost_keys", [])):
            raise InputError(
                f"The run has cost_limits on {', '.join(had) or 'nothing'}, and only their values can change "
                "within it. For other keys, begin a new run with init_from set to this one."
            )
        for name, reason in _EXCLUDED.items():
            if keys and flat.get(name):
                raise InputError(f"cost_limits cannot go with {name}, {reason}. Set {name}=false.")
        if keys and not checkpoint:
            with streams_preserved(), exit_as_error():
                check_reported(environment, config.run.seed)

    def checkpoint_state(self, config: Config) -> dict[str, Any]:
        return {"cost_keys": list(config.environment.cost_limits)}

    def make_algorithm(self, config: Config, model: Any) -> Any:
        if config.environment.cost_limits and config.algorithm in _VARIANTS:
            return resolve(f"{_MODULE}:{_VARIANTS[config.algorithm]}")(model, **dict(config.learner))
        return super().make_algorithm(config, model)

    def agent_keywords(self, config: Config) -> dict[str, Any]:
        keywords = super().agent_keywords(config)
        if limits := config.environment.cost_limits:
            network = None if config.has_own_model else config.network
            keywords |= {"cost_limits": limits, "network": network, "num_envs": config.actors.num_envs}
        return keywords

    def evaluated(self, config: Config, agent: LearningAgent, costs: Mapping[str, float]) -> None:
        """Correct the multipliers, unless the evaluation was in another environment than training is."""
        if costs and not config.environment.eval_env_kwargs:
            [policy] = agent.policies.values()
            policy.correct_multipliers(costs)


def _fewer_envs(tuned: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Collect as many steps from fewer environments. Episodes then end sooner, and tell their costs."""
    count = max(_ENVS, env_counts.count({**tuned, **given}, "actors"))
    if given.keys() & {"num_envs", "rollout_steps", "preset"} or tuned.get("num_envs", 0) <= count:
        return {}
    return {"num_envs": count, "rollout_steps": tuned["rollout_steps"] * tuned["num_envs"] // count}


def _evaluations(settings: Mapping[str, Any], environment: EnvironmentSpec) -> dict[str, Any]:
    """Return the evaluations by which a run with these `settings` measures the greedy policy's costs.

    They take at most half as many steps as training does, unless the run is too short for that.
    """
    try:
        env_counts.check_sharing(environment, 0, eval_every=1)
    except InputError:
        return {}
    s = RunSettings.parse({"eval_episodes": _EPISODES} | part_of(settings, RunSettings))
    affordable = max(s.steps // _MOST_EVALUATIONS, 2 * s.eval_episodes * (environment.time_limit or 0))
    every = max(1, min(affordable, s.steps // _FEWEST_EVALUATIONS))
    return {"eval_every": every, "eval_episodes": s.eval_episodes}
