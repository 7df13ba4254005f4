"""Who moves against an agent when it is evaluated on a turn-based game."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from parl_agents._references import NOT_IMPORTABLE
from parl_agents._runtime import streams_preserved
from parl_agents.config import policy_mapping
from parl_agents.envs.environment import Environment
from parl_agents.errors import InputError
from parl_agents.settings.groups import TeamSettings
from parl_agents.training import frozen, space_check
from parl_agents.training.build import AgentFactory

if TYPE_CHECKING:
    from parl_agents.agents.fixed import Fixed
    from parl_agents.agents.interface import LearningAgent


def of(
    agent: LearningAgent,
    environment: Environment,
    given: Any,
    kept: Collection[Any] = (),
    trust: bool = False,
) -> dict[str, Fixed]:
    """By player. `given` is an agent, or as for `eval_opponent`. It replaces fixed agents not `kept`."""
    if not agent.policy_of:
        raise InputError("fixed_agents leaves no side for the agent.")
    fixed = agent.fixed if given is None else set(map(str, kept))
    players = [name for name in environment.agents if name not in fixed and set(agent.policy_of) != {name}]
    if given is not None and not players:
        raise InputError("fixed_agents leaves no side for the opponent.")
    given = policy_mapping.RANDOM if given is None else agent if given == policy_mapping.SELF else given
    with streams_preserved():
        if hasattr(given, "policy_of"):
            return {name: _in_memory(environment, name, given) for name in players}
        return {name: _from_role(agent, environment, name, given, trust) for name in players}


def _in_memory(environment: Environment, player: str, other: LearningAgent) -> Fixed:
    from parl_agents.agents.fixed import Frozen

    policy = other.policies[other.policy_of.get(player, next(iter(other.policies)))]
    for name in ("observation_space", "action_space"):
        theirs, ours = getattr(policy, name), getattr(environment, name)[player]
        space_check.compare(name, theirs, ours, f"The opponent is for {theirs}, but {player} has {ours}.")
    return Frozen(lambda obs: obs, policy, is_wrapped=False)


def _from_role(agent: LearningAgent, environment: Environment, player: str, given: Any, trust: bool) -> Fixed:
    role = TeamSettings.parse({"eval_opponent": given}).eval_opponent
    earlier, weights = dict[str, AgentFactory](), frozen.Weights()
    if isinstance(role, dict):
        if not os.path.isdir(folder := os.path.expanduser(role.get("run", "."))):
            raise InputError(
                f"The opponent {folder} is no run's folder, nor random, self or module:function."
            )
        earlier[player], weights = frozen.read(player, role, environment, trust)
    elif role == NOT_IMPORTABLE and not callable(given):
        raise InputError(
            "This run's eval_opponent cannot be imported by name. Pass it again: as opponent= to evaluate, "
            "and as eval_opponent= to resume."
        )
    elif role and policy_mapping.is_script(role):
        policy_mapping.find_script(player, role, {player: given})
    both = environment.observation_space, environment.action_space
    opponent = AgentFactory(agent.config, None, *both, earlier, {player: given}).fixed(player, role)
    opponent.set_weights({key.removeprefix(f"fixed/{player}/"): array for key, array in weights.items()})
    return opponent
