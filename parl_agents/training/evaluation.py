"""Playing whole episodes with fixed weights."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from parl_agents._runtime import cores
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.envs.vector import Scorekeeper

if TYPE_CHECKING:
    from parl_agents.agents.policy import PolicyAgent

_MOST_ENVS = 10
MOST_STEPS = 100_000
"""An episode that has not ended by now is scored as it stands: a greedy policy can loop for ever."""


@dataclass(frozen=True)
class Evaluation:
    """Raw returns and lengths of whole episodes; on Atari, of whole games."""

    returns: list[float]
    lengths: list[int]

    @property
    def mean_return(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def std_return(self) -> float:
        return statistics.pstdev(self.returns)


def play(agent: PolicyAgent, environment: Environment, episodes: int, seed: int, greedy: bool) -> Evaluation:
    """Each episode has its own seed and is played to its end, so short ones are not favoured."""
    seeds = env_seeds(seed, Stream.EVALUATION, episodes)
    played = [
        episode
        for start in range(0, episodes, _MOST_ENVS)
        for episode in _play_together(agent, environment, seeds[start : start + _MOST_ENVS], greedy)
    ]
    return Evaluation([score for score, _ in played], [length for _, length in played])


def _play_together(
    agent: PolicyAgent, environment: Environment, seeds: list[int], greedy: bool
) -> list[tuple[float, int]]:
    envs, scores = environment.make_vector(seeds, cores()), Scorekeeper(len(seeds))
    active, first = np.ones((2, len(seeds)), bool)
    results: dict[int, tuple[float, int]] = {}
    state = None
    try:
        observed = envs.reset()
        for _ in range(MOST_STEPS):
            action, state, _ = agent.act(observed.obs, state, first, greedy, observed.action_mask)
            step = envs.step(action, active)
            results |= {i: (score, length) for i, score, length in scores.add(step, active)}
            observed, first, active = step.observed, step.terminated | step.truncated, active & ~step.over
            if not active.any():
                break
    finally:
        envs.close()
    return [results.get(i, (float(scores.scores[i]), int(scores.lengths[i]))) for i in range(len(seeds))]
