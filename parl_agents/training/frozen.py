"""Takes a policy out of an earlier run, for an agent that is frozen in a new one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from parl_agents import _spaces as spaces
from parl_agents.config import policy_mapping
from parl_agents.config.config import Config
from parl_agents.envs.environment import Environment
from parl_agents.envs.views import Views
from parl_agents.errors import InputError, unknown
from parl_agents.storage.run_folder import RunFolder
from parl_agents.training.build import AgentFactory


def read(
    agent: str, role: Mapping[Any, str], environment: Environment
) -> tuple[AgentFactory, dict[str, np.ndarray]]:
    """What makes the policy, and its weights under the names that they have in the new run."""
    if "run" not in role:
        raise InputError(f"The frozen agent {agent} needs a run: {{run: DIR}}.")
    folder = RunFolder(role["run"])
    config, checkpoint = Config.read(folder), folder.checkpoints.read()
    factory, prefix = AgentFactory.from_description(checkpoint.state, config), ""
    seen = factory.observation_space
    if config.team:
        if config.environment.observe_others:
            raise InputError(
                f"{folder.path} was trained with observe_others, so its agents cannot be frozen."
            )
        policy_of = policy_mapping.assign(config.team, factory.observation_space, factory.action_space)
        if (source := role.get("agent", agent)) not in policy_of:
            raise unknown(f"learning agent of {folder.path}:", source, policy_of)
        seen = Views(factory.observation_space, config.environment).own_spaces[source]
        factory, prefix = factory.of_member(source), f"policy/{policy_of[source]}/"
    pairs = (seen, environment.source_space[agent]), (factory.action_space, environment.action_space[agent])
    for theirs, ours in pairs:
        if spaces.layout(theirs) != spaces.layout(ours):
            raise InputError(f"The policy in {folder.path} is for {theirs}, but {agent} has {ours}.")
    weights = checkpoint.arrays["weights"]
    return factory, {
        f"fixed/{agent}/{key[len(prefix) :]}": weights[key] for key in weights if key.startswith(prefix)
    }
