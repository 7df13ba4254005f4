"""Refuses settings that are sure not to fit in memory. The estimate is low rather than high."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from typing import Any

from parl_agents import _cgroups
from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.config import policy_mapping
from parl_agents.config.config import Config
from parl_agents.data.ring_storage import row_bytes
from parl_agents.envs.environment import Environment
from parl_agents.errors import InputError

_BYTES_FOR_A_STEP, _BYTES_FOR_AN_ENV, _BYTES_FOR_A_WORKER = 40, 2_000, 200e6
_BYTES_FOR_A_WEIGHT = 20
"""Itself, two gradients and two moments."""


def check(config: Config, environment: Environment) -> None:
    s = config.actors
    parts = nests.leaves(spaces.as_nest(environment.observation_space))
    # An observation stands as it came, and once more as float32.
    step = _BYTES_FOR_A_STEP + sum(spaces.size(part) * (part.dtype.itemsize + 4) for part in parts)
    # Whole episodes are as long as they turn out, and `rollout_steps` is only their limit.
    steps = 1 if config.learner.whole_episodes else s.rollout_steps
    widths = [
        sum(spaces.width(part) for part in parts if not spaces.image_shape(part)),
        *config.network.hidden_sizes,
    ]
    weights = sum(map(math.prod, itertools.pairwise(widths)))
    weights += 3 * getattr(config.network, "memory_size", 0) ** 2
    needs = {
        f"rollouts (num_envs={s.num_envs}, rollout_steps={s.rollout_steps})": s.num_envs
        * ((steps + 1) * step + _BYTES_FOR_AN_ENV),
        f"worker processes (actors={s.actors})": 0 if s.cluster else s.actors * _BYTES_FOR_A_WORKER,
        "the network (hidden_sizes, memory_size)": weights * _BYTES_FOR_A_WEIGHT,
    }
    if config.replay:
        size = (_buffer_bytes(config, environment) + _state_bytes(config)) * config.replay.buffer_size
        needs[f"the replay buffer (buffer_size={config.replay.buffer_size:,}: {size / 1e9:,.1f} GB)"] = size
    if (total := sum(needs.values())) > (memory := available()):
        raise InputError(
            f"These settings need at least {total / 1e9:,.1f} GB, most of it for "
            f"{max(needs, key=needs.__getitem__)}, and this machine has {memory / 1e9:,.1f} GB."
        )


def _buffer_bytes(config: Config, environment: Environment) -> int:
    """For one step. Each policy has a buffer of its own."""
    both = environment.observation_space, environment.action_space
    if not config.team:
        return row_bytes(*both, environment.settings.frame_stack or 1)
    members = {policy: agent for agent, policy in policy_mapping.assign(config.team, *both).items()}
    return sum(row_bytes(both[0][agent], both[1][agent], 1) for agent in members.values())


def _state_bytes(config: Config) -> int:
    """Of the memory that is stored with each step."""
    s: Any = config.network
    if (memory := getattr(s, "memory", "none")) == "transformer":
        return 4 * s.hidden_sizes[0] * (s.memory_window - 1)
    return 0 if memory == "none" else 4 * s.memory_size * (2 if memory == "lstm" else 1)


def available() -> float:
    """Bytes of physical memory, or the limit of this process's cgroup."""
    limits = [_cgroups.memory_limit()]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits)
