"""Agents from outside a run: opponents in an evaluation, frozen policies of earlier runs, and substitutes."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from parl_agents._references import NOT_IMPORTABLE
from parl_agents._runtime import streams_preserved
from parl_agents.config import policy_mapping
from parl_agents.envs.environment import Environment
from parl_agents.envs.observations import Views
from parl_agents.errors import InputError, unknown
from parl_agents.settings.groups import TeamSettings
from parl_agents.storage.stored_run import StoredRun
from parl_agents.training.build import AgentFactory
from parl_agents.training.evaluation import check_space

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent
    from parl_agents.agents.fixed import Fixed


_Weights = dict[str, np.ndarray]


def of(
    agent: LearningAgent,
    environment: Environment,
    given: Any,
    kept: Collection[Any] = (),
    trust: bool = False,
) -> dict[str, Fixed]:
    """Return the opponent for each player.

    `given` is an agent, or a value of `eval_opponent`. It replaces the fixed agents that are not `kept`.
    """
    if not agent.policy_of:
        raise InputError("fixed_agents leaves no side for the agent. Leave at least one player out of it.")
    fixed = agent.fixed if given is None else set(map(str, kept))
    players = [name for name in environment.agents if name not in fixed and set(agent.policy_of) != {name}]
    if given is not None and not players:
        raise InputError(
            "fixed_agents leaves no side for the opponent. Leave the opponent's player out of it."
        )
    given = policy_mapping.RANDOM if given is None else agent if given == policy_mapping.SELF else given
    with streams_preserved():
        if hasattr(given, "policy_of"):
            return {name: in_memory(environment, name, given) for name in players}
        return {name: _from_role(agent, environment, name, given, trust) for name in players}


def in_memory(environment: Environment, player: str, other: LearningAgent) -> Fixed:
    """Return the policy with which the agent `other` moves for `player`."""
    from parl_agents.agents.fixed import Frozen

    policy = other.policies[other.policy_of.get(player, next(iter(other.policies)))]
    for name in ("observation_space", "action_space"):
        theirs, ours = getattr(policy, name), getattr(environment, name)[player]
        check_space(name, theirs, ours, f"The opponent was trained for {theirs}, but {player} has {ours}.")
    return Frozen(lambda obs: obs, policy, is_wrapped=False)


def _from_role(agent: LearningAgent, environment: Environment, player: str, given: Any, trust: bool) -> Fixed:
    role = TeamSettings.parse({"eval_opponent": given}).eval_opponent
    earlier, weights = dict[str, AgentFactory](), _Weights()
    if isinstance(role, dict):
        if not os.path.isdir(folder := os.path.expanduser(role.get("run", "."))):
            raise InputError(
                f"The opponent {folder} is not a run folder, nor random, self or module:function."
            )
        earlier[player], weights = read_frozen(player, role, environment, trust)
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


def substituted(
    factory: AgentFactory, weights: _Weights, fixed_agents: policy_mapping.Scripts
) -> tuple[AgentFactory, _Weights]:
    """Return a run's factory and weights, with these roles in place of those that the agents had."""
    roles = TeamSettings.parse({"fixed_agents": policy_mapping.named(fixed_agents)}).fixed_agents
    if not factory.config.team:
        raise InputError(f"fixed_agents names {', '.join(roles)}, but this run has only one agent.")
    frozen = {name: one for name, one in factory.frozen.items() if name not in roles}
    for name, role in roles.items():
        if name not in factory.action_space.spaces:
            raise unknown("agent", name, factory.action_space.spaces)
        weights = {key: array for key, array in weights.items() if not key.startswith(f"fixed/{name}/")}
        if isinstance(role, dict):
            seen = Views(factory.observation_space, factory.config.environment).own_spaces[name]
            frozen[name], taken = _read_frozen(
                name, role, seen, factory.action_space[name], factory.config.trust.is_given
            )
            weights |= taken
        elif policy_mapping.is_script(role):
            policy_mapping.find_script(name, role, fixed_agents)
    return dataclasses.replace(factory, frozen=frozen, substitutes=roles), weights


def read_frozen(
    agent: str, role: Mapping[Any, str], environment: Environment, trust: bool = False
) -> tuple[AgentFactory, _Weights]:
    """Return the factory of a frozen policy, and its weights under their names in the new run."""
    return _read_frozen(agent, role, environment.source_space[agent], environment.action_space[agent], trust)


def _read_frozen(
    agent: str, role: Mapping[Any, str], observation_space: Any, action_space: Any, trust: bool
) -> tuple[AgentFactory, _Weights]:
    if "run" not in role:
        raise InputError(f"The frozen agent {agent} needs a run: {{run: DIR}}.")
    run = StoredRun(role["run"])
    folder, (config, checkpoint) = run.folder, run.policy(trust=trust)
    factory, prefix = AgentFactory.from_description(checkpoint.state, config), ""
    seen = factory.observation_space
    if config.team:
        if config.environment.observe_others:
            raise InputError(
                f"{folder.path} was trained with observe_others, so its agents cannot be frozen."
            )
        policy_of = policy_mapping.assign(config.team, factory.observation_space, factory.action_space)
        takes_any = factory.takes_turns and agent not in policy_of  # It learned only the other side.
        if (source := role.get("agent", next(iter(policy_of)) if takes_any else agent)) not in policy_of:
            raise unknown(f"learning agent of {folder.path}:", source, policy_of)
        seen = Views(factory.observation_space, config.environment).own_spaces[source]
        factory, prefix = factory.of_member(source), f"policy/{policy_of[source]}/"
    for name, theirs, ours in (
        ("observation_space", seen, observation_space),
        ("action_space", factory.action_space, action_space),
    ):
        both = f"The policy in {folder.path} was trained for {theirs}, but {agent} has {ours}."
        check_space(name, theirs, ours, both)
    weights = checkpoint.arrays["weights"]
    return factory, {
        f"fixed/{agent}/{key[len(prefix) :]}": weights[key] for key in weights if key.startswith(prefix)
    }
