"""The family of evolution strategies. Actors get seeds, give returns, and repeat each update."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from parl_agents.actors.base import Actors
from parl_agents.actors.collector import ActorSpec, Collector, EpisodeCollector
from parl_agents.actors.hosts import InProcess
from parl_agents.actors.replicas import LearnerCopy, Replica, Replicas
from parl_agents.config import env_counts
from parl_agents.config.config import Config
from parl_agents.config.recipes import Recipe
from parl_agents.data.rollout import Experience, Trial
from parl_agents.envs.spec import EnvironmentSpec
from parl_agents.errors import InputError
from parl_agents.families.base import Family
from parl_agents.families.memory_check import BYTES_FOR_AN_EPISODE, Footprint
from parl_agents.settings.groups import ActorSettings
from parl_agents.workers.links import Host

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent


class EvolutionFamily(Family):
    """The family of ES and its subclasses, which learn from the returns of perturbed weights."""

    def defaults(
        self, recipe: Recipe, tuned: Mapping[str, Any], given: Mapping[str, Any], environment: EnvironmentSpec
    ) -> dict[str, Any]:
        adapted = super().defaults(recipe, tuned, given, environment)
        return adapted | env_counts.for_whole_episodes(environment, tuned)

    def resumed(self, config: Config, changes: Mapping[str, Any], flat: dict[str, Any]) -> dict[str, Any]:
        """An actor plays each trial in all of its environments, so it keeps as many as it had."""
        if "actors" not in changes or "num_envs" in changes:
            return super().resumed(config, changes, flat)
        return flat | {"num_envs": config.actors.envs_per_process * max(1, env_counts.count(flat, "actors"))}

    def memory_needs(self, footprint: Footprint) -> dict[str, int]:
        population = footprint.config.learner.population
        return {footprint.named("episodes", "population"): population * BYTES_FOR_AN_EPISODE}

    def least_rollout_steps(self, config: Config) -> int:
        return 1

    def check_actors(self, agent: LearningAgent, settings: ActorSettings) -> None:
        super().check_actors(agent, settings)
        if settings.overlap:
            raise InputError(
                "Evolution strategies perturb the newest weights, so acting cannot overlap with learning. "
                "Set overlap=false."
            )
        if (population := agent.alg.settings.population) < 2 * settings.actors:
            raise InputError(
                f"Each actor tries a mirrored pair, so {settings.actors} actors need a population of "
                f"{2 * settings.actors}, not {population}. Raise population, or use fewer actors."
            )

    def collector(self, agent: LearningAgent) -> type[Collector]:
        return EpisodeCollector

    def make_actors(
        self, agent: LearningAgent, specs: Sequence[ActorSpec], host: Host | None, settings: ActorSettings
    ) -> Actors:
        if host is None:
            return PopulationInProcess(agent, specs[0])
        return Population(agent, host, Evaluator, specs, settings)


def draw_seeds(agent: LearningAgent) -> np.ndarray:
    """Draw the seeds of one update's noise, as [pairs, policies]."""
    return np.random.randint(
        2**63, size=(agent.alg.settings.population // 2, len(agent.policies)), dtype=np.int64
    )


def try_pairs(collector: Collector, seeds: np.ndarray) -> Experience:
    """Play whole episodes with each row's noise added to the weights, and subtracted.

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
            for name, part in Experience.join(games).parts().items():
                returns[name].append(policies[name].alg.fitness(*part.rollouts))
            played += [one.with_parts(lambda *_: {"rollouts": []}) for one in games]
        for name in policies:
            if not np.isnan(returns[name]).any():
                trials[name].append(Trial(seed_of[name], *returns[name]))
    joined = dataclasses.replace(Experience.join(played), warnings=played[-1].warnings)
    return joined.with_parts(lambda name, part: {"batches": trials[name], "statistics": _merged(part)})


def _merged(part: Experience) -> list[dict[str, Any]]:
    each = part.statistics
    return [
        {path: functools.reduce(type(each[0][path]).merge, (one[path] for one in each)) for path in each[0]}
    ]


class PopulationInProcess(InProcess):
    """The learner's own agent tries all pairs."""

    def next(self) -> Experience:
        agent = self._collector.agent
        weights = agent.get_weights()
        try:
            return try_pairs(self._collector, draw_seeds(agent))
        except KeyboardInterrupt:  # It may have come while the noise was being taken off.
            agent.set_weights(weights)
            raise


class Population(Replicas):
    """The pairs are divided among the actors that are there. A lost one costs its own."""

    def next(self) -> Experience:
        seeds = draw_seeds(self._agent)
        collected = self._collect(lambda place, count: {"seeds": np.array_split(seeds, count)[place]})
        experience = Experience.join(list(collected.values()))
        parts = {name: dataclasses.replace(one, episodes=[]) for name, one in experience.parts().items()}
        for slot, checksum in self._ask_each("learn", {slot: {"parts": parts} for slot in collected}).items():
            slot.version = checksum
        return experience


class Evaluator(Replica):
    """One actor of a `Population`."""

    def collect(self, learner: LearnerCopy | None, progress: float, seeds: np.ndarray) -> Experience:  # type: ignore[override]
        self.follow(learner, progress)
        return try_pairs(self.collector, seeds)

    def learn(self, parts: dict[str, Experience]) -> int:
        for name, part in parts.items():
            if part.steps:
                self.agent.policies[name].update(part)
        return LearnerCopy.of(self.agent).checksum()
