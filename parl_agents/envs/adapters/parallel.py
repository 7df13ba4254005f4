"""Environments with several agents that act at once: PettingZoo's, and Gymnasium's with lists by agent."""

from __future__ import annotations

import abc
import copy
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.envs import calls, vector
from parl_agents.envs.adapters import Adapter, SerialVector
from parl_agents.envs.calls import WarnOnce
from parl_agents.envs.observations import STATE, Observations, Views, view_spaces
from parl_agents.envs.spec import EnvironmentSpec
from parl_agents.envs.vector import AgentReader, EnvStep, MultiAgentVectorEnv, Observed, Row, StepBuilder
from parl_agents.errors import InputError, TrainingError

_RESULTS = ("observations", "rewards", "terminations", "truncations", "infos")
_EVERYONE = "__all__"
"""As in RLlib, the flag under this key holds for all agents."""
_LISTS = (gymnasium.spaces.Tuple, list, tuple)
_TRIALS = 100


class TeamAdapter(Adapter):
    """The base of the adapters for several agents, whose single form has one of PettingZoo's APIs."""

    @abc.abstractmethod
    def _open(self, probe: Any) -> tuple[Mapping[Any, Nest], dict[str, bool]]:
        """Reset, and return by agent the first observations and whether its info has a mask."""

    def _spaces_of(self, env: Any) -> list[Any]:
        return [
            (agent, spaces.layout(env.observation_space(agent)), env.action_space(agent))
            for agent in env.possible_agents
        ]

    def _describe(self, made: Any, probe: Any) -> None:
        spec = self.spec
        spec.refuse_atari_settings()
        if self._changes_frames:
            raise InputError(
                "The frame settings are for one agent. For several, use wrappers, such as SuperSuit's."
            )
        observed, acted = self._agent_spaces(probe)
        self._first_spaces = self._spaces_of(probe)
        first, masked = self._open(probe)
        spec.agents = list(observed)
        spec.masked_agents = [name for name in observed if masked.get(name, any(masked.values()))]
        for name, agent in zip(observed, probe.possible_agents, strict=True):
            self._select.check_declared(probe.observation_space(agent), first.get(agent), name)
            if spec.is_unmasked(name, observed[name], acted[name]):
                _check_unmasked(probe, agent)
        state_space = _state_space(probe, spec.warn) if spec.settings.central_critic else None
        spec.source_space = gymnasium.spaces.Dict(list(observed.items()))
        spec.observation_space = view_spaces(observed, state_space, spec.settings, spec.critic_only)
        spec.action_space = gymnasium.spaces.Dict(list(acted.items()))
        title = re.sub(r"[-_]v\d+$", "", str(getattr(probe, "metadata", {}).get("name")))
        spec.kinds = [*spec.general_kinds(type(probe.unwrapped).__module__), "multi-agent", title]

    def _agent_spaces(self, env: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the observation and action spaces, by the agents' names as text."""
        agents = getattr(env, "possible_agents", None)
        if not agents or len(set(map(str, agents))) < len(agents):
            raise InputError(
                "The environment needs possible_agents: a list of all its agents, with distinct names."
            )
        selected = self._select([env.observation_space(agent) for agent in agents])
        observed = dict(zip(map(str, agents), selected, strict=True))
        acted = {str(agent): env.action_space(agent) for agent in agents}
        for name in observed:
            spaces.check_supported(observed[name], f"{name} observation")
            spaces.check_supported(acted[name], f"{name} action")
        return observed, acted


class ParallelAdapter(TeamAdapter):
    """The adapter for a PettingZoo `ParallelEnv`."""

    def vector_of(
        self, make: Callable[[], Any], seeds: Sequence[int], step_limit: int | None
    ) -> MultiAgentVectorEnv:
        return ParallelVector(self.spec, make, seeds, step_limit)

    def _open(self, probe: Any) -> tuple[Mapping[Any, Nest], dict[str, bool]]:
        obs, infos = calls.reset(probe.reset, 0)
        masked = {str(agent): vector.mask_in(info) is not None for agent, info in infos.items()}
        return calls.as_mapping(obs, "observations"), masked


class AgentListsAdapter(ParallelAdapter):
    """The adapter for a `gymnasium.Env` whose observations, actions and rewards are lists by agent."""

    def _adapt(self, env: Any) -> Any:
        return AgentLists(env)


class ParallelVector(SerialVector):
    """Steps a `ParallelEnv` for each seed. Each possible agent has a row in each environment.

    While an agent is absent, it sees a blank and is `terminated` at each step, so that no transition
    crosses its absence.
    """

    def __init__(
        self, spec: EnvironmentSpec, make: Callable[[], Any], seeds: Sequence[int], step_limit: int | None
    ) -> None:
        super().__init__(spec, make, seeds)
        self._views, self._limit = Views(spec.observation_space, spec.settings), step_limit
        self._agents = list(self._envs[0].possible_agents)
        self._names, self._known = list(map(str, self._agents)), set(self._agents)
        self._action_spaces = list(map(self._envs[0].action_space, self._agents))
        self._readers = [
            AgentReader(self._views.own_spaces[name], space, name)
            for name, space in zip(self._names, self._action_spaces, strict=True)
        ]
        state_space = self._views.state_space
        self._state_reader = None if state_space is None else Observations(state_space, STATE)
        # These three are indexed by agent and then by environment.
        self._present, self._seen = np.zeros((2, len(self._agents), len(seeds)), bool)
        self._rows: list[list[Row]] = [[reader.blank] * len(seeds) for reader in self._readers]
        self._states: list[Nest] = [None] * len(seeds)
        self._lengths = [0] * len(seeds)
        self._last_infos: list[dict[Any, Any]] = [{} for _ in seeds]

    def reset_all(self) -> dict[str, Observed]:
        for i, seed in enumerate(self._seeds):
            self._open(i, seed)
        has_masks = any(reader.info_masks.given for reader in self._readers)
        for reader, space in zip(self._readers, self._action_spaces, strict=True):
            reader.has_masks = has_masks and spaces.options(space) > 0
        return self._observed()

    def step_all(self, actions: Mapping[str, Nest], active: np.ndarray | None = None) -> dict[str, EnvStep]:
        acted = self._present.copy()
        reward, truncated = np.zeros(acted.shape), np.zeros_like(acted)
        stepped = self._indices(active)
        for i in stepped:
            self._step_env(i, actions, reward, truncated)
        terminated = ~(acted & self._present | truncated)
        last = self._observed() if truncated.any() else {}

        metrics = {}
        for i in stepped:
            self._seen[:, i] = self._present[:, i]
            if not self._present[:, i].any():
                metrics[i] = self._metrics(*self._last_infos[i].values())
                self._open(i, None)

        steps = {}
        for k, (name, observed) in enumerate(self._observed().items()):
            step = StepBuilder(self._readers[k], len(self._envs))
            step.reward, step.terminated = reward[k], terminated[k]
            if last and truncated[k].any():
                step.truncate_all(truncated[k], last[name])
            steps[name] = step.build(observed, metrics)
        return steps

    def _step_env(
        self, i: int, actions: Mapping[str, Nest], reward: np.ndarray, truncated: np.ndarray
    ) -> None:
        """Step environment `i`, and write its column of `reward` and `truncated`, which are [agents, B]."""
        env, acted = self._envs[i], self._present[:, i].tolist()
        moves = {
            agent: nests.index(actions[name], i)
            for agent, name, is_there in zip(self._agents, self._names, acted, strict=True)
            if is_there
        }
        obs, paid, ended, cut, infos = result = calls.step_result(env.step, moves)
        for name, by_agent in zip(_RESULTS, result, strict=True):
            calls.as_mapping(by_agent, name)
            # An observation or an info that belongs to no agent is common, and is no loss.
            if name not in ("observations", "infos"):
                check_names(by_agent, self._known, name)
        self._lengths[i] += 1
        for k, agent in enumerate(self._agents):
            reward[k, i] = calls.as_reward(paid.get(agent, 0.0))
            has_ended = _flag(ended, agent, "termination of an agent")
            is_cut = _flag(cut, agent, "truncation of an agent") or self._lengths[i] == self._limit
            self._present[k, i] = stays = agent in env.agents and not (has_ended or is_cut)
            if acted[k] and not stays:
                truncated[k, i] = is_cut and not has_ended and agent in obs
                common = {key: value for key, value in infos.items() if key not in self._known}
                own = calls.as_mapping(infos.get(agent) or {}, "info of an agent")
                self._last_infos[i][agent] = {**common, **own}
        self._observe(i, obs, infos, self._present[:, i] | truncated[:, i])

    def _open(self, i: int, seed: int | None) -> None:
        obs, infos = calls.reset(self._envs[i].reset, seed)
        self._last_infos[i] = {}
        if strangers := [agent for agent in self._envs[i].agents if agent not in self._agents]:
            raise TrainingError(
                f"The agent {strangers[0]!r} is not among the environment's possible_agents. List every "
                "agent there."
            )
        self._present[:, i] = [agent in self._envs[i].agents for agent in self._agents]
        self._lengths[i] = 0
        self._observe(i, calls.as_mapping(obs, "observations"), infos, self._present[:, i])

    def _observe(self, i: int, obs: Mapping[Any, Nest], infos: Mapping[Any, Any], seen: np.ndarray) -> None:
        """Read what environment `i` shows the agents that are marked in `seen`."""
        self._seen[:, i] = seen
        for k, (agent, reader) in enumerate(zip(self._agents, self._readers, strict=True)):
            if not seen[k]:
                self._rows[k][i] = reader.blank
            elif agent in obs:
                info = calls.as_mapping(infos.get(agent, {}), "info of an agent")
                self._rows[k][i] = reader.read(obs[agent], info, is_final=not self._present[k, i])
            else:
                raise TrainingError(
                    f"The environment gave no observation for {agent!r}, which is among its agents."
                )
        if self._state_reader:
            self._states[i] = self._state_reader.copy(self._envs[i].state())

    def _observed(self) -> dict[str, Observed]:
        observed = {
            name: self._readers[k].observed(self._rows[k], self._present[k].copy())
            for k, name in enumerate(self._names)
        }
        if not self._views.is_wrapped:
            return observed
        state = self._state_reader.batch(self._states) if self._state_reader else None
        own = {name: one.obs for name, one in observed.items()}
        views = self._views(own, dict(zip(self._names, self._seen, strict=True)), state)
        return {name: one._replace(obs=views[name]) for name, one in observed.items()}


def check_names(by_agent: Mapping[Any, Any], agents: Collection[Any], name: str) -> None:
    """Raise if a reward or a flag would be lost, as it is for none of the `agents`."""
    for key, value in by_agent.items():
        if key not in agents and (key != _EVERYONE or name == "rewards") and np.any(value):
            raise InputError(
                f"The environment's {name} have the key {key!r}, which is not among its possible_agents. "
                "Put each agent's value under its name, and anything else in the infos."
            )


def _flag(by_agent: Mapping[Any, Any], agent: Any, name: str) -> bool:
    return calls.as_flag(by_agent.get(agent), name) or calls.as_flag(by_agent.get(_EVERYONE, False), name)


def _check_unmasked(env: Any, agent: Any) -> None:
    """Raise if the environment seems to have a mask for an agent for which none is read."""
    if calls.attribute(env, vector.MASK_METHOD) is not None:
        raise InputError(
            f"{vector.MASK_METHOD}() is not called with several agents, so forbidden actions would be taken. "
            "Put each agent's mask in its info or its observation, as action_mask."
        )
    vector.check_no_mask_unread(env.observation_space(agent))
    if callable(inner := env.unwrapped.observation_space) and agent in env.unwrapped.possible_agents:
        vector.check_no_mask_unread(inner(agent))


def _state_space(env: Any, warn: WarnOnce) -> Any:
    """Return the space of the global state, or None. It is checked on an environment that was reset."""
    space, instead = getattr(env, "state_space", None), "so all agents' observations stand in for the state."
    if space is None:
        own = getattr(type(env.unwrapped), "state", None)
        if callable(own) and not own.__module__.startswith("pettingzoo.utils"):
            warn(f"The environment has state() but no state_space, {instead}")
        return None
    spaces.check_supported(space, "global state")
    try:
        state = env.state()
    except NotImplementedError:
        warn(f"The environment has a state_space but no state(), {instead}")
        return None
    if state is None or isinstance(spaces.as_nest(space), (dict, tuple)):
        if nests.named_leaves(state, "").keys() != spaces.layout(space).keys():
            raise InputError(f"The global state does not have the fields of state_space, {space}.")
    elif np.shape(state) != space.shape:
        raise InputError(f"The global state has shape {np.shape(state)}, but state_space is {space}.")
    return space


def has_agent_lists(env: Any) -> bool:
    """Tell whether a `gymnasium.Env` is a team. It takes a step, as one agent may have such spaces too."""
    both: list[Any] = [getattr(env, name, None) for name in ("observation_space", "action_space")]
    if not all(isinstance(space, _LISTS) for space in both) or not 1 < len(env.action_space) == len(both[0]):
        return False
    parts, action = copy.deepcopy(list(env.action_space)), tuple(map(_idle, env.action_space))
    for k, part in enumerate(parts):
        part.seed(k)
    for _ in range(_TRIALS):
        calls.reset(env.reset, 0)
        try:
            return _is_list(env.step(action)[1], len(parts))
        except Exception:  # The action may be forbidden. Any other fault shows in training.
            action = tuple(part.sample() for part in parts)
    return False


class AgentLists:
    """Gives an environment with lists by agent the API of a `ParallelEnv`, without needing PettingZoo."""

    def __init__(self, env: Any) -> None:
        self.env, self.unwrapped = env, env.unwrapped
        self.possible_agents = [f"agent_{k}" for k in range(len(env.action_space))]
        self.agents: list[str] = []
        name = env.unwrapped.spec.name if env.unwrapped.spec else type(env.unwrapped).__name__
        self.metadata = {**env.metadata, "name": name}
        self._idle = list(map(_idle, env.action_space))

    def __getattr__(self, name: str) -> Any:
        """Pass on the rest, such as `render`, `close`, and any `state` with its `state_space`."""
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
        obs, reward, terminated, truncated, info = calls.step_result(self.env.step, joint)
        ended, cut = self._shared(terminated), self._shared(truncated)
        self.agents = [agent for agent in self.agents if not (ended[agent] or cut[agent])]
        return self._by_agent(obs, "observations"), self._shared(reward), ended, cut, self._infos(info)

    def _by_agent(self, values: Any, name: str) -> dict[str, Any]:
        if not _is_list(values, count := len(self.possible_agents)):
            raise InputError(f"The environment's {name} must be a list of {count}, one for each agent.")
        return dict(zip(self.possible_agents, values, strict=True))

    def _shared(self, value: Any) -> dict[str, Any]:
        """Turn a list by agent, or one value for all, into a dict by agent."""
        count = len(self.possible_agents)
        return self._by_agent(value if _is_list(value, count) else [value] * count, "values")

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
