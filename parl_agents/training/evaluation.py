"""Playing whole episodes with fixed weights."""

from __future__ import annotations

import contextlib
import math
import statistics
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from parl_agents._runtime import cores, seed_everything, streams_preserved
from parl_agents.actors.runner import EnvRunner
from parl_agents.actors.self_play import open_runner
from parl_agents.data.rollout import Episode
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.envs.vector import SUCCESS
from parl_agents.errors import TrainingError

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent
    from parl_agents.agents.fixed import Fixed

_MOST_ENVS = 10
MOST_STEPS = 100_000
"""An episode that has not ended by now is scored as it stands: a greedy policy can loop for ever.

A longer time limit that the environment declares takes its place.
"""


@dataclass(frozen=True)
class Evaluation:
    """Raw returns and lengths of whole episodes; on Atari, of whole games."""

    returns: list[float]
    lengths: list[int]
    agent_returns: dict[str, list[float]] = field(default_factory=dict)
    """With several agents, each one's in the episodes that it was in. `returns` has the learners' mean."""
    info: dict[str, list[float]] = field(default_factory=dict)
    """By key of `log_info`, and `is_success`: its last value in each episode, or NaN if it had none."""
    outcomes: list[int] = field(default_factory=list)
    """Of turn-based games: 1 for a win, 0 for a draw, -1 for a loss. `returns` are of the agent's side."""

    @property
    def success_rate(self) -> float | None:
        """None if the environment gives no `is_success`."""
        return statistics.fmean(one > 0 for one in self.info[SUCCESS]) if SUCCESS in self.info else None

    @property
    def win_rate(self) -> float | None:
        return self.outcomes.count(1) / len(self.outcomes) if self.outcomes else None

    @property
    def mean_info(self) -> dict[str, float]:
        """Over the episodes that have the key. For `is_success`, see `success_rate`."""
        known = {key: [one for one in values if not math.isnan(one)] for key, values in self.info.items()}
        known.pop(SUCCESS, None)
        return {key: statistics.fmean(values) for key, values in known.items() if values}

    @property
    def mean_return(self) -> float:
        return statistics.fmean(self.returns)

    mean_learner_return = mean_return  # TEMP

    @property
    def std_return(self) -> float:
        return statistics.pstdev(self.returns)


@dataclass(frozen=True)
class Match:
    """An agent, and what it is evaluated on."""

    agent: LearningAgent
    environment: Environment
    copies: int
    """At most so many environments are open at once."""
    opponents: Mapping[str, Fixed] = field(default_factory=dict)
    """In a turn-based game, for each player on whose side the agent is not."""

    def is_greedy(self, stochastic: bool) -> bool:
        """How the agent will act. If it cannot sample as asked, a warning says so."""
        if stochastic and not self.agent.alg.can_sample:
            warnings.warn(
                f"A policy of {type(self.agent.alg).__name__} has no noise, so it plays greedily.",
                stacklevel=4,
            )
            return True
        return not stochastic

    def play(self, episodes: int, seed: int, greedy: bool, stream: Stream = Stream.EVALUATION) -> Evaluation:
        """Each episode has its own seed and is played to its end, so short ones are not favoured.

        The global random streams are left as they were.
        """
        greedy = self.is_greedy(stochastic=not greedy)
        seeds = env_seeds(seed, stream, episodes)
        copies = min(self.copies, _MOST_ENVS, self.environment.most_copies or _MOST_ENVS)
        played: list[Episode] = []
        most = max(MOST_STEPS, self.environment.time_limit or 0)
        with streams_preserved(), contextlib.ExitStack() as stack:
            seed_everything(seed, *([] if stream == Stream.EVALUATION else [stream]))
            with _opening(stream):
                environment = stack.enter_context(self.environment.kept_open(min(copies, episodes)))
            for start in range(0, episodes, copies):
                batch = seeds[start : start + copies]
                with _opening(stream):
                    runner = open_runner(
                        self.agent, environment, batch, cores(), None, self.opponents, start, greedy=greedy
                    )
                with contextlib.closing(runner):
                    played += _play_together(runner, len(batch), most)
        if most != self.environment.time_limit and (cut := sum(one.length >= most for one in played)):
            warnings.warn(
                f"{cut} of {episodes} episodes were cut off after {most:,} steps, and scored so far.",
                stacklevel=2,
            )
        return self._summed(played)

    def _summed(self, played: list[Episode]) -> Evaluation:
        environment = self.environment
        keys = dict.fromkeys([*environment.settings.log_info, *(key for one in played for key in one.info)])
        return Evaluation(
            [one.score for one in played],
            [one.length for one in played],
            {name: [one.scores[name] for one in played if name in one.scores] for name in environment.agents},
            {key: [one.info.get(key, math.nan) for one in played] for key in keys},
            [one.outcome for one in played if one.outcome is not None],
        )


@contextlib.contextmanager
def _opening(stream: Stream) -> Iterator[None]:
    """Name the cure if an evaluation during training cannot open its environments."""
    try:
        yield
    except Exception as error:
        if stream != Stream.VALIDATION:
            raise
        raise TrainingError(
            "eval_every needs a copy of the environment beside training's, which did not open: "
            f"{error!r}. If the simulator allows one copy in a process, set actors to num_envs, which "
            "moves training's into workers. If it allows one in all, set eval_every=null and evaluate "
            "after the run."
        ) from error


def _play_together(runner: EnvRunner, count: int, most_steps: int) -> list[Episode]:
    active, results = np.ones(count, bool), dict[int, Episode]()
    for _ in range(most_steps):
        results |= runner.step(active)[2]
        active[list(results)] = False
        if not active.any():
            break
    return [results.get(i) or runner.episode(i) for i in range(count)]
