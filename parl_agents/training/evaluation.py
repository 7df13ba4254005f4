"""Playing whole episodes with fixed weights."""

from __future__ import annotations

import contextlib
import statistics
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from parl_agents._runtime import cores
from parl_agents.actors.runner import EnvRunner
from parl_agents.data.rollout import Episode
from parl_agents.envs.environment import Environment, Stream, env_seeds

if TYPE_CHECKING:
    from parl_agents.agents.interface import LearningAgent

_MOST_ENVS = 10
MOST_STEPS = 100_000
"""An episode that has not ended by now is scored as it stands: a greedy policy can loop for ever."""


@dataclass(frozen=True)
class Evaluation:
    """Raw returns and lengths of whole episodes; on Atari, of whole games."""

    returns: list[float]
    lengths: list[int]
    agent_returns: dict[str, list[float]] = field(default_factory=dict)
    """With several agents: each one's, in the episodes that it took part in. `returns` has their means."""

    @property
    def mean_return(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def std_return(self) -> float:
        return statistics.pstdev(self.returns)


def play(
    agent: LearningAgent,
    environment: Environment,
    episodes: int,
    seed: int,
    greedy: bool,
    stream: Stream = Stream.EVALUATION,
) -> Evaluation:
    """Each episode has its own seed and is played to its end, so short ones are not favoured."""
    seeds = env_seeds(seed, stream, episodes)
    played = [
        episode
        for start in range(0, episodes, _MOST_ENVS)
        for episode in _play_together(agent, environment, seeds[start : start + _MOST_ENVS], greedy)
    ]
    by_agent = {
        name: [scores[name] for episode in played if name in (scores := getattr(episode, "scores", {}))]
        for name in environment.agents
    }
    return Evaluation([score for score, _ in played], [length for _, length in played], by_agent)


def _play_together(
    agent: LearningAgent, environment: Environment, seeds: list[int], greedy: bool
) -> list[Episode]:
    envs, active = environment.make_vector(seeds, cores()), np.ones(len(seeds), bool)
    results: dict[int, Episode] = {}
    with contextlib.closing(EnvRunner(agent, envs, len(seeds), greedy=greedy)) as runner:
        for _ in range(MOST_STEPS):
            results |= runner.step(active)[2]
            active[list(results)] = False
            if not active.any():
                break
        return [results.get(i) or runner.episode(i) for i in range(len(seeds))]
