"""The counters of a run."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from parl_agents.data.rollout import Episode, Experience, TeamEpisode

WINDOW = 20
"""`mean_return` is over this many of the last episodes."""


def scored_for_learners(experience: Experience, fixed: Collection[str]) -> Experience:
    """With `fixed` agents left out of each score. In a zero-sum game the mean over all is always 0."""

    def rescored(episode: Episode) -> Episode:
        assert isinstance(episode, TeamEpisode)
        own = [score for agent, score in episode.scores.items() if agent not in fixed]
        new = TeamEpisode(sum(own) / max(1, len(own)), episode.length)
        new.scores = episode.scores
        return new

    if not fixed:
        return experience
    return dataclasses.replace(experience, episodes=list(map(rescored, experience.episodes)))


@dataclass
class RunStats:
    steps: int = 0
    updates: int = 0
    episodes: int = 0
    seconds: float = 0.0
    """Since the first environment step."""
    lag_sum: float = 0.0
    recent_returns: list[float] = field(default_factory=list)
    best_return: float | None = None
    saving_seconds: float = 0.0
    agent_returns: dict[str, list[float]] = field(default_factory=dict)
    """With several agents, the recent returns of each."""

    def add(self, experience: Experience, seconds: float) -> None:
        self.steps += experience.steps
        self.updates += 1
        self.episodes += len(experience.episodes)
        self.seconds += seconds
        self.lag_sum += experience.lag
        self.recent_returns = [*self.recent_returns, *(episode.score for episode in experience.episodes)][
            -WINDOW:
        ]
        for episode in experience.episodes:
            for agent, score in getattr(episode, "scores", {}).items():
                self.agent_returns[agent] = [*self.agent_returns.get(agent, ()), score][-WINDOW:]

    @property
    def mean_return(self) -> float | None:
        return sum(self.recent_returns) / len(self.recent_returns) if self.recent_returns else None

    @property
    def full_mean_return(self) -> float | None:
        """Only once the window is full."""
        return self.mean_return if self.episodes >= WINDOW else None

    def reaches(self, target: float) -> bool:
        """Whether a full window of episodes has at least this mean."""
        return self.full_mean_return is not None and self.full_mean_return >= target

    def summary(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "seconds": self.seconds,
            "steps_per_second": self.steps / self.seconds if self.seconds else 0.0,
            "episodes": self.episodes,
            "mean_return": self.mean_return,
            "updates": self.updates,
            "policy_lag": self.lag_sum / max(1, self.updates),
            "saving_seconds": self.saving_seconds,
        } | {
            f"mean_return/{agent}": sum(scores) / len(scores) for agent, scores in self.agent_returns.items()
        }
