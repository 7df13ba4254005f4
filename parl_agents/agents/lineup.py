"""Who acts for each agent of an environment. A lone agent is a lineup of one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.core.rollout import Episode, Experience, Rollout
from parl_agents.core.steps import Move, Turn
from parl_agents.envs.vector import SOLO

if TYPE_CHECKING:
    from parl_agents.agents.acting import ActingAgent
    from parl_agents.agents.fixed import Fixed

Acting = Callable[[Mapping[str, Turn]], dict[str, Move]]


class Lineup:
    """The agents of one policy act as one batch, and learn as more columns of one rollout."""

    def __init__(
        self, policies: Mapping[str, ActingAgent], policy_of: Mapping[str, str], fixed: Mapping[str, Fixed]
    ) -> None:
        self.policies, self.policy_of, self.fixed = policies, policy_of, fixed
        self._members = {
            policy: [name for name in policy_of if policy_of[name] == policy] for policy in policies
        }

    def initial_states(self, batch: int) -> dict[str, Nest]:
        states = {
            name: self.policies[policy]._initial_state(batch) for name, policy in self.policy_of.items()
        }
        return states | {name: one.initial_state(batch) for name, one in self.fixed.items()}

    def acting(self, *, greedy: bool = False, value: bool = False, collecting: bool = False) -> Acting:
        """One step for any of the agents. A collector's is faster, and keeps only what learning needs."""
        acts = {name: policy._acting(greedy, value, collecting) for name, policy in self.policies.items()}

        def act(turns: Mapping[str, Turn]) -> dict[str, Move]:
            moves = {name: one.act(turns[name], greedy) for name, one in self.fixed.items() if name in turns}
            for policy, members in self._members.items():
                if names := [name for name in members if name in turns]:
                    moves.update(
                        zip(names, _together(acts[policy], [turns[name] for name in names]), strict=True)
                    )
            return moves

        return act

    def digest(self, rollouts: Mapping[str, Rollout], episodes: list[Episode], steps: int) -> Experience:
        """What an actor sends for the rollouts of the agents that learn."""
        if SOLO in rollouts:
            return self.policies[SOLO]._digest(rollouts[SOLO], episodes)
        by_policy = {
            policy: self.policies[policy]._digest(Rollout.join([rollouts[name] for name in members]), [])
            for policy, members in self._members.items()
        }
        return Experience(steps, episodes, by_policy=by_policy)


def _together(act: Callable[[Turn], Move], turns: list[Turn]) -> list[Move]:
    if len(turns) == 1:
        return [act(turns[0])]
    moves = act(Turn(*nests.concatenate([turn[:4] for turn in turns])))
    ends = np.cumsum([len(turn.first) for turn in turns])
    return [
        Move(*nests.index(moves, slice(end - len(turn.first), end)))
        for turn, end in zip(turns, ends, strict=True)
    ]
