"""Divides the environments among actors, and starts them where the settings say."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from parl_agents._runtime import cores
from parl_agents.actors import data_parallel, evolution
from parl_agents.actors.base import Actors
from parl_agents.actors.collector import ActorSpec, Collector
from parl_agents.actors.pool import ActorPool
from parl_agents.actors.random_play import fit_mean_frame
from parl_agents.cluster.host import ClusterHost
from parl_agents.cluster.shipping import Shipment
from parl_agents.data.rollout import Experience
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.settings.groups import ActorSettings
from parl_agents.workers.processes import ProcessHost

if TYPE_CHECKING:
    from parl_agents.agents.interface import LearningAgent


def start_actors(
    agent: LearningAgent,
    make_agent: Callable[[], LearningAgent],
    environment: Environment,
    *,
    seed: int = 0,
    **settings: Any,
) -> Actors:
    """Actors for the learner's `agent`. Other keywords are actor settings.

    In the learner's process `agent` itself acts; each other actor calls `make_agent` for its own.
    If `agent` centres frames and has no mean frame yet, it gets one here, from random play.
    """
    s = ActorSettings.parse(settings)
    if s.data_parallel:
        data_parallel.check(agent, s)
    if agent.alg.perturbs_weights:
        evolution.check(agent, s)
    fit_mean_frame(agent, environment, seed, s.num_envs // max(1, s.actors))
    shares = np.array_split(env_seeds(seed, Stream.TRAINING, s.num_envs), max(1, s.actors))
    threads = 1 if s.cluster else max(1, cores() // len(shares))
    specs = [ActorSpec(make_agent, environment, share.tolist(), s.rollout_steps, threads) for share in shares]
    if not s.actors:
        return (PopulationInProcess if agent.alg.perturbs_weights else InProcess)(Collector(agent, specs[0]))
    frames = environment.settings.frame_stack or 1
    host = (
        ClusterHost(s.cluster, s.cluster_key, Shipment(s.cluster_files), frames)
        if s.cluster
        else ProcessHost()
    )
    if agent.alg.perturbs_weights:
        return evolution.Population(agent, host, specs, s)
    if s.data_parallel:
        return data_parallel.DataParallel(agent, host, specs, s)
    return ActorPool(host, specs, 1 if agent.alg.asynchronous else s.actors, s)


class InProcess(Actors):
    """The learner's own agent acts, so it always has the newest weights."""

    takes_weights = False

    def __init__(self, collector: Collector) -> None:
        super().__init__()
        self._collector = collector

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


class PopulationInProcess(InProcess):
    def next(self) -> Experience:
        agent = self._collector.agent
        weights = agent.get_weights()
        try:
            return evolution.try_pairs(self._collector, evolution.draw_seeds(agent))
        except KeyboardInterrupt:  # It may have come while the noise was being taken off.
            agent.set_weights(weights)
            raise
