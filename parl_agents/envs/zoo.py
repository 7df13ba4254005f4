"""Recognises PettingZoo's environments. The package is needed only by those who bring one."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.envs import copies, masks, results
from parl_agents.envs.selection import Selector
from parl_agents.envs.warn_once import WarnOnce
from parl_agents.errors import InputError


def registered() -> dict[str, Callable[..., Any]]:
    """What makes each id of PettingZoo's registries, under both spellings of its version, and bare."""
    if "pettingzoo" not in sys.modules and not importlib.util.find_spec("pettingzoo"):
        return {}
    import pettingzoo

    specs = getattr(pettingzoo, "aec_registry", {}) | getattr(pettingzoo, "parallel_registry", {})
    return {
        spelling: spec.make
        for name, spec in specs.items()
        for form in (name, name.rpartition("/")[2])
        for spelling in (form, "_v".join(form.rsplit("-v", 1)))
    }


def is_parallel(env: Any) -> bool:
    return "pettingzoo" in sys.modules and isinstance(env, sys.modules["pettingzoo"].ParallelEnv)


def is_turn_based(env: Any) -> bool:
    return "pettingzoo" in sys.modules and isinstance(env, sys.modules["pettingzoo"].AECEnv)


def as_parallel(env: Any) -> Any:
    """An AEC environment in its parallel form, if it has one. Anything else stays as it is."""
    if not (is_turn_based(env) and getattr(env, "metadata", {}).get("is_parallelizable")):
        return env
    from pettingzoo.utils.conversions import aec_to_parallel

    return aec_to_parallel(env)


def wrapper_class(env: Any) -> type:
    """The base of the wrappers for its kind."""
    from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

    return BaseWrapper if is_turn_based(env) else BaseParallelWrapper


def wrapped(env: Any, wrapper: Any, arguments: dict[str, Any]) -> Any:
    """Apply a wrapper. One for the AEC API gets that form of a parallel environment."""
    if is_parallel(env) and isinstance(wrapper, type):
        from pettingzoo.utils import BaseWrapper, parallel_to_aec

        if issubclass(wrapper, BaseWrapper):
            return as_parallel(wrapper(parallel_to_aec(env), **arguments))
    return wrapper(env, **arguments)


def opened(env: Any) -> tuple[Any, Any]:
    """Reset an environment of either kind, and give its first observations and infos by agent."""
    if not is_turn_based(env):
        obs, infos = results.reset(env.reset, 0)
        return results.mapping(obs, "observations"), infos
    env.reset(seed=0)
    return {env.agent_selection: env.observe(env.agent_selection)}, results.mapping(env.infos, "infos")


def agent_spaces(env: Any, select: Selector) -> tuple[dict[str, Any], dict[str, Any]]:
    """The observation and action spaces, by the agents' names as text."""
    agents = getattr(env, "possible_agents", None)
    if not agents or len(set(map(str, agents))) < len(agents):
        raise InputError(
            "The environment needs possible_agents: a list of all its agents, with distinct names."
        )
    observed = dict(zip(map(str, agents), select(list(map(env.observation_space, agents))), strict=True))
    acted = {str(agent): env.action_space(agent) for agent in agents}
    for name in observed:
        spaces.check_supported(observed[name], f"{name} observation")
        spaces.check_supported(acted[name], f"{name} action")
    return observed, acted


def check_no_mask_unread(env: Any, agent: Any) -> None:
    """Refuse an environment that seems to have a mask for an agent for which none is read."""
    if copies.attribute(env, masks.METHOD) is not None:
        raise InputError(
            f"{masks.METHOD}() is not called with several agents, so forbidden actions would be taken. Put "
            "each agent's mask in its info or its observation, as action_mask."
        )
    masks.check_none_unread(env.observation_space(agent))
    if callable(inner := env.unwrapped.observation_space) and agent in env.unwrapped.possible_agents:
        masks.check_none_unread(inner(agent))


def state_space(env: Any, warn: WarnOnce) -> Any:
    """Of the global state, checked on an environment that was reset. None if it has none."""
    space, instead = getattr(env, "state_space", None), "so all agents' observations stand in for the state."
    if space is None:
        own = getattr(type(env.unwrapped), "state", None)
        if callable(own) and not own.__module__.startswith("pettingzoo.utils"):
            warn(f"The environment has state() but no state_space, {instead}")
        return None
    spaces.check_supported(space, "global state")
    try:
        state = env.state()
    except NotImplementedError:
        warn(f"The environment has a state_space but no state(), {instead}")
        return None
    found = state if not isinstance(spaces.as_nest(space), (dict, tuple)) else None
    if found is not None and np.shape(found) != space.shape:
        raise InputError(f"The global state has shape {np.shape(found)}, but state_space is {space}.")
    if found is None and nests.named_leaves(state, "").keys() != spaces.layout(space).keys():
        raise InputError(f"The global state does not have the parts of state_space, {space}.")
    return space
