"""The counters of a run."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from parl_agents.data.rollout import Episode, Experience
from parl_agents.envs.vector import SUCCESS
from parl_agents.storage.checkpoints import Checkpoint

WINDOW = 20
"""`mean_return`, and every other mean over episodes, is over this many of the last."""
Score = float | Mapping[str, float]
"""What the best checkpoint goes by: one number, or the mean return of each task."""


class Result(NamedTuple):
    """How good some weights are."""

    score: Score
    costs: Mapping[str, float] = {}
    """For each key of `cost_limits`, the cost that is held against it."""


@dataclass
class RunStats:
    """The counters of a run, and its means over recent episodes. Checkpoints keep them by these names."""

    steps: int = 0
    updates: int = 0
    episodes: int = 0
    seconds: float = 0.0
    """Since the first environment step."""
    lag_sum: float = 0.0
    recent_returns: list[float] = field(default_factory=list)
    best_return: float | None = None
    """The best checkpoint's score. With `best_by` it is that metric, negated if lower is better."""
    saving_seconds: float = 0.0
    agent_returns: dict[str, list[float]] = field(default_factory=dict)
    """With several agents, the recent returns of each."""
    recent_figures: dict[str, list[float]] = field(default_factory=dict)
    """By the name of a metric that is a mean over episodes, such as `info/KEY`, its recent values."""
    rating: float | None = None
    """In self-play."""
    held_out: dict[str, float] = field(default_factory=dict)
    """The latest metrics of evaluation, and of held-out data."""
    tasks: dict[str, RunStats] = field(default_factory=dict)
    """With several tasks, the episodes of each. The run's means are then the means of theirs."""
    extremes: list[float] = field(default_factory=list)
    """The lowest and the highest return of a task's episodes so far."""
    best_costs: dict[str, float] = field(default_factory=dict)
    """With `cost_limits`, those of the best checkpoint."""

    @staticmethod
    def of(checkpoint: Checkpoint | None) -> RunStats:
        """Return the counters in a checkpoint, or those of a new run."""
        tally = checkpoint.state["tally"] if checkpoint else {}
        tasks = {name: RunStats(**own) for name, own in tally.get("tasks", {}).items()}
        return RunStats(**tally | {"tasks": tasks})

    def add(self, experience: Experience, seconds: float) -> None:
        """Count an update that took this many `seconds`."""
        self.steps += experience.steps
        self.updates += 1
        self.seconds += seconds
        self.lag_sum += experience.lag
        for episode in experience.episodes:
            self.add_episode(episode)

    def add_episode(self, episode: Episode) -> None:
        """Count an episode that has ended."""
        if own := self.tasks.get(episode.task or ""):
            own.add_episode(episode)
            own.extremes = [min([episode.score, *own.extremes]), max([episode.score, *own.extremes])]
        else:
            self.recent_returns = [*self.recent_returns, episode.score][-WINDOW:]
            _append(self.agent_returns, episode.scores)
            _append(self.recent_figures, self._metrics(episode))
        self.episodes += 1

    def _metrics(self, episode: Episode) -> dict[str, float]:
        metrics = {f"info/{key}": value for key, value in episode.info.items() if key != SUCCESS}
        metrics |= {f"cost/{key}": total for key, total in episode.costs.items()}
        metrics["mean_length"] = episode.length
        if SUCCESS in episode.info or "success_rate" in self.recent_figures:
            # An environment may give the key only on success, so the episodes without it have failed.
            self.recent_figures.setdefault("success_rate", [0.0] * min(self.episodes, WINDOW))
            metrics["success_rate"] = float(episode.info.get(SUCCESS, 0) > 0)
        if episode.outcome or "win_rate" in self.recent_figures:  # A cooperative game has no winner.
            metrics["win_rate"] = float(episode.outcome == 1)
        return metrics

    @property
    def mean_return(self) -> float | None:
        """The mean return of the recent episodes, or None before the first of each task."""
        if self.tasks:
            means: list[Any] = [one.mean_return for one in self.tasks.values()]
            return None if None in means else statistics.fmean(means)
        return sum(self.recent_returns) / len(self.recent_returns) if self.recent_returns else None

    @property
    def full_mean_return(self) -> float | None:
        """The mean return, or None until the window of episodes is full, for each task."""
        is_full = all(len(one.recent_returns) >= WINDOW for one in self.tasks.values() or [self])
        return self.mean_return if is_full else None

    @property
    def score(self) -> Score | None:
        """What the best checkpoint goes by, unless there are evaluations."""
        if self.tasks and self.full_mean_return is not None:
            return {name: statistics.fmean(one.recent_returns) for name, one in self.tasks.items()}
        return self.full_mean_return if self.rating is None else self.rating

    @property
    def best(self) -> Score | None:
        """The score of the best checkpoint."""
        by_task = {name: one.best_return for name, one in self.tasks.items() if one.best_return is not None}
        return by_task or self.best_return

    def set_best(self, score: Score | None) -> None:
        """Take note of the best checkpoint's score."""
        by_task = score if isinstance(score, Mapping) else {}
        for name, one in self.tasks.items():
            one.best_return = by_task.get(name)
        self.best_return = statistics.fmean(score.values()) if isinstance(score, Mapping) else score

    def is_best(self, score: Score) -> bool:
        """Return whether `score` beats the best checkpoint's.

        Each task's gain or loss counts as a share of the range of its returns, so its units do not matter.
        """
        if not isinstance(score, Mapping):
            return self.best_return is None or score > self.best_return
        gain = 0.0
        for name, one in self.tasks.items():
            if one.best_return is None:
                return True
            seen = [score[name], one.best_return, *one.extremes]
            gain += (score[name] - one.best_return) / (max(seen) - min(seen) or 1.0)
        return gain > 0

    def is_nearer(self, costs: Mapping[str, float], limits: Mapping[str, float]) -> bool | None:
        """Return whether `costs` break the limits by less than the best checkpoint's, or None if as much.

        Each excess counts as a share of its limit, or at a limit of 0 as a share of the larger excess.
        """
        gain = 0.0
        for key, best in self.best_costs.items():
            ours, theirs = (max(0.0, cost - limits[key]) for cost in (costs[key], best))
            gain += (theirs - ours) / (abs(limits[key]) or max(ours, theirs) or 1.0)
        return gain > 0 if gain else None

    def rate(self, rating: float, decides_best: bool) -> None:
        """Take note of the agent's rating."""
        if self.rating is None and decides_best:
            self.best_return = None  # That was a return.
        self.rating = rating

    def reaches(self, target: float) -> bool:
        """Return whether a full window of episodes has at least this mean."""
        return self.full_mean_return is not None and self.full_mean_return >= target

    def summary(self) -> dict[str, Any]:
        """Return the counters and the means under the names that the logs give them."""
        return {
            "steps": self.steps,
            "seconds": self.seconds,
            "steps_per_second": self.steps / self.seconds if self.seconds else 0.0,
            "episodes": self.episodes,
            "mean_return": self.mean_return,
            "updates": self.updates,
            "policy_lag": self.lag_sum / max(1, self.updates),
            "saving_seconds": self.saving_seconds,
            **self.means(),
            **({} if self.rating is None else {"rating": self.rating}),
        }

    def means(self) -> dict[str, float]:
        """Return the means over recent episodes other than `mean_return`, with each task's as `NAME/TASK`."""
        windows = {f"mean_return/{agent}": scores for agent, scores in self.agent_returns.items()}
        for task, one in self.tasks.items():
            windows |= {f"mean_return/{task}": one.recent_returns} if one.recent_returns else {}
            for name, mean in one.means().items():
                windows[f"{name}/{task}"] = [mean]
                windows.setdefault(name, []).append(mean)
        return {name: statistics.fmean(values) for name, values in (windows | self.recent_figures).items()}


def _append(windows: dict[str, list[float]], values: Mapping[str, float]) -> None:
    for name, value in values.items():
        windows[name] = [*windows.get(name, ()), value][-WINDOW:]
