"""Random play, from which an agent learns what an average frame looks like."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from parl_agents import _nests as nests
from parl_agents._runtime import cores
from parl_agents.actors.self_play import open_runner
from parl_agents.envs.environment import Environment, Stream, env_seeds

if TYPE_CHECKING:
    from parl_agents.agents.interface import LearningAgent

_MOST_ENVS, _STEPS, _STEPS_AT_ONCE = 4, 3200, 200


def fit_mean_frame(
    agent: LearningAgent, environment: Environment, seed: int, copies: int = _MOST_ENVS
) -> None:
    """Play 3,200 steps if the agent needs a mean frame. They are not learned from, and not counted.

    `copies` is how many environments a process has in training: a simulator may allow no more.
    """
    needy = {
        name: agent.policies[policy].preprocessing.observations for name, policy in agent.policy_of.items()
    }
    if not (
        needy := {name: observations for name, observations in needy.items() if observations.needs_frames}
    ):
        return
    # An untrained policy is close to uniform, and unlike a space's own samples it obeys masks.
    count = _MOST_ENVS if environment.is_stock_atari else min(copies, _MOST_ENVS)
    seeds = env_seeds(seed, Stream.RANDOM_PLAY, count)
    with contextlib.closing(open_runner(agent, environment, seeds, cores())) as runner:
        for _ in range(_STEPS // _STEPS_AT_ONCE):
            steps = [runner.step()[1] for _ in range(_STEPS_AT_ONCE // count)]
            for name in filter(steps[0].__contains__, needy):  # In a turn-based game, one for each policy.
                needy[name].fit_frames(nests.concatenate([step[name].observed.obs for step in steps]))
