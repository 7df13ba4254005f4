"""Divides the environments among actors, and starts them where the settings say."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents._runtime import cores
from parl_agents.actors.base import Actors
from parl_agents.actors.collector import ActorSpec
from parl_agents.actors.runner import open_runner
from parl_agents.cluster.host import ClusterHost
from parl_agents.cluster.shipping import Shipment
from parl_agents.data.rollout import Experience
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.settings.groups import ActorSettings
from parl_agents.workers.links import Host
from parl_agents.workers.processes import ProcessHost

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent


def start_actors(
    agent: LearningAgent,
    make_agent: Callable[[], LearningAgent],
    environment: Environment,
    *,
    seed: int = 0,
    **settings: Any,
) -> Actors:
    """Start actors for the learner's `agent`. Other keywords are actor settings.

    In the learner's process `agent` itself acts; each other actor calls `make_agent` for its own.
    If `agent` centres frames and has no mean frame yet, it gets one here, from random play.
    """
    s = ActorSettings.parse(settings)
    family = agent.family
    family.check_actors(agent, s)
    fit_mean_frame(agent, environment, seed, s.num_envs // max(1, s.actors))
    shares = np.array_split(env_seeds(seed, Stream.TRAINING, s.num_envs), max(1, s.actors))
    threads = 1 if s.cluster else max(1, cores() // len(shares))
    common = {"collector": family.collector(agent), "overlaps": s.overlap and s.actors > 0}
    starts = itertools.accumulate(map(len, shares), initial=0)
    specs = [
        ActorSpec(
            make_agent, environment.starting_at(start), own.tolist(), s.rollout_steps, threads, **common
        )
        for own, start in zip(shares, starts, strict=False)
    ]
    return family.make_actors(agent, specs, _host(s, environment), s)


def _host(s: ActorSettings, environment: Environment) -> Host | None:
    if s.cluster:
        frames = environment.settings.frame_stack or 1
        return ClusterHost(s.cluster, s.cluster_key, Shipment(s.cluster_files), frames)
    return ProcessHost() if s.actors else None


class InProcess(Actors):
    """The learner's own agent acts, so it always has the newest weights."""

    def __init__(self, agent: LearningAgent, spec: ActorSpec) -> None:
        super().__init__()
        self._collector = spec.collector(agent, spec)

    def sync(self, agent: LearningAgent) -> None:
        self.publish({})

    def next(self) -> Experience:
        return self._collector.collect(self._version)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._collector.call(name, *args, **kwargs)

    def snapshot(self) -> Any:
        return self._collector.snapshot()

    def restore(self, snapshot: Any) -> bool:
        return snapshot is not None and self._collector.restore(snapshot)

    def close(self) -> None:
        self._collector.close()


_MOST_ENVS, _STEPS, _STEPS_AT_ONCE = 4, 3200, 200


def fit_mean_frame(
    agent: LearningAgent, environment: Environment, seed: int, num_envs: int = _MOST_ENVS
) -> None:
    """Play 3,200 steps of each task if the agent needs a mean frame. They are not learned from, or counted.

    `num_envs` is how many environments a process has in training: a simulator may allow no more.
    """
    needy = {
        name: agent.policies[policy].preprocessing.observations for name, policy in agent.policy_of.items()
    }
    if not (
        needy := {name: observations for name, observations in needy.items() if observations.needs_frames}
    ):
        return
    # An untrained policy is close to uniform, and unlike a space's own samples it obeys masks.
    count = _MOST_ENVS if environment.is_stock_atari else min(num_envs, _MOST_ENVS)
    count = 1 if environment.tasks and environment.is_instance else count
    seeds = env_seeds(seed, Stream.RANDOM_PLAY, count)
    for task in environment.tasks.values() or [environment]:
        with contextlib.closing(open_runner(agent, task, seeds, cores())) as runner:
            for _ in range(_STEPS // _STEPS_AT_ONCE):
                steps = [runner.step()[1] for _ in range(_STEPS_AT_ONCE // count)]
                for name in filter(steps[0].__contains__, needy):  # A turn-based game has one of each policy.
                    needy[name].fit_frames(nests.concatenate([step[name].observed.obs for step in steps]))
