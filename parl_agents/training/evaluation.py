"""Playing whole episodes with fixed weights."""

from __future__ import annotations

import contextlib
import statistics
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from parl_agents._runtime import cores, seed_everything
from parl_agents.actors.runner import EnvRunner
from parl_agents.data.rollout import Episode, Experience
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.envs.vector import MultiAgentVectorEnv
from parl_agents.errors import TrainingError
from parl_agents.training import random_state
from parl_agents.training.stats import scored_for_learners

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
    learner_returns: list[float] = field(default_factory=list)
    """`returns` without the fixed agents, whose losses in a zero-sum game would cancel the others' wins."""

    @property
    def mean_return(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def mean_learner_return(self) -> float:
        return statistics.fmean(self.learner_returns)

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
    copies: int = _MOST_ENVS,
) -> Evaluation:
    """Each episode has its own seed and is played to its end, so short ones are not favoured.

    At most `copies` environments are open at once. The global random streams are left as they were.
    """
    seeds, copies = env_seeds(seed, stream, episodes), min(copies, _MOST_ENVS)
    played: list[Episode] = []
    with random_state.preserved():
        seed_everything(seed, *([] if stream == Stream.EVALUATION else [stream]))
        for batch in (seeds[start : start + copies] for start in range(0, episodes, copies)):
            with contextlib.closing(_open(environment, batch, stream)) as envs:
                played += _play_together(EnvRunner(agent, envs, len(batch), greedy=greedy), len(batch))
    if cut := sum(episode.length >= MOST_STEPS for episode in played):
        warnings.warn(
            f"{cut} of {episodes} episodes were cut off after {MOST_STEPS:,} steps, and scored so far.",
            stacklevel=2,
        )
    by_agent = {
        name: [scores[name] for episode in played if name in (scores := getattr(episode, "scores", {}))]
        for name in environment.agents
    }
    # Substitutes may play for all who learned.
    own = scored_for_learners(Experience(0, played), agent.fixed).episodes if agent.policy_of else played
    returns, lengths = map(list, zip(*played, strict=True))
    return Evaluation(returns, lengths, by_agent, [episode.score for episode in own])


def _open(environment: Environment, seeds: list[int], stream: Stream) -> MultiAgentVectorEnv:
    try:
        return environment.make_vector(seeds, cores())
    except Exception as error:
        if stream != Stream.VALIDATION:
            raise
        raise TrainingError(
            f"eval_every needs a copy of the environment beside training's, which did not open: {error!r}. "
            "If the simulator allows one copy in a process, set actors to num_envs, which moves training's "
            "into workers. If it allows one in all, set eval_every=null and evaluate after the run."
        ) from error


def _play_together(runner: EnvRunner, count: int) -> list[Episode]:
    active, results = np.ones(count, bool), dict[int, Episode]()
    for _ in range(MOST_STEPS):
        results |= runner.step(active)[2]
        active[list(results)] = False
        if not active.any():
            break
    return [results.get(i) or runner.episode(i) for i in range(count)]
