"""Refuses settings that are sure not to fit in memory. The estimate is low rather than high."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections.abc import Sequence
from typing import Any

from parl_agents import _cgroups
from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.config import policy_mapping
from parl_agents.config.config import Config
from parl_agents.envs.spec import EnvironmentSpec
from parl_agents.envs.vector import SOLO
from parl_agents.errors import InputError

_BYTES_FOR_A_STEP, _BYTES_FOR_AN_ENV, _BYTES_FOR_A_WORKER, BYTES_FOR_AN_EPISODE = 40, 2_000, 200_000_000, 400
BYTES_FOR_A_WEIGHT = 20
"""The weight itself, two gradients and two moments."""
_BYTES_FOR_AN_ACTIVATION = 8
"""The activation and its gradient."""


def check_memory(config: Config, environment: EnvironmentSpec) -> None:
    """Refuse a run whose parts together need more memory than this machine has."""
    footprint, s = Footprint(config, environment), config.actors
    named = footprint.named
    network = f"the network for {footprint.inputs:,} inputs and {footprint.outputs:,} outputs"
    sizes = "hidden_sizes critics quantiles memory_size memory_window latent_size"
    needs = {
        named("rollouts", "num_envs rollout_steps"): footprint.rollouts(),
        named("the recurrent states", "num_envs memory_size memory_window"): s.num_envs * footprint.state(),
        named("worker processes", "actors"): 0 if s.cluster else s.actors * _BYTES_FOR_A_WORKER,
        named(network, sizes): footprint.weights() * BYTES_FOR_A_WEIGHT,
        named("episodes", "eval_episodes"): config.run.eval_episodes * BYTES_FOR_AN_EPISODE,
    } | config.recipe.family.memory_needs(footprint)
    if (total := sum(needs.values())) > (memory := available()):
        raise InputError(
            f"These settings need at least {gigabytes(total)}, most of it for "
            f"{max(needs, key=needs.__getitem__)}, but this machine has {gigabytes(memory)}. Lower the "
            "settings behind that."
        )


class Footprint:
    """Estimates the sizes of a run's parts. A user's model counts as the default built-in one."""

    def __init__(self, config: Config, environment: EnvironmentSpec) -> None:
        self.config, self.environment, self.settings = config, environment, config.flat()
        self._network = {} if config.has_own_model else dict(config.network)
        observed, acted = environment.observation_space, environment.action_space
        policy_of = policy_mapping.assign(config.team, observed, acted) if config.team else {SOLO: SOLO}
        self.spaces = {
            name: (observed[name], acted[name]) if config.team else (observed, acted) for name in policy_of
        }
        """The observation space and the action space of each agent that learns."""
        self.leaders = list({policy: name for name, policy in policy_of.items()}.values())
        """One agent of each policy."""
        self.inputs = max(_width(pair[0]) for pair in self.spaces.values())
        self.outputs = max(_width(pair[1]) for pair in self.spaces.values())
        self._critics, self._quantiles = (self._network.get(key, 1) for key in ("critics", "quantiles"))
        self._layers = [*config.network.hidden_sizes, self.outputs * self._quantiles]

    def named(self, part: str, keys: str) -> str:
        """Name a part for the message, with the values of those of the settings `keys` that the run has."""
        values = ", ".join(f"{key}={self.settings[key]}" for key in keys.split() if key in self.settings)
        return f"{part} ({values})" if values else part

    def rollouts(self) -> int:
        """Return the bytes of the environments and their rollouts."""
        s = self.config.actors
        steps = self.config.recipe.family.least_rollout_steps(self.config)
        step = _BYTES_FOR_A_STEP + _observation_bytes(self.environment.observation_space)
        return s.num_envs * ((steps + 1) * step + _BYTES_FOR_AN_ENV)

    def weights(self) -> int:
        """Return the number of a policy's weights."""
        s, count = self._network, self._critics * count_weights([self.inputs, *self._layers])
        if (memory := s.get("memory", "none")) != "none":
            width = {"transformer": s["memory_window"], "latent": s.get("latent_size", 0) * s["memory_size"]}
            count += 3 * s["memory_size"] ** 2 + width.get(memory, 0)
        return count

    def minibatch(self, size: int, rows: int) -> int:
        """Return the bytes of a minibatch of `size` transitions, for which the networks see `rows` inputs."""
        activations = rows * self._critics * sum(self._layers) + size * self._quantiles**2
        observed, _ = self.spaces[self.leaders[0]]
        return rows * _observation_bytes(observed) + activations * _BYTES_FOR_AN_ACTIVATION

    def masks_and_states(self, agents: Sequence[str]) -> int:
        """Return the bytes of these agents' action masks and recurrent states, for one step."""
        masked = [name for name in agents if name in self.environment.masked_agents]
        return sum(spaces.options(self.spaces[name][1]) for name in masked) + len(agents) * self.state()

    def state(self) -> int:
        """Return the bytes of one agent's recurrent state."""
        s = self._network
        if (memory := s.get("memory", "none")) == "transformer":
            return 4 * s["hidden_sizes"][0] * (s["memory_window"] - 1)
        return 0 if memory == "none" else 4 * s["memory_size"] * (2 if memory == "lstm" else 1)


def _width(space: Any) -> int:
    """Return the width of the space as a flat vector, without its images."""
    return sum(
        spaces.width(part) for part in nests.leaves(spaces.as_nest(space)) if not spaces.image_shape(part)
    )


def count_weights(widths: list[int]) -> int:
    """Return the number of weights in an MLP with layers of these widths."""
    return sum(map(math.prod, itertools.pairwise(widths)))


def _observation_bytes(space: Any) -> int:
    """An observation stands as it came, and once more as float32."""
    return sum(spaces.size(part) * (part.dtype.itemsize + 4) for part in nests.leaves(spaces.as_nest(space)))


def gigabytes(size: float) -> str:
    """Format a number of bytes for a message."""
    return f"{min(size, 1e30) / 1e9:,.1f} GB"


def available() -> float:
    """Return the bytes of physical memory, or the limit of this process's cgroup if that is lower."""
    limits = [_cgroups.memory_limit()]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits)
