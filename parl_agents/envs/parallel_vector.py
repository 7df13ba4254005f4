"""PettingZoo's parallel environments, stepped one after another."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.envs import batching, copies, masks, results
from parl_agents.envs.figures import Figures
from parl_agents.envs.vector import EnvStep, MultiAgentVectorEnv, Observed
from parl_agents.envs.views import STATE, Views
from parl_agents.envs.warn_once import WarnOnce
from parl_agents.errors import InputError, TrainingError

_RESULTS = ("observations", "rewards", "terminations", "truncations", "infos")
_EVERYONE = "__all__"
"""As in RLlib, the flag under this key holds for all agents."""


class ParallelVector(MultiAgentVectorEnv):
    """Each possible agent has a column in each environment.

    While it is absent, it sees a blank and is `terminated` at each step, so nothing crosses its absence.
    """

    def __init__(
        self,
        make: Callable[[], Any],
        seeds: Sequence[int],
        views: Views,
        step_limit: int | None,
        warn: WarnOnce,
        log_info: Sequence[str] = (),
    ) -> None:
        self._envs, self._seeds = copies.make_all(make, len(seeds)), seeds
        self._views, self._limit = views, step_limit
        self._agents = list(self._envs[0].possible_agents)
        self._names = list(map(str, self._agents))
        self._known = set(self._agents)
        action_spaces = list(map(self._envs[0].action_space, self._agents))
        self._has_choices = [spaces.options(space) > 0 for space in action_spaces]
        self._mask_readers = [
            masks.Masks(space, name) for name, space in zip(self._names, action_spaces, strict=True)
        ]
        self._readers = [batching.Observations(views.own_spaces[name], name) for name in self._names]
        self._state_reader = (
            None if views.state_space is None else batching.Observations(views.state_space, STATE)
        )
        self._blanks = [nests.index(spaces.blank(views.own_spaces[name], 1), 0) for name in self._names]
        self._present, self._seen = np.zeros((2, len(self._agents), len(seeds)), bool)
        self._obs: list[list[Nest]] = [[None] * len(seeds) for _ in self._agents]
        self._masks: list[list[Any]] = [[None] * len(seeds) for _ in self._agents]
        self._states: list[Nest] = [None] * len(seeds)
        self._lengths = np.zeros(len(seeds), int)
        self._figures = Figures(log_info, warn)
        self._last_infos: list[dict[Any, Any]] = [{} for _ in seeds]

    def reset_all(self) -> dict[str, Observed]:
        for i, seed in enumerate(self._seeds):
            self._open(i, seed)
        self._has_masks = any(reader.given for reader in self._mask_readers)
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
            obs, paid, ended, cut, infos = self._step(env, moves)
            self._lengths[i] += 1
            for k, agent in enumerate(self._agents):
                reward[k, i] = results.reward(paid.get(agent, 0.0))
                has_ended = _flag(ended, agent, "termination of an agent")
                is_cut = _flag(cut, agent, "truncation of an agent")
                is_cut = is_cut or self._lengths[i] == self._limit
                self._present[k, i] = agent in env.agents and not (has_ended or is_cut)
                if acted[k, i] and not self._present[k, i]:
                    truncated[k, i] = is_cut and not has_ended and agent in obs
                    terminated[k, i] = not truncated[k, i]
                    common = {key: value for key, value in infos.items() if key not in self._known}
                    own = results.mapping(infos.get(agent) or {}, "info of an agent")
                    self._last_infos[i][agent] = {**common, **own}
            self._observe(i, obs, infos, self._present[:, i] | truncated[:, i])
        batching.check_rewards(reward)

        finals = self._observed() if truncated.any() else {}
        over, figures = np.zeros(len(self._envs), bool), {}
        for i in stepped:
            self._seen[:, i] = self._present[:, i]
            if not self._present[:, i].any():
                over[i], figures[i] = True, self._figures(*self._last_infos[i].values())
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
            )._replace(info=figures)
            for k, name in enumerate(self._names)
        }

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return copies.call(self._envs, name, args, kwargs)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _step(self, env: Any, moves: dict[Any, Nest]) -> Any:
        result = results.five(env.step, moves)
        for name, by_agent in zip(_RESULTS, result, strict=True):
            by_agent = results.mapping(by_agent, name)
            # An observation or an info that belongs to no agent is common, and is no loss.
            if name not in ("observations", "infos"):
                check_names(by_agent, self._known, name)
        return result

    def _open(self, i: int, seed: int | None) -> None:
        obs, infos = results.reset(self._envs[i].reset, seed)
        self._last_infos[i] = {}
        if strangers := [agent for agent in self._envs[i].agents if agent not in self._agents]:
            raise TrainingError(f"The agent {strangers[0]!r} is not among the environment's possible_agents.")
        self._present[:, i], self._lengths[i] = [agent in self._envs[i].agents for agent in self._agents], 0
        self._observe(i, results.mapping(obs, "observations"), infos, self._present[:, i])

    def _observe(self, i: int, obs: Mapping[Any, Nest], infos: Mapping[Any, Any], seen: np.ndarray) -> None:
        self._seen[:, i] = seen
        for k, agent in enumerate(self._agents):
            if seen[k] and agent not in obs:
                raise TrainingError(
                    f"The environment gave no observation for {agent!r}, which is among its agents."
                )
            self._obs[k][i] = self._readers[k].copy(obs[agent]) if seen[k] else self._blanks[k]
            self._masks[k][i] = None
            if seen[k]:
                mask = masks.in_info(results.mapping(infos.get(agent, {}), "info of an agent"))
                self._masks[k][i] = self._mask_readers[k].copy(mask, is_final=not self._present[k, i])
        if self._state_reader:
            self._states[i] = self._state_reader.copy(self._envs[i].state())

    def _observed(self) -> dict[str, Observed]:
        own = {name: self._readers[k].batch(self._obs[k]) for k, name in enumerate(self._names)}
        state = self._state_reader.batch(self._states) if self._state_reader else None
        views, observed = self._views(own, dict(zip(self._names, self._seen, strict=True)), state), {}
        for k, (name, reader) in enumerate(zip(self._names, self._mask_readers, strict=True)):
            mask = reader.batch(self._masks[k], self._has_masks and self._has_choices[k])
            reader.check(own[name], mask, self._present[k])
            observed[name] = Observed(views[name], mask, self._present[k].copy())
        return observed


def check_names(by_agent: Mapping[Any, Any], agents: Collection[Any], name: str) -> None:
    """Refuse a reward or a flag that would be lost, as it is for none of the `agents`."""
    for key, value in by_agent.items():
        if key not in agents and (key != _EVERYONE or name == "rewards") and np.any(value):
            raise InputError(
                f"The environment's {name} have the key {key!r}, which is not among its possible_agents. "
                "Give each agent's under its own name, and anything else in the infos."
            )


def _flag(by_agent: Mapping[Any, Any], agent: Any, name: str) -> bool:
    return results.flag(by_agent.get(agent), name) or results.flag(by_agent.get(_EVERYONE, False), name)
