"""Random play, from which an agent learns what an average frame looks like."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from parl_agents import _nests as nests
from parl_agents._runtime import cores
from parl_agents.actors.match import Match
from parl_agents.envs.environment import Environment, Stream, env_seeds

if TYPE_CHECKING:
    from parl_agents.agents import AnyAgent

_ENVS, _STEPS, _STEPS_AT_ONCE = 4, 800, 50


def fit_mean_frame(agent: AnyAgent, environment: Environment, seed: int) -> None:
    """Play 3,200 steps if the agent needs a mean frame. They are not learned from, and not counted."""
    lineup = agent._lineup
    needy = {
        name: lineup.policies[policy]._preprocessing.observations for name, policy in lineup.policy_of.items()
    }
    if not (
        needy := {name: observations for name, observations in needy.items() if observations.needs_frames}
    ):
        return
    # An untrained policy is close to uniform, and unlike a space's own samples it obeys masks.
    arena = environment.make_vector(env_seeds(seed, Stream.RANDOM_PLAY, _ENVS), cores())
    with contextlib.closing(Match(lineup, arena, _ENVS)) as match:
        for _ in range(_STEPS // _STEPS_AT_ONCE):
            steps = [match.step()[1] for _ in range(_STEPS_AT_ONCE)]
            for name, observations in needy.items():
                observations.fit_frames(nests.concatenate([step[name].observed.obs for step in steps]))
