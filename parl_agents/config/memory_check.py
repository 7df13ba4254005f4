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
from parl_agents.data.joint import JointView
from parl_agents.data.ring_storage import row_bytes
from parl_agents.envs.environment import Environment
from parl_agents.envs.vector import SOLO
from parl_agents.envs.views import Views
from parl_agents.errors import InputError
from parl_agents.settings.evolution import ESSettings
from parl_agents.settings.joint import JointSettings, MADDPGSettings, QMIXSettings
from parl_agents.settings.off_policy import OffPolicySettings
from parl_agents.settings.offline import CQLSettings, OfflineSettings

_BYTES_FOR_A_STEP, _BYTES_FOR_AN_ENV, _BYTES_FOR_A_WORKER, _BYTES_FOR_AN_EPISODE = 40, 2_000, 200_000_000, 400
_BYTES_FOR_A_WEIGHT = 20
"""Itself, two gradients and two moments."""
_BYTES_FOR_AN_ACTIVATION = 8
"""Itself and its gradient."""
_OF_THE_NETWORK = (
    "hidden_sizes critics quantiles memory_size memory_window latent_size mixer_size critic_hidden_sizes"
)
_OF_A_MINIBATCH = "minibatch_size sequence_length burn_in action_samples quantiles"
_LEARNERS = OffPolicySettings, OfflineSettings, CQLSettings, QMIXSettings, MADDPGSettings, ESSettings
"""Those whose settings are sizes. A user's algorithm may mean something else by the same names."""


def check(config: Config, environment: Environment) -> None:
    s = dict(config.run) | dict(config.actors) | ({} if config.has_own_model else dict(config.network))
    kinds = [kind for kind in _LEARNERS if isinstance(config.learner, kind)]
    s |= {key: getattr(config.learner, key) for kind in kinds for key in kind.model_fields}
    estimate = _Estimate(config, environment, s)

    def named(what: str, settings: str) -> str:
        return f"{what} ({', '.join(f'{key}={s[key]}' for key in settings.split() if key in s)})"

    network = f"the network for {estimate.inputs:,} inputs and {estimate.outputs:,} outputs"
    needs = {
        named("rollouts", "num_envs rollout_steps"): estimate.rollouts(),
        named("the memory's states", "num_envs memory_size memory_window"): s["num_envs"] * estimate.state(),
        named("worker processes", "actors"): 0 if s["cluster"] else s["actors"] * _BYTES_FOR_A_WORKER,
        named(network, _OF_THE_NETWORK).removesuffix(" ()"): estimate.weights() * _BYTES_FOR_A_WEIGHT,
        named("episodes", "eval_episodes population"): _BYTES_FOR_AN_EPISODE
        * (s["eval_episodes"] + s.get("population", 0)),
    }
    if config.replay or isinstance(config.learner, OfflineSettings):
        needs[named("a minibatch", _OF_A_MINIBATCH)] = estimate.minibatch()
    if config.replay:
        size = estimate.buffer_row() * config.replay.buffer_size
        needs[f"the replay buffer (buffer_size={config.replay.buffer_size:,}: {_gigabytes(size)})"] = size
    if (total := sum(needs.values())) > (memory := available()):
        raise InputError(
            f"These settings need at least {_gigabytes(total)}, most of it for "
            f"{max(needs, key=needs.__getitem__)}, and this machine has {_gigabytes(memory)}."
        )


class _Estimate:
    """The sizes of a run's parts. Settings that its algorithm or its model lacks count for nothing."""

    def __init__(self, config: Config, environment: Environment, settings: dict[str, Any]) -> None:
        self._config, self._environment, self._s = config, environment, settings
        both = environment.observation_space, environment.action_space
        self._policy_of = policy_mapping.assign(config.team, *both) if config.team else {SOLO: SOLO}
        self._spaces = {
            name: (both[0][name], both[1][name]) if config.team else both for name in self._policy_of
        }
        self._leaders = list({policy: name for name, policy in self._policy_of.items()}.values())
        self.inputs, self.outputs = (
            max(map(_width, each)) for each in zip(*self._spaces.values(), strict=True)
        )
        self._layers = [*config.network.hidden_sizes, self.outputs * self._s.get("quantiles", 1)]

    def rollouts(self) -> int:
        """In bytes."""
        s = self._config.actors
        # Whole episodes are as long as they turn out, and `rollout_steps` is only their limit.
        steps = 1 if self._config.learner.whole_episodes else s.rollout_steps
        step = _BYTES_FOR_A_STEP + _observation_bytes(self._environment.observation_space)
        return s.num_envs * ((steps + 1) * step + _BYTES_FOR_AN_ENV)

    def weights(self) -> int:
        """How many numbers."""
        s, agents = self._s, len(self._policy_of)
        policy = s.get("critics", 1) * _weights([self.inputs, *self._layers])
        if (memory := s.get("memory", "none")) != "none":
            width = {"transformer": s["memory_window"], "latent": s.get("latent_size", 0) * s["memory_size"]}
            policy += 3 * s["memory_size"] ** 2 + width.get(memory, 0)
        central = agents * _weights([self.inputs, *s.get("critic_hidden_sizes", ())])
        return policy + central + (2 * agents * s["mixer_size"] ** 2 if s.get("mixer") == "qmix" else 0)

    def minibatch(self) -> int:
        """In bytes, of transitions from a replay buffer or a dataset."""
        s, size, (observed, acted) = self._s, self._s["minibatch_size"], self._spaces[self._leaders[0]]
        rows = size
        if length := s.get("sequence_length"):
            has_sequences = self._config.has_own_model or self.state()
            rows = -(-size // length) * (length + s["burn_in"]) if has_sequences else size
        if not spaces.options(acted):
            rows *= 1 + 2 * s.get("action_samples", 0)
        activations = rows * s.get("critics", 1) * sum(self._layers)
        activations += size * s.get("quantiles", 1) ** 2
        return rows * _observation_bytes(observed) + activations * _BYTES_FOR_AN_ACTIVATION

    def buffer_row(self) -> int:
        """In bytes, for one step. Each policy has a buffer of its own, unless they learn as one."""
        environment, names = self._environment, self._leaders
        if isinstance(self._config.learner, JointSettings):
            names, views = list(self._policy_of), Views(environment.observation_space, environment.settings)
            team = JointView(environment.observation_space, environment.action_space, names, views)
            size = row_bytes(team.observation_space, team.action_space, 1, team.forms)
        else:
            size = sum(
                row_bytes(*self._spaces[name], environment.settings.frame_stack or 1) for name in names
            )
        masks = sum(
            spaces.options(self._spaces[name][1]) for name in names if name in environment.masked_agents
        )
        return size + masks + len(names) * self.state()

    def state(self) -> int:
        """In bytes, of one agent's memory."""
        s = self._s
        if (memory := s.get("memory", "none")) == "transformer":
            return 4 * s["hidden_sizes"][0] * (s["memory_window"] - 1)
        return 0 if memory == "none" else 4 * s["memory_size"] * (2 if memory == "lstm" else 1)


def _width(space: Any) -> int:
    """As a flat vector, without images."""
    return sum(
        spaces.width(part) for part in nests.leaves(spaces.as_nest(space)) if not spaces.image_shape(part)
    )


def _weights(widths: list[int]) -> int:
    return sum(map(math.prod, itertools.pairwise(widths)))


def _observation_bytes(space: Any) -> int:
    """An observation stands as it came, and once more as float32."""
    return sum(spaces.size(part) * (part.dtype.itemsize + 4) for part in nests.leaves(spaces.as_nest(space)))


def _gigabytes(size: float) -> str:
    return f"{min(size, 1e30) / 1e9:,.1f} GB"


def available() -> float:
    """Bytes of physical memory, or the limit of this process's cgroup."""
    limits = [_cgroups.memory_limit()]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits)
