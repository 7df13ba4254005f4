"""A Gymnasium environment whose observations, actions and rewards are lists by agent, as a team."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.envs import results
from parl_agents.errors import InputError

_LISTS = (gymnasium.spaces.Tuple, list, tuple)
_TRIALS = 100


def is_team(env: Any) -> bool:
    """Only a step tells: one agent may have such spaces too, and gets one reward."""
    both: list[Any] = [getattr(env, name, None) for name in ("observation_space", "action_space")]
    if not all(isinstance(space, _LISTS) for space in both) or not 1 < len(env.action_space) == len(both[0]):
        return False
    parts, action = copy.deepcopy(list(env.action_space)), tuple(map(_idle, env.action_space))
    for k, part in enumerate(parts):
        part.seed(k)
    for _ in range(_TRIALS):
        results.reset(env.reset, 0)
        try:
            return _is_list(env.step(action)[1], len(parts))
        except Exception:  # The action may be forbidden. Any other fault shows in training.
            action = tuple(part.sample() for part in parts)
    return False


class AgentLists:
    """Has the interface of PettingZoo's `ParallelEnv`, without needing that package."""

    def __init__(self, env: Any) -> None:
        self.env, self.unwrapped = env, env.unwrapped
        self.possible_agents = [f"agent_{k}" for k in range(len(env.action_space))]
        self.agents: list[str] = []
        name = env.unwrapped.spec.name if env.unwrapped.spec else type(env.unwrapped).__name__
        self.metadata = {**env.metadata, "name": name}
        self._idle = list(map(_idle, env.action_space))

    def __getattr__(self, name: str) -> Any:
        """Such as `render`, `close`, and any `state` with its `state_space`."""
        if "env" not in vars(self):
            raise AttributeError(name)
        return self.env.get_wrapper_attr(name)

    def observation_space(self, agent: str) -> Any:
        return self.env.observation_space[self.possible_agents.index(agent)]

    def action_space(self, agent: str) -> Any:
        return self.env.action_space[self.possible_agents.index(agent)]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.agents = list(self.possible_agents)
        return self._by_agent(obs, "observations"), self._infos(info)

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        pairs = zip(self.possible_agents, self._idle, strict=True)
        joint = tuple(actions.get(agent, copy.deepcopy(idle)) for agent, idle in pairs)
        obs, reward, terminated, truncated, info = results.five(self.env.step, joint)
        ended, cut = self._shared(terminated), self._shared(truncated)
        self.agents = [agent for agent in self.agents if not (ended[agent] or cut[agent])]
        return self._by_agent(obs, "observations"), self._shared(reward), ended, cut, self._infos(info)

    def _by_agent(self, values: Any, name: str) -> dict[str, Any]:
        if not _is_list(values, count := len(self.possible_agents)):
            raise InputError(f"The environment's {name} must be a list of {count}, one for each agent.")
        return dict(zip(self.possible_agents, values, strict=True))

    def _shared(self, value: Any) -> dict[str, Any]:
        """A list by agent, or one value for all."""
        count = len(self.possible_agents)
        return dict(
            zip(self.possible_agents, value if _is_list(value, count) else [value] * count, strict=True)
        )

    def _infos(self, info: Any) -> dict[str, Any]:
        if not isinstance(info, Mapping):
            return self._by_agent(info, "info, if it is no dict,")
        parts = {key: self._shared(value) for key, value in info.items()}
        return {agent: {key: part[agent] for key, part in parts.items()} for agent in self.possible_agents}


def _idle(space: Any) -> Any:
    return nests.index(spaces.blank(space, 1), 0)


def _is_list(value: Any, count: int) -> bool:
    is_sequence = isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return is_sequence and len(value) == count
