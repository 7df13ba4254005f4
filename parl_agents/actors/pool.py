"""Actors outside the learner's process: who collects when, and with which weights."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence

import numpy as np

from parl_agents.actors.base import Actors
from parl_agents.actors.collector import ActorSpec
from parl_agents.actors.links import Host, Request
from parl_agents.actors.supervisor import ActorSupervisor
from parl_agents.data.rollout import Experience
from parl_agents.errors import InputError
from parl_agents.settings.groups import ActorSettings

_MOST_ROUNDS_OF_LAG = 20


class ActorPool(Actors):
    """Each actor has at most one rollout under way or waiting, which bounds memory and lag.

    `next` gives `parts` answers as one. With `overlap`, an actor goes on as soon as its answer is
    taken. Without, it waits for the weights that were learned from it, and a missing actor is left out.
    """

    def __init__(self, host: Host, specs: Sequence[ActorSpec], parts: int, settings: ActorSettings) -> None:
        super().__init__()
        self._host, self._parts, self._overlap = host, parts, settings.overlap
        usual = _MOST_ROUNDS_OF_LAG * len(specs) // parts
        self._max_lag = usual if settings.max_lag is None else settings.max_lag
        self._supervisor = ActorSupervisor(host, specs, settings)
        self._dropped, self._environment = 0, specs[0].environment
        self._steps, self._steps_since = [0] * len(specs), time.monotonic()

    def publish(self, weights: dict[str, np.ndarray], progress: float = 0.0) -> None:
        old = self._weights or {}
        if old.keys() == weights.keys() and all(np.array_equal(old[name], weights[name]) for name in old):
            self._progress = progress
        else:
            super().publish({name: array.copy() for name, array in weights.items()}, progress)

    def next(self) -> Experience:
        if self._weights is None:
            raise InputError("Publish weights before asking for experience.")
        answers: list[tuple[int, Experience]] = []
        self._ask_idle()
        while len(answers) < self._parts and (not answers or self._supervisor.having("busy")):
            if delivery := self._supervisor.poll():
                slot, experience = delivery
                for message in experience.warnings:
                    self._environment.warn(message)
                assert slot.version is not None
                self._steps[slot.number] += experience.steps
                if (lag := self._version - slot.version) > self._max_lag:
                    self._dropped += 1
                else:
                    answers.append((slot.number, dataclasses.replace(experience, lag=lag)))
            if self._overlap or not answers:
                self._ask_idle()
        # In the actors' order, not that of arrival, so that a synchronous run is repeatable.
        return Experience.join([experience for _, experience in sorted(answers, key=lambda one: one[0])])

    def metrics(self) -> dict[str, float]:
        seconds = max(time.monotonic() - self._steps_since, 1e-6)
        rates = {f"actor_{i}/steps_per_second": steps / seconds for i, steps in enumerate(self._steps)}
        self._steps, self._steps_since = [0] * len(self._steps), time.monotonic()
        return {
            "actors": len(self._supervisor.having("idle", "busy")),
            "actor_restarts": self._supervisor.restarts,
            "dropped_rollouts": self._dropped,
            **(self._host.traffic.totals if self._host.traffic else {}),
            **rates,
        }

    def close(self) -> None:
        self._supervisor.close()

    def _ask_idle(self) -> None:
        for slot in self._supervisor.having("idle"):
            weights = None if slot.version == self._version else self._weights
            self._supervisor.ask(slot, Request(weights, self._version, self._progress))
