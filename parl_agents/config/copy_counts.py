"""How many copies of an environment a run has, and over how many actors."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

from parl_agents.envs.environment import Environment
from parl_agents.envs.instances import EVALUATION
from parl_agents.errors import InputError
from parl_agents.settings.groups import ActorSettings

_SHORTEST_ROLLOUT = 8


def fit(flat: dict[str, Any], given: Collection[str]) -> None:
    """Where the user set one of `actors` and `num_envs`, the recipe's value for the other gives way."""
    if flat.get("cluster") and "actors" not in given:
        flat["actors"] = flat.get("actors") or 1
    num_envs, actors = _count(flat, "num_envs"), _count(flat, "actors")
    if "num_envs" not in given:
        flat["num_envs"] = max(num_envs, actors)
    elif "actors" not in given:
        flat["actors"] = min(num_envs, actors)


def keep_for_each_actor(flat: dict[str, Any], each: int) -> None:
    """Where an actor plays every trial in all of its environments."""
    flat["num_envs"] = each * max(1, _count(flat, "actors"))


def from_environment(
    environment: Environment, recipe: Mapping[str, Any], given: Mapping[str, Any], keeps_rollout: bool
) -> dict[str, Any]:
    """What a vector environment or an instance sets in the recipe's place.

    Unless it `keeps_rollout`, rollouts get the length at which an update has as many steps as before.
    """
    if not (environment.is_vector or environment.is_instance):
        return {}
    size = environment.own_copies or _count(recipe, "num_envs")
    asked = _count({"num_envs": size, **given}, "num_envs")
    if "num_envs" in environment.settings.env_kwargs and asked != size:
        raise InputError(f"env_kwargs has num_envs={size}, and the setting num_envs={asked}. Give only one.")
    chosen: dict[str, Any] = {"num_envs": size, "stagger_episodes": False}
    if environment.most_copies:
        batches = 1 if environment.is_instance else max(1, asked // size)
        chosen["actors"] = batches if batches > 1 or given.get("cluster") else 0
        if not environment.is_instance:
            chosen["num_envs"] *= max(1, _count({**chosen, **given}, "actors"))
    if not keeps_rollout:
        steps = _count(recipe, "rollout_steps")
        even = math.ceil(steps * _count(recipe, "num_envs") / _count({**chosen, **given}, "num_envs"))
        chosen["rollout_steps"] = max(even, min(steps, _SHORTEST_ROLLOUT))
    return chosen


def for_whole_episodes(environment: Environment, recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Where a rollout is one whole episode, make the recipe's long enough for a declared time limit."""
    return {"rollout_steps": max(_count(recipe, "rollout_steps"), environment.time_limit or 0)}


def check(flat: Mapping[str, Any], environment: Environment) -> None:
    """Refuse settings that the environment's copies cannot serve."""
    size, num_envs, actors = environment.most_copies, _count(flat, "num_envs"), _count(flat, "actors")
    if environment.is_vector and environment.settings.stagger_episodes:
        raise InputError("stagger_episodes pauses single copies, which a vector environment cannot do.")
    if environment.is_instance:
        what = f"a vector environment of {size}" if environment.is_vector else "one copy"
        remedy = "Pass a callable that makes a new one each time, or leave that setting out."
        if actors > 1:
            raise InputError(f"The instance is {what}, and cannot be split over actors={actors}. {remedy}")
        if num_envs != size:
            raise InputError(f"The instance is {what}, not num_envs={num_envs}. {remedy}")
    elif size and num_envs != size * max(1, actors):
        raise InputError(
            f"The callable makes vector environments of {size} copies, which cannot be split or joined into "
            f"num_envs={num_envs} over actors={actors}. Each actor makes one, so set num_envs="
            f"{size * max(1, actors)}. Or give the callable a parameter num_envs."
        )


def check_sharing(environment: Environment, actors: int, eval_every: int | None) -> None:
    """Before the run starts: a worker, and evaluation beside training, need copies of their own."""
    if actors and environment.is_instance:
        environment.check_duplicate(f"actors={actors}")
    elif eval_every and not actors:
        environment.check_duplicate(EVALUATION)


def _count(flat: Mapping[str, Any], name: str) -> int:
    """One setting, read as people write it."""
    others = {"num_envs": 10**9} if name == "actors" else {}
    return getattr(ActorSettings.parse(others | ({name: flat[name]} if name in flat else {})), name)
