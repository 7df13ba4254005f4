"""Who acts for each agent of an environment."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.agents.acting import ActingAgent
from parl_agents.agents.base import LearningAgent
from parl_agents.agents.fixed import Fixed
from parl_agents.data.rollout import ActionOutput, Episode, Experience, PolicyInput, Rollout
from parl_agents.envs.vector import SOLO

Acting = Callable[[Mapping[str, PolicyInput]], dict[str, ActionOutput]]


class PolicyMap:
    """Says who acts for each agent.

    The agents of one policy act as one batch, and learn as further columns of one rollout.
    """

    def __init__(self, agent: LearningAgent) -> None:
        self.policies: Mapping[str, ActingAgent] = agent.policies
        self.fixed: Mapping[str, Fixed] = agent.fixed
        self.policy_of = agent.policy_of
        self._members = {
            policy: [name for name, own in self.policy_of.items() if own == policy]
            for policy in self.policies
        }

    def initial_states(self, batch: int) -> dict[str, Nest]:
        """Return each agent's recurrent state for `batch` episodes that have not begun."""
        states = {name: self.policies[policy].initial_state(batch) for name, policy in self.policy_of.items()}
        return states | {name: one.initial_state(batch) for name, one in self.fixed.items()}

    def acting(self, *, greedy: bool = False, value: bool = False, collecting: bool = False) -> Acting:
        """Return a function that acts for any of the agents.

        While `collecting` it is faster, and keeps only what learning needs.
        """
        acts = {
            name: policy.step_function(greedy, value, collecting) for name, policy in self.policies.items()
        }

        def act(inputs: Mapping[str, PolicyInput]) -> dict[str, ActionOutput]:
            outputs = {
                name: one.act(inputs[name], greedy) for name, one in self.fixed.items() if name in inputs
            }
            for policy, members in self._members.items():
                if names := [name for name in members if name in inputs]:
                    outputs.update(
                        zip(names, _together(acts[policy], [inputs[name] for name in names]), strict=True)
                    )
            return outputs

        return act

    def to_experience(
        self, rollouts: Mapping[str, Rollout], episodes: list[Episode], steps: int
    ) -> Experience:
        """Return what an actor sends for the rollouts of the agents that learn."""
        if SOLO in rollouts:
            return self.policies[SOLO].to_experience(rollouts[SOLO], episodes)
        by_policy = {
            policy: self.policies[policy].to_experience(
                Rollout.join([rollouts[name] for name in members if name in rollouts]), []
            )
            for policy, members in self._members.items()
        }
        return Experience(steps, episodes, by_policy=by_policy)


def _together(act: Callable[[PolicyInput], ActionOutput], inputs: list[PolicyInput]) -> list[ActionOutput]:
    if len(inputs) == 1:
        return [act(inputs[0])]
    outputs = act(PolicyInput(*nests.concatenate([given[:4] for given in inputs])))
    ends = np.cumsum([len(given.first) for given in inputs])
    return [
        ActionOutput(*nests.index(outputs, slice(end - len(given.first), end)))
        for given, end in zip(inputs, ends, strict=True)
    ]
