"""Actors that each hold a copy of the learner and repeat its updates, so that weights need not travel."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from parl_agents.actors.collector import ActorSpec
from parl_agents.actors.pool import Actor, ActorSlot, RemoteActors
from parl_agents.data.rollout import Experience
from parl_agents.settings.groups import ActorSettings
from parl_agents.workers.links import Host

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent


class LearnerCopy(NamedTuple):
    """The weights and the algorithms' states that make a copy equal to the learner."""

    weights: dict[str, np.ndarray]
    states: dict[str, dict[str, np.ndarray]]
    """By policy, that of its algorithm."""

    @staticmethod
    def of(agent: LearningAgent) -> LearnerCopy:
        """Take them from an agent."""
        states = {name: policy.alg.get_state() for name, policy in agent.policies.items()}
        return LearnerCopy(agent.actor_weights(), states)

    def checksum(self) -> int:
        """Return a number that differs between copies that differ."""
        return checksum_of(self.weights, *self.states.values())


def checksum_of(*groups: Mapping[str, np.ndarray]) -> int:
    """Return the CRC of arrays and their names."""
    found = 0
    for arrays in groups:
        for name in sorted(arrays):
            found = zlib.crc32(np.ascontiguousarray(arrays[name]).data, zlib.crc32(name.encode(), found))
    return found


class Replica(Actor):
    """An actor that holds a copy of the learner."""

    def follow(self, learner: LearnerCopy | None, progress: float) -> None:
        """Become equal to `learner`, which is None if this copy still is."""
        if learner:
            self.agent.set_weights(learner.weights)
            for name, policy in self.agent.policies.items():
                for scheduled in policy.alg.scheduled():  # A value that a callback set may have been lifted.
                    vars(policy.alg).pop(scheduled, None)
                policy.alg.set_state(learner.states[name])
        self.agent.alg.set_progress(progress)


class Replicas(RemoteActors):
    """Actors that hold copies of the learner.

    An actor's `version` is the checksum of its copy, and it gets the learner's anew whenever they differ.
    """

    def __init__(
        self,
        agent: LearningAgent,
        host: Host,
        make_actor: Callable[..., Replica],
        specs: Sequence[ActorSpec],
        settings: ActorSettings,
    ) -> None:
        super().__init__(host, make_actor, specs, settings)
        self._agent = agent

    def sync(self, agent: LearningAgent) -> None:
        """Do nothing, as `_collect` finds the copies that differ."""

    def _collect(self, arguments: Callable[[int, int], dict[str, Any]]) -> dict[ActorSlot, Experience]:
        """Collect from the actors that are there, in their order. The i-th of n gets `arguments(i, n)`."""
        learner = LearnerCopy.of(self._agent)
        version, supervisor = learner.checksum(), self._supervisor
        while not self._unused:
            while not (slots := supervisor.having("idle")):
                self._poll()
            for place, slot in enumerate(slots):
                sent, slot.version = None if slot.version == version else learner, version
                own = arguments(place, len(slots))
                self._ask(slot, "collect", learner=sent, progress=self._agent.alg.progress, **own)
            while supervisor.having("busy"):
                self._poll()
            # One that was lost after its answer cannot learn from it.
            self._unused = {slot: one for slot, one in self._unused.items() if slot.version == version}
        answers, self._unused = self._unused, {}
        return {slot: answers[slot][1] for slot in supervisor.slots if slot in answers}

    def _ask_each(self, method: str, arguments: Mapping[ActorSlot, dict[str, Any]]) -> dict[ActorSlot, Any]:
        """Call a method of these actors, and return the answers of those that are not lost meanwhile."""
        for slot, own in arguments.items():
            self._ask(slot, method, **own)
        answers = {}
        while self._supervisor.having("busy"):
            if delivery := self._poll():
                answers[delivery[0]] = delivery[1]
        return {slot: answer for slot, answer in answers.items() if slot.method == method}
