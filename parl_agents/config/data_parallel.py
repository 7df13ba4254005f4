"""A recipe for one learner, adapted to a group of them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from parl_agents.settings.groups import ActorSettings


def adapted(recipe: Mapping[str, Any], given: Mapping[str, Any], grows: bool) -> dict[str, Any]:
    """What changes in `recipe` if the user's settings have `data_parallel`. The batch `grows` if it can.

    For N members the batch grows by k = min(N, √(2N)), as a larger one makes less of each step. The rate
    grows by √k, which keeps Adam's noise (Hilton et al., 2022), and so does the number of steps.
    """
    wanted = {"data_parallel": given.get("data_parallel", False), "num_envs": 10**9}
    s = ActorSettings.parse(wanted | {"actors": given.get("actors", max(2, recipe.get("actors", 0)))})
    if not s.data_parallel:
        return {}
    changed: dict[str, Any] = {"actors": s.actors, "overlap": False}
    if s.actors < 2 or "num_envs" in given or not grows:
        return changed
    usual = ActorSettings.parse({key: recipe[key] for key in recipe.keys() & {"num_envs"}}).num_envs
    changed["num_envs"] = s.actors * math.ceil(usual * min(s.actors, math.sqrt(2 * s.actors)) / s.actors)
    k = changed["num_envs"] / usual
    factors = {"steps": math.sqrt(k)}
    if "minibatch_size" not in given:
        factors |= {"minibatch_size": k, "learning_rate": math.sqrt(k)}
    scaled = {key: recipe[key] * factor for key, factor in factors.items() if recipe.get(key)}
    return changed | {key: value if key == "learning_rate" else round(value) for key, value in scaled.items()}
