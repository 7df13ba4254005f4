"""The actors of evolution strategies. They get seeds and give returns, and each repeats the update itself."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from parl_agents.actors.collector import ActorSpec, Collector
from parl_agents.actors.replicas import LearnerCopy, Replica, Replicas, by_policy, for_each_policy
from parl_agents.data.rollout import Experience, Trial
from parl_agents.errors import InputError
from parl_agents.settings.groups import ActorSettings
from parl_agents.workers.links import Host

if TYPE_CHECKING:
    from parl_agents.agents.interface import LearningAgent


def check(agent: LearningAgent, settings: ActorSettings) -> None:
    if settings.overlap:
        raise InputError(
            "Evolution strategies perturb the newest weights, so nothing overlaps. Set overlap=false."
        )
    if (population := agent.alg.settings.population) < 2 * settings.actors:
        raise InputError(
            f"Each actor tries a mirrored pair, so {settings.actors} actors need a population of "
            f"{2 * settings.actors}, not {population}."
        )


def draw_seeds(agent: LearningAgent) -> np.ndarray:
    """[pairs, policies]"""
    return np.random.randint(
        2**63, size=(agent.alg.settings.population // 2, len(agent.policies)), dtype=np.int64
    )


def try_pairs(collector: Collector, seeds: np.ndarray) -> Experience:
    """Whole episodes with each row's noise added to the weights, and subtracted.

    In a turn-based game, each of the two plays every side once, so that neither gains by moving first.
    """
    policies, played = collector.agent.policies, []
    trials: dict[str, list[Trial]] = {name: [] for name in policies}
    for row in seeds.tolist():
        seed_of, returns = dict(zip(policies, row, strict=True)), {name: list[float]() for name in policies}
        for sign in (1, -1):
            with contextlib.ExitStack() as stack:
                for name, policy in policies.items():
                    stack.enter_context(policy.alg.perturbed(seed_of[name], sign))
                games = [collector.collect(0) for _ in range(collector.agent.sides)]
            for name, part in by_policy(Experience.join(games)).items():
                returns[name].append(policies[name].alg.fitness(*part.rollouts))
            played += [for_each_policy(one, lambda *_: {"rollouts": []}) for one in games]
        for name in policies:
            if not np.isnan(returns[name]).any():
                trials[name].append(Trial(seed_of[name], *returns[name]))
    joined = dataclasses.replace(Experience.join(played), warnings=played[-1].warnings)
    return for_each_policy(joined, lambda name, part: {"trials": trials[name], "statistics": _merged(part)})


def _merged(part: Experience) -> list[dict[str, Any]]:
    each = part.statistics
    return [
        {path: functools.reduce(type(each[0][path]).merge, (one[path] for one in each)) for path in each[0]}
    ]


class Population(Replicas):
    """The pairs are divided among the actors that are there. A lost one costs its own."""

    def __init__(
        self, agent: LearningAgent, host: Host, specs: Sequence[ActorSpec], settings: ActorSettings
    ) -> None:
        super().__init__(agent, host, Evaluator, specs, settings)

    def next(self) -> Experience:
        seeds = draw_seeds(self._agent)
        collected = self._collect(lambda place, count: {"seeds": np.array_split(seeds, count)[place]})
        experience = Experience.join(list(collected.values()))
        parts = {name: dataclasses.replace(one, episodes=[]) for name, one in by_policy(experience).items()}
        for slot, checksum in self._ask_each("learn", {slot: {"parts": parts} for slot in collected}).items():
            slot.version = checksum
        return experience


class Evaluator(Replica):
    def collect(self, learner: LearnerCopy | None, progress: float, seeds: np.ndarray) -> Experience:  # type: ignore[override]
        self.follow(learner, progress)
        return try_pairs(self.collector, seeds)

    def learn(self, parts: dict[str, Experience]) -> int:
        for name, part in parts.items():
            if part.steps:
                self.agent.policies[name].update(part)
        return LearnerCopy.of(self.agent).checksum()
