"""Which policy each of several agents follows, and which agents are fixed."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from parl_agents._references import NOT_IMPORTABLE, name_of, resolve
from parl_agents._spaces import MASK_KEY
from parl_agents.errors import InputError, unknown
from parl_agents.settings.groups import TeamSettings

INACTIVE, RANDOM, SELF = "inactive", "random", "self"
Scripts = Mapping[Any, Any] | None
"""`fixed_agents` as given in Python, where a script may be a function that has no name to import."""


def assign(settings: TeamSettings, observation_space: Any, action_space: Any) -> dict[str, str]:
    """Return the policy of each agent that learns."""
    agents, mapping = list(action_space.spaces), settings.policies
    for name in [*settings.fixed_agents, *(mapping if isinstance(mapping, dict) else ())]:
        if name not in agents:
            raise unknown("agent", name, agents)
    if not (learners := [name for name in agents if name not in settings.fixed_agents]):
        raise InputError(
            "fixed_agents names all the agents, so there is nothing to train. Leave at least one agent out "
            "of it."
        )

    def alike(one: str, other: str) -> bool:
        return all(space[one] == space[other] for space in (observation_space, action_space))

    if isinstance(mapping, dict):
        if both := sorted(mapping.keys() & settings.fixed_agents.keys()):
            raise InputError(
                f"{both[0]} is both in policies and in fixed_agents. Remove it from one of them."
            )
        if missing := [name for name in learners if name not in mapping]:
            raise InputError(
                f"policies gives no policy to {', '.join(missing)}. List every agent that learns."
            )
        policy_of = {name: mapping[name] for name in learners}
    elif mapping == "auto":
        leader = {name: next(other for other in learners if alike(name, other)) for name in learners}
        stems = {name: re.sub(r"(?<=.)_\d+$", "", name) for name in leader.values()}
        are_distinct = len(set(stems.values())) == len(stems)
        policy_of = {name: stems[leader[name]] if are_distinct else leader[name] for name in learners}
    else:
        policy_of = {name: name if mapping == "separate" else mapping for name in learners}
    for name, policy in policy_of.items():
        if not alike(name, first := next(other for other in learners if policy_of[other] == policy)):
            raise InputError(
                f"{first} and {name} cannot share the policy {policy!r}, as their spaces differ: "
                f"{observation_space[first]} to {action_space[first]}, and {observation_space[name]} to "
                f"{action_space[name]}. Set policies=auto."
            )
    return policy_of


def check_self_play(settings: TeamSettings, is_turn_based: bool) -> None:
    """Refuse the settings of self-play unless the game is turn-based."""
    names = ("opponent_pool", "pool_share", "eval_opponent")
    odd = [name for name in names if getattr(settings, name) != getattr(TeamSettings(), name)]
    if odd and not is_turn_based:
        raise InputError(
            f"{', '.join(odd)} can be used only in turn-based games, and these agents act at the same time. "
            "Leave it out."
        )


def named(fixed_agents: Any) -> Any:
    """Return `fixed_agents` as a config holds it."""
    if not isinstance(fixed_agents, Mapping):
        return fixed_agents

    def convert(role: Any) -> Any:
        if isinstance(role, Mapping) and isinstance(role.get("run"), os.PathLike):
            return {**role, "run": os.fspath(role["run"])}
        return name_of(role) if callable(role) else role

    return {agent: convert(role) for agent, role in fixed_agents.items()}


def check_unchanged(settings: TeamSettings | None, given: Scripts) -> None:
    """Refuse other roles in a resumed run. It may be given its scripts again."""
    stored = settings.fixed_agents if settings else {}
    functions = (
        {str(name) for name, role in given.items() if callable(role)} if isinstance(given, Mapping) else ()
    )
    for name, role in TeamSettings.parse({"fixed_agents": named(given or {})}).fixed_agents.items():
        if role != stored.get(name) and not (is_script(stored.get(name)) and name in functions):
            raise InputError(
                f"The role of {name!r} in fixed_agents cannot change within a run. Start a new run with "
                "init_from set to this one."
            )


def is_script(role: Any) -> bool:
    """Return whether a role, as a config holds it, names a function."""
    return isinstance(role, str) and role not in (INACTIVE, RANDOM)


def with_mask(script: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """Return a function of an observation and its mask, which `script` gets if it has a parameter for it."""
    with contextlib.suppress(ValueError):  # A compiled function may have no signature.
        if MASK_KEY in list(inspect.signature(script).parameters)[1:]:
            return lambda obs, mask: script(obs, **{MASK_KEY: mask})
    return lambda obs, _: script(obs)


def find_script(agent: str, reference: str, given: Scripts) -> Callable[[Any], Any]:
    """Return an agent's function: the one that was `given`, or else the one that `reference` names."""
    for name, role in (given or {}).items():
        if str(name) == agent and callable(role):
            return role
    if reference == NOT_IMPORTABLE:
        raise InputError(
            f"The script of {agent} cannot be imported by name. In Python, pass it again in fixed_agents=."
        )
    if ":" not in reference or not callable(script := resolve(reference)):
        raise InputError(
            f"Bad value {reference!r} for {agent} in fixed_agents: "
            f"expected {INACTIVE}, {RANDOM}, module:function or {{run: DIR}}."
        )
    return script
