"""PettingZoo's parallel environments, stepped one after another."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.envs import batching
from parl_agents.envs.vector import EnvStep, MultiAgentVectorEnv, Observed
from parl_agents.envs.views import Views
from parl_agents.errors import InputError, TrainingError


class ParallelVector(MultiAgentVectorEnv):
    """Each possible agent has a column in each environment.

    While it is absent, it sees a blank and is `terminated` at each step, so nothing crosses its absence.
    """

    def __init__(
        self, make: Callable[[], Any], seeds: Sequence[int], views: Views, step_limit: int | None
    ) -> None:
        self._envs, self._seeds, self._views, self._limit = [make() for _ in seeds], seeds, views, step_limit
        if len({id(env.unwrapped) for env in self._envs}) < len(seeds):
            raise InputError("The callable returns the same environment each time. It must make a new one.")
        self._agents = list(self._envs[0].possible_agents)
        self._names = list(map(str, self._agents))
        self._action_spaces = list(map(self._envs[0].action_space, self._agents))
        self._nests = [spaces.as_nest(views.own_spaces[name]) for name in self._names]
        self._blanks = [nests.index(spaces.blank(views.own_spaces[name], 1), 0) for name in self._names]
        self._present, self._seen = np.zeros((2, len(self._agents), len(seeds)), bool)
        self._obs: list[list[Nest]] = [[None] * len(seeds) for _ in self._agents]
        self._masks: list[list[Any]] = [[None] * len(seeds) for _ in self._agents]
        self._states: list[Nest] = [None] * len(seeds)
        self._lengths = np.zeros(len(seeds), int)

    def reset_all(self) -> dict[str, Observed]:
        for i, seed in enumerate(self._seeds):
            self._open(i, seed)
        self._has_masks = any(mask is not None for masks in self._masks for mask in masks)
        return self._observed()

    def step_all(self, actions: Mapping[str, Nest], active: np.ndarray | None = None) -> dict[str, EnvStep]:
        acted = self._present.copy()
        reward = np.zeros(acted.shape)
        terminated, truncated = ~acted, np.zeros_like(acted)
        stepped = range(len(self._envs)) if active is None else np.flatnonzero(active).tolist()
        for i in stepped:
            env = self._envs[i]
            moves = {
                agent: nests.index(actions[name], i)
                for agent, name, is_there in zip(self._agents, self._names, acted[:, i], strict=True)
                if is_there
            }
            obs, paid, ended, cut, infos = env.step(moves)
            self._lengths[i] += 1
            for k, agent in enumerate(self._agents):
                reward[k, i] = batching.number(paid.get(agent, 0.0))
                is_cut = cut.get(agent) or self._lengths[i] == self._limit
                self._present[k, i] = agent in env.agents and not (ended.get(agent) or is_cut)
                if acted[k, i] and not self._present[k, i]:
                    truncated[k, i] = is_cut and not ended.get(agent) and agent in obs
                    terminated[k, i] = not truncated[k, i]
            self._observe(i, obs, infos, self._present[:, i] | truncated[:, i])
        batching.check_rewards(reward)

        finals = self._observed() if truncated.any() else {}
        over = np.zeros(len(self._envs), bool)
        for i in stepped:
            self._seen[:, i] = self._present[:, i]
            if not self._present[:, i].any():
                over[i] = True
                self._open(i, None)
        observed = self._observed()
        return {
            name: EnvStep(
                observed[name],
                reward[k],
                terminated[k],
                truncated[k],
                over,
                *(nests.index(finals[name][:2], truncated[k]) if truncated[k].any() else ()),
            )
            for k, name in enumerate(self._names)
        }

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _open(self, i: int, seed: int | None) -> None:
        obs, infos = self._envs[i].reset(seed=seed)
        if strangers := [agent for agent in self._envs[i].agents if agent not in self._agents]:
            raise TrainingError(f"The agent {strangers[0]!r} is not among the environment's possible_agents.")
        self._present[:, i], self._lengths[i] = [agent in self._envs[i].agents for agent in self._agents], 0
        self._observe(i, obs, infos, self._present[:, i])

    def _observe(self, i: int, obs: Mapping[Any, Nest], infos: Mapping[Any, Any], seen: np.ndarray) -> None:
        self._seen[:, i] = seen
        for k, agent in enumerate(self._agents):
            if seen[k] and agent not in obs:
                raise TrainingError(
                    f"The environment gave no observation for {agent!r}, which is among its agents."
                )
            self._obs[k][i] = batching.copied(self._nests[k], obs[agent]) if seen[k] else self._blanks[k]
            self._masks[k][i] = infos.get(agent, {}).get(spaces.MASK_KEY) if seen[k] else None
        if self._views.state_space is not None:
            self._states[i] = batching.copied(spaces.as_nest(self._views.state_space), self._envs[i].state())

    def _viewed(self) -> dict[str, Nest]:
        own = {
            name: batching.observations(obs, name) for name, obs in zip(self._names, self._obs, strict=True)
        }
        state = batching.observations(self._states, "the global state")
        return self._views(own, dict(zip(self._names, self._seen, strict=True)), state)

    def _observed(self) -> dict[str, Observed]:
        views = self._viewed()
        return {
            name: Observed(
                views[name],
                batching.masks(space, self._masks[k], self._has_masks and spaces.options(space) > 0),
                self._present[k].copy(),
            )
            for k, (name, space) in enumerate(zip(self._names, self._action_spaces, strict=True))
        }
