"""A recipe for one learner, adapted to a group of them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from parl_agents.settings.groups import ActorSettings


def adapted(recipe: Mapping[str, Any], given: Mapping[str, Any], grows: bool) -> dict[str, Any]:
    """Return what changes in `recipe` if the user's settings have `data_parallel`.

    The minibatch and the learning rate stay, so each gradient step is the one that the recipe was tuned for.
    If `num_envs` `grows`, it is rounded up to equal shares. Where an update has minibatches it is doubled
    first, so that each worker acts on more environments at once, and the update takes more minibatches.
    With k times the environments the policy is renewed less often, so the run gets √k times the steps.
    """
    wanted = {"data_parallel": given.get("data_parallel", False), "num_envs": 10**9}
    s = ActorSettings.parse(wanted | {"actors": given.get("actors", max(2, recipe.get("actors", 0)))})
    if not s.data_parallel:
        return {}
    changed: dict[str, Any] = {"actors": s.actors, "overlap": False}
    if s.actors < 2 or "num_envs" in given or not grows:
        return changed
    usual = ActorSettings.parse({key: recipe[key] for key in recipe.keys() & {"num_envs"}}).num_envs
    least = 2 * usual if given.get("minibatch_size", recipe.get("minibatch_size")) else usual
    changed["num_envs"] = s.actors * math.ceil(least / s.actors)
    if "steps" in recipe:
        changed["steps"] = round(recipe["steps"] * math.sqrt(changed["num_envs"] / usual))
    return changed
