"""How many parallel environments a run has, and over how many actors."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

from parl_agents.envs.lookup import EVALUATION
from parl_agents.envs.spec import EnvironmentSpec
from parl_agents.errors import InputError
from parl_agents.settings.groups import ActorSettings, RunSettings

_SHORTEST_ROLLOUT = 8


def fitted(settings: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
    """If the user has `given` only one of `actors` and `num_envs`, adapt the other so that they fit."""
    flat = dict(settings)
    if flat.get("cluster") and "actors" not in given:
        flat["actors"] = flat.get("actors") or 1
    num_envs, actors = count(flat, "num_envs"), count(flat, "actors")
    if "num_envs" not in given:
        flat["num_envs"] = max(num_envs, actors)
    elif "actors" not in given:
        flat["actors"] = min(num_envs, actors)
    return flat


def from_environment(
    environment: EnvironmentSpec, recipe: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the settings that a vector environment or an instance decides in the recipe's place.

    Rollouts get the length at which an update has as many steps as before, unless the model is recurrent.
    """
    if not (environment.is_vector or environment.is_instance):
        return {}
    size = environment.own_copies or count(recipe, "num_envs")
    asked = count({"num_envs": size, **given}, "num_envs")
    if "num_envs" in environment.settings.env_kwargs and asked != size:
        raise InputError(
            f"env_kwargs has num_envs={size}, but the setting is num_envs={asked}. Give only one."
        )
    chosen: dict[str, Any] = {"num_envs": size, "stagger_episodes": False}
    if environment.most_copies:
        batches = 1 if environment.is_instance else max(1, asked // size)
        chosen["actors"] = batches if batches > 1 or given.get("cluster") else 0
        if not environment.is_instance:
            chosen["num_envs"] *= max(1, count({**chosen, **given}, "actors"))
    if "memory" not in given:
        steps = count(recipe, "rollout_steps")
        even = math.ceil(steps * count(recipe, "num_envs") / count({**chosen, **given}, "num_envs"))
        chosen["rollout_steps"] = max(even, min(steps, _SHORTEST_ROLLOUT))
    return chosen


def for_tasks(
    environment: EnvironmentSpec, recipe: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the recipe's `num_envs`, rounded up to equal shares for the tasks, and its `steps` for each."""
    if not (tasks := len(environment.tasks)):
        return {}
    least = 1 if environment.is_instance else max(count(recipe, "num_envs"), count(given, "actors"))
    steps = RunSettings.parse({"steps": recipe["steps"]} if "steps" in recipe else {}).steps
    return {"num_envs": tasks * math.ceil(least / tasks), "steps": tasks * steps}


def for_whole_episodes(environment: EnvironmentSpec, recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `rollout_steps` at which a rollout holds a whole episode, by its declared time limit."""
    return {"rollout_steps": max(count(recipe, "rollout_steps"), environment.time_limit or 0)}


def check(flat: Mapping[str, Any], environment: EnvironmentSpec) -> None:
    """Refuse a `num_envs` or `actors` that the environment cannot serve."""
    size, num_envs, actors = environment.most_copies, count(flat, "num_envs"), count(flat, "actors")
    if environment.is_vector and environment.settings.stagger_episodes:
        raise InputError(
            "stagger_episodes pauses single environments, which a vector environment cannot do. Leave it out."
        )
    if (tasks := len(environment.tasks)) and num_envs % tasks:
        raise InputError(
            f"num_envs={num_envs} cannot be shared equally among {tasks} tasks. "
            f"Give a multiple of {tasks}, such as {tasks * math.ceil(num_envs / tasks)}."
        )
    if environment.is_instance:
        what = f"a vector environment of {size}" if environment.is_vector else "one environment"
        what = f"one environment of each of {tasks} tasks" if tasks else what
        remedy = "Pass a callable that makes a new environment each time, or leave that setting out."
        if actors > 1:
            raise InputError(
                f"The instance that was passed is {what}, and cannot be split over actors={actors}. {remedy}"
            )
        if num_envs != size:
            raise InputError(f"The instance that was passed is {what}, not num_envs={num_envs}. {remedy}")
    elif size and num_envs != size * max(1, actors):
        raise InputError(
            f"The callable makes vector environments of size {size}, which cannot be split or joined into "
            f"num_envs={num_envs} over actors={actors}. Each actor makes one, so set num_envs="
            f"{size * max(1, actors)}. Or give the callable a parameter num_envs."
        )


def check_sharing(environment: EnvironmentSpec, actors: int, eval_every: int | None) -> None:
    """Refuse an environment that cannot be duplicated, if workers or evaluations need one of their own."""
    if actors and environment.is_instance:
        environment.check_duplicate(f"actors={actors}")
    elif eval_every and not actors:
        environment.check_duplicate(EVALUATION)


def count(flat: Mapping[str, Any], name: str) -> int:
    """Return one of the actors' settings as a number, however the user wrote it."""
    others = {"num_envs": 10**9} if name == "actors" else {}
    return getattr(ActorSettings.parse(others | ({name: flat[name]} if name in flat else {})), name)
