"""The kinds of environment by which recipes are layered."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

import gymnasium

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.envs import atari, zoo
from parl_agents.envs.native_rows import FirstCopy


def of(env: Any, observation_space: Any, action_space: Any, critic_only: Collection[str]) -> list[str]:
    """From general to particular. A team's spaces are Dicts by agent."""
    observed, acted = (nests.leaves(spaces.as_nest(space)) for space in (observation_space, action_space))
    family = type(env.simulator if isinstance(env, FirstCopy) else env.unwrapped).__module__
    boxes = [part for part in acted if isinstance(part, gymnasium.spaces.Box)]
    numbers = [part for part in observed if not spaces.image_shape(part)]
    is_team = not isinstance(env, gymnasium.Env)
    views = observation_space.values() if is_team else [observation_space]
    holds = {
        "default": True,
        "continuous": bool(boxes),
        "many-actions": (has_many := sum(map(spaces.size, boxes)) > 2),
        "high-dimensional": has_many and not is_team and sum(map(spaces.size, numbers)) > 64,
        "tabular": all(map(spaces.choices, observed)),
        "mujoco": family.startswith("gymnasium.envs.mujoco"),
        "classic": family.startswith("gymnasium.envs.classic_control"),
        "goals": spaces.has_goals(observation_space),
        "pixels": any(spaces.image_shape(part) for part in observed),
        "grid": all(_shows_grid(view, critic_only) for view in views),
        "atari": not is_team and atari.shows_screen(env),
        "multi-agent": is_team,
        "turn-based": zoo.is_turn_based(env),
    }
    holds["board"] = holds["grid"] and holds["turn-based"]
    kinds = [kind for kind, held in holds.items() if held]
    if holds["atari"]:
        return [*kinds, vars(env.unwrapped)["_game"]]
    if is_team:
        return [*kinds, re.sub(r"[-_]v\d+$", "", str(getattr(env, "metadata", {}).get("name")))]
    return [*kinds, spec.name] if (spec := env.unwrapped.spec) else kinds


def _shows_grid(space: Any, critic_only: Collection[str]) -> bool:
    """To the actor."""
    nest = spaces.as_nest(space)
    if isinstance(nest, dict):
        nest = {key: nest[key] for key in nest if key not in (*critic_only, spaces.MASK_KEY)}
    return any(map(spaces.is_grid, nests.leaves(nest)))
