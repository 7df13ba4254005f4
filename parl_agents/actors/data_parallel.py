"""Data-parallel learning, as in DD-PPO (Wijmans et al., 2020): actors learn, and average their gradients.

The run's own process is not in their group, so no worker can block it. It keeps the last whole update.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from parl_agents._runtime import limit_cores
from parl_agents.actors.collector import ActorSpec
from parl_agents.actors.local_mesh import LocalMesh
from parl_agents.actors.pool import ActorSlot
from parl_agents.actors.replicas import LearnerCopy, Replica, Replicas, checksum_of
from parl_agents.backend.mesh import SECONDS_TO_WAIT, GroupBroken, Mesh
from parl_agents.data.rollout import Experience, Rollout
from parl_agents.errors import TrainingError
from parl_agents.settings.groups import ActorSettings
from parl_agents.workers.links import Host, Link

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent

_log = logging.getLogger(__name__)
_SECONDS_OF_GRACE = 1.5 * SECONDS_TO_WAIT
"""The others wait for a worker that is frozen or cut off, and must not be taken for lost themselves."""


class Learned(NamedTuple):
    """An algorithm's weights and state after an update that the workers made among themselves."""

    weights: dict[str, np.ndarray]
    state: dict[str, np.ndarray]
    metrics: dict[str, float]

    def apply(self, algorithm: Any) -> dict[str, float]:
        """Bring the learner's algorithm to that state, and return the update's metrics."""
        algorithm.set_weights(self.weights)
        algorithm.set_state(self.state)
        return dict(self.metrics)


class Answer(NamedTuple):
    """A worker's answer to an update. Only the first worker sends what was learned."""

    broken_by: str = ""
    parameters: int | None = None
    """The checksum of the worker's trained parameters. Another kind of CPU may round them differently."""
    learned: dict[str, Learned] | None = None
    checksum: int | None = None
    """The checksum of the first worker's whole `LearnerCopy`."""


class DataParallel(Replicas):
    """The run's end of a group of workers. It forms the group anew whenever one of them is replaced."""

    def __init__(
        self, agent: LearningAgent, host: Host, specs: Sequence[ActorSpec], settings: ActorSettings
    ) -> None:
        share = settings.envs_per_process / settings.num_envs
        super().__init__(agent, host, functools.partial(LearningWorker, share=share), specs, settings)
        self._supervisor.grace["learn"] = _SECONDS_OF_GRACE
        self._max_restarts = settings.max_restarts
        self._group: list[Link | None] = []
        self._learning_share = 0.0

    def next(self) -> Experience:
        """Let the workers collect and learn. The experience holds the result, for `agent.update` to take."""
        for _ in range(self._max_restarts + 1):
            started = time.perf_counter()
            collected, halfway = self._collect(lambda *_: {}), time.perf_counter()
            experience, workers = Experience.join(list(collected.values())), list(collected)
            outcome = self._learn(workers, experience)
            if outcome.learned is not None:
                self._learning_share = 1 - (halfway - started) / (time.perf_counter() - started)
                return _with_learned(experience, outcome.learned)
            self._dropped += len(workers)
            _log.warning("An update is lost. The actors that are left go on from the one before.")
        raise TrainingError(
            f"The actors failed to average their gradients {self._max_restarts + 1} times in a row: "
            f"{outcome.broken_by}. They must reach each other, and take equally many gradient steps."
        )

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"learning_share": self._learning_share}

    def _poll(self) -> tuple[ActorSlot, Any] | None:
        """Waiting in vain says nothing of how long an update takes, so it extends no worker's deadline."""
        slowest, delivery = dict(self._supervisor.slowest), super()._poll()
        if delivery and isinstance(delivery[1], Answer) and delivery[1].broken_by:
            self._supervisor.slowest = slowest
        return delivery

    def _learn(self, workers: list[ActorSlot], experience: Experience) -> Answer:
        lost, links = Answer("one of them was lost"), [slot.link for slot in workers]
        addresses = None
        if links != self._group:
            self._group = []  # Asking for new meshes ends the old group, even if no new one comes of it.
            opened = self._ask_each("open_mesh", {slot: {"on_cluster": bool(slot.host)} for slot in workers})
            if links != [slot.link for slot in workers]:
                return lost
            addresses = [opened[slot] for slot in workers]
        statistics = {name: part.statistics for name, part in experience.parts().items() if part.steps}
        common = {"addresses": addresses, "statistics": statistics}
        answers: dict[ActorSlot, Answer] = self._ask_each(
            "learn", {slot: common | {"reports": slot is workers[0]} for slot in workers}
        )
        first, whole = (
            answers.get(workers[0], lost),
            [slot for slot in answers if not answers[slot].broken_by],
        )
        for slot in workers:
            agrees = slot in whole and answers[slot].parameters == first.parameters
            slot.version = first.checksum if agrees else None
        self._group = links if whole == list(answers) else []
        return first


def _with_learned(experience: Experience, learned: dict[str, Learned]) -> Experience:
    return experience.with_parts(lambda name, _: {"batches": [learned[name]] if name in learned else []})


def _cluster_mesh() -> Mesh:
    from parl_agents.cluster.mesh import ClusterMesh  # It needs the `cluster` extra.

    return ClusterMesh()


class LearningWorker(Replica):
    """A worker with at most `share` of the environments, which fills that share of each minibatch."""

    def __init__(self, spec: ActorSpec, share: float) -> None:
        from parl_agents.algorithms.learner import Peers

        limit_cores(spec.threads)
        super().__init__(spec)
        self._peers = Peers()
        self._mesh: Mesh | None = None
        for policy in self.agent.policies.values():
            policy.alg.peers = self._peers
            if size := getattr(policy.alg.settings, "minibatch_size", None):
                own = {"minibatch_size": math.ceil(round(size * share, 6))}
                policy.alg.settings = policy.alg.settings.model_copy(update=own)

    def collect(self, learner: LearnerCopy | None, progress: float) -> Experience:  # type: ignore[override]
        self.follow(learner, progress)
        self._experience = self.collector.collect(0)
        return self._experience.with_parts(lambda *_: {"rollouts": []})

    def open_mesh(self, on_cluster: bool) -> Any:
        """Leave the last group, and return the address at which this worker waits for the next one."""
        if self._mesh:
            self._mesh.close()
        self._mesh = self._peers.mesh = _cluster_mesh() if on_cluster else LocalMesh()
        return self._mesh.address

    def learn(self, addresses: list[Any] | None, statistics: dict[str, list[Any]], reports: bool) -> Answer:
        """Learn from the last rollout, with the group.

        `addresses` are those of a new group, and `statistics` are all workers' for each policy with steps.
        """
        metrics = {}
        try:
            if addresses:
                self._peers.mesh.join(addresses)
            for name, measured in statistics.items():
                own = self._experience.parts()[name]
                rollout = self._as_large_as_any(Rollout.join(own.rollouts))
                own = dataclasses.replace(own, rollouts=[rollout], statistics=measured)
                metrics[name] = self.agent.policies[name].update(own)
        except GroupBroken as error:
            self._peers.mesh.close()
            return Answer(str(error))
        if not reports:
            return Answer("", self._checksum_of_parameters())
        copy, policies = LearnerCopy.of(self.agent), self.agent.policies
        learned = {
            name: Learned(policies[name].alg.get_weights(), copy.states[name], metrics[name])
            for name in metrics
        }
        return Answer("", self._checksum_of_parameters(), learned, copy.checksum())

    def _checksum_of_parameters(self) -> int:
        algorithms = [policy.alg for policy in self.agent.policies.values()]
        groups = [one.names for algorithm in algorithms for one in algorithm.engine.optimizers.values()]
        return checksum_of(*({name: one.numpy() for name, one in group.items()} for group in groups))

    def _as_large_as_any(self, rollout: Rollout) -> Rollout:
        """Pad it with steps that are not valid, so that all workers cut equally many minibatches."""
        steps, columns = self._peers.mesh.all_gather(np.array(rollout.valid.shape)).max(0).tolist()
        one = rollout.select(lambda x: x[:, :1], lambda x: x[:1], None)
        one = dataclasses.replace(one, valid=np.zeros_like(one.valid), truncated=np.zeros_like(one.valid))
        return Rollout.join([rollout, *[one] * (columns - rollout.valid.shape[1])]).padded(steps)
