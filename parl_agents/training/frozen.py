"""Fixed agents that come from outside a run: frozen policies of earlier runs, and substitutes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from parl_agents.config import edits, policy_mapping
from parl_agents.config.config import Config
from parl_agents.envs.environment import Environment
from parl_agents.envs.views import Views
from parl_agents.errors import InputError, unknown
from parl_agents.settings.groups import TeamSettings
from parl_agents.storage.run_folder import RunFolder
from parl_agents.training import space_check
from parl_agents.training.build import AgentFactory

Weights = dict[str, np.ndarray]


def substituted(
    factory: AgentFactory, weights: Weights, fixed_agents: policy_mapping.Scripts
) -> tuple[AgentFactory, Weights]:
    """A run's factory and weights, with these roles in place of those that the agents had."""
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
            frozen[name], taken = _read(
                name, role, seen, factory.action_space[name], factory.config.trust.is_given
            )
            weights |= taken
        elif policy_mapping.is_script(role):
            policy_mapping.find_script(name, role, fixed_agents)
    return dataclasses.replace(factory, frozen=frozen, substitutes=roles), weights


def read(
    agent: str, role: Mapping[Any, str], environment: Environment, trust: bool = False
) -> tuple[AgentFactory, Weights]:
    """What makes the policy, and its weights under the names that they have in the new run."""
    return _read(agent, role, environment.source_space[agent], environment.action_space[agent], trust)


def _read(
    agent: str, role: Mapping[Any, str], observation_space: Any, action_space: Any, trust: bool
) -> tuple[AgentFactory, Weights]:
    if "run" not in role:
        raise InputError(f"The frozen agent {agent} needs a run: {{run: DIR}}.")
    folder = RunFolder(role["run"])
    config, checkpoint = Config.read(folder, trust=trust), folder.checkpoints.read()
    edits.check_policy(config, checkpoint.state)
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
        both = f"The policy in {folder.path} is for {theirs}, but {agent} has {ours}."
        space_check.compare(name, theirs, ours, both)
    weights = checkpoint.arrays["weights"]
    return factory, {
        f"fixed/{agent}/{key[len(prefix) :]}": weights[key] for key in weights if key.startswith(prefix)
    }
