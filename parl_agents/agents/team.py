"""The agent of an environment with several agents."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.agents.acting import NO_MASK, ActingAgent
from parl_agents.agents.base import LearningAgent
from parl_agents.agents.fixed import Fixed
from parl_agents.agents.policy_map import PolicyMap
from parl_agents.agents.preprocessing import PREFIX
from parl_agents.core.weights import ATTRIBUTES, Weights
from parl_agents.data.rollout import Experience, PolicyInput, Step
from parl_agents.envs.observations import Views
from parl_agents.envs.vector import Masks
from parl_agents.errors import InputError, unknown
from parl_agents.models import outputs
from parl_agents.preprocessors import actions, observations
from parl_agents.settings.models import SETTINGS


class Roster(NamedTuple):
    """Who acts for each agent of an environment."""

    policies: Mapping[str, ActingAgent]
    trained: Mapping[str, str]
    """The name of each agent's policy in training. Afterwards, a fixed agent may take a learner's place."""
    fixed: Mapping[str, Fixed]
    views: Views
    observation_space: Any
    action_space: Any


class TeamAgent(LearningAgent):
    """Acts for several agents. It takes and gives dicts by agent, and its spaces are Dicts by agent too."""

    def __init__(self, roster: Roster) -> None:
        policies, trained, fixed, self._views, self.observation_space, self.action_space = roster
        super().__init__(_Algorithms(policies))
        self._policies, self._fixed = dict(policies), fixed
        self._policy_of = {agent: policy for agent, policy in trained.items() if agent not in fixed}
        self._policy_map, action_space = PolicyMap(self), self.action_space
        for name, policy in policies.items():
            policy.members = list(self._policy_of.values()).count(name)
        for name, one in fixed.items():
            # Like a learner's with the same actions, so that they can stand in one batch.
            if peers := [policy for policy in policies.values() if policy.action_space == action_space[name]]:
                blank = peers[0].policy_input(spaces.blank(peers[0].observation_space, 1))
                one.dist_params = peers[0].step_function(False, True)(blank).info.get("dist_params", ())

    @property
    def policies(self) -> Mapping[str, ActingAgent]:
        return self._policies

    @property
    def policy_of(self) -> Mapping[str, str]:
        return self._policy_of

    @property
    def fixed(self) -> Mapping[str, Fixed]:
        return self._fixed

    def act(
        self,
        obs: Mapping[Any, Nest],
        state: Nest = None,
        first: Any = None,
        greedy: bool = False,
        action_mask: Any = None,
        *,
        value: bool = True,
        global_state: Nest = None,
    ) -> Step:
        """Choose actions for the agents in `obs`, each of which has a batch of its own raw observations.

        An agent that `state` lacks begins anew. `first` is one array for all, or a dict by agent.
        A central critic gives a `value` only with the batch of `global_state`.
        """
        if not isinstance(obs, Mapping) or not obs:
            raise InputError(
                "Expected a dict from agents to batches of observations. The agents are "
                f"{list(self.action_space)}."
            )
        own = {}
        for agent, batch in obs.items():
            if str(agent) not in self._views.own_spaces:
                raise unknown("agent", str(agent), self._views.own_spaces)
            own[str(agent)] = observations.checked(self._views.own_spaces[str(agent)], batch)
        if len(sizes := {len(leaf) for leaf in nests.leaves(own)}) > 1:
            raise InputError(
                f"The agents' batches differ in size: {sorted(sizes)}. Give each agent the same number of "
                "observations."
            )
        size = sizes.pop()
        views, initial = self._viewed(own, size, global_state), self._policy_map.initial_states(size)

        def inputs(agent: Any) -> PolicyInput:
            name, known, space = str(agent), (state or {}).get(agent), self.action_space[str(agent)]
            if known is not None:
                outputs.check_state(known, initial[name], size, f"The state of {name}")
            opens = first.get(agent, False) if isinstance(first, Mapping) else first
            opens = np.broadcast_to(known is None or (False if opens is None else opens), size).astype(bool)
            masks = action_mask and action_mask.get(agent) is not None and spaces.options(space)
            mask = actions.flat_mask(space, action_mask.get(agent), (size,)) if masks else None
            if mask is None and name in self.policy_of and self.policies[self.policy_of[name]].expects_mask:
                raise InputError(f"{name}: {NO_MASK}")
            Masks(space, name).check(own[name], mask)
            return PolicyInput(views[name], opens, initial[name] if known is None else known, mask)

        value = value and not greedy and (global_state is not None or self._views.state_space is None)
        acted = self._policy_map.acting(greedy=greedy, value=value)(
            {str(agent): inputs(agent) for agent in obs}
        )
        steps = [acted[str(agent)].as_step(greedy) for agent in obs]
        return Step(*(dict(zip(obs, field, strict=True)) for field in zip(*steps, strict=True)))

    def update(self, experience: Experience) -> dict[str, float]:
        """Let each policy learn from its own agents. With several, their names lead the metrics' names."""
        parts = {name: part for name, part in experience.by_policy.items() if part.steps}
        with contextlib.ExitStack() as stack:
            for policy in (self.policies[name] for name in parts if len(parts) > 1):
                stack.enter_context(policy.all_or_nothing())
            return {
                f"{name}/{key}" if len(self.policies) > 1 else key: number
                for name, part in parts.items()
                for key, number in self.policies[name].update(part).items()
            }

    def get_weights(self) -> Weights:
        """Return each policy's weights under `policy/NAME/`, and each frozen agent's under `fixed/NAME/`."""
        return {
            prefix + key: array for prefix, one in self._parts() for key, array in one.get_weights().items()
        }

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        weights = {key: weights[key] for key in weights if key != SETTINGS}
        differing = self.get_weights().keys() ^ weights.keys()  # Each policy checks its own preprocessing.
        if odd := sorted(key for key in differing if f"/{ATTRIBUTES}" not in key and f"/{PREFIX}" not in key):
            raise InputError(
                "The weights are of other policies: only one of the weights and this agent has "
                f"{', '.join(odd[:3])}. Use the same agents and the same value of policies as in training."
            )
        prefixes = [prefix for prefix, _ in self._parts()]
        owner = {
            key: max((one for one in prefixes if key.startswith(one)), key=len, default="") for key in weights
        }
        for prefix, one in self._parts():
            one.set_weights({key[len(prefix) :]: weights[key] for key in weights if owner[key] == prefix})

    def train(self) -> None:
        self.training = True
        for policy in self.policies.values():
            policy.train()

    def eval(self) -> None:
        self.training = False
        for policy in self.policies.values():
            policy.eval()

    def _parts(self) -> Iterator[tuple[str, Any]]:
        yield from ((f"policy/{name}/", policy) for name, policy in self.policies.items())
        yield from ((f"fixed/{name}/", one) for name, one in self._fixed.items())

    def _viewed(self, own: dict[str, Nest], size: int, state: Nest) -> dict[str, Nest]:
        if (space := self._views.state_space) is not None:
            state = spaces.blank(space, size) if state is None else observations.checked(space, state)
        blanks = {name: spaces.blank(space, size) for name, space in self._views.own_spaces.items()}
        return self._views(blanks | own, {name: np.full(size, name in own) for name in blanks}, state)


class _Algorithms:
    """Stands for the algorithms of all policies, which have the same settings and schedules."""

    def __init__(self, policies: Mapping[str, ActingAgent]) -> None:
        vars(self)["_each"] = [policy.alg for policy in policies.values()]

    def include(self, algorithm: Any) -> None:
        """Add an algorithm that learns for the policies."""
        self._each.append(algorithm)

    def set_progress(self, progress: float) -> None:
        for algorithm in self._each:
            algorithm.set_progress(progress)

    def __setattr__(self, name: str, value: Any) -> None:
        for algorithm in self._each:
            setattr(algorithm, name, value)

    def __delattr__(self, name: str) -> None:
        for algorithm in self._each:
            delattr(algorithm, name)

    def __getattr__(self, name: str) -> Any:
        if name in ("model", "engine", "network", "target") or name.startswith("_"):
            raise AttributeError(f"Each policy has its own {name}: see agent.policies.")
        return getattr(self._each[0], name)
