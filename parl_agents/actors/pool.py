"""Actors outside the learner's process: who collects when, and with which weights."""

from __future__ import annotations

import dataclasses
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from parl_agents.actors.base import Actors
from parl_agents.actors.collector import ActorSpec
from parl_agents.actors.links import Called, Failure, Host, Request
from parl_agents.actors.remote import Actor
from parl_agents.actors.supervisor import ActorSlot, ActorSupervisor
from parl_agents.data.rollout import Experience
from parl_agents.envs.copies import call_key
from parl_agents.errors import InputError
from parl_agents.settings.groups import ActorSettings

_MOST_ROUNDS_OF_LAG = 20


class RemoteActors(Actors):
    """What all actors in other processes share: their supervisor, their metrics, and `call`."""

    def __init__(
        self, host: Host, make_actor: Callable[..., Any], specs: Sequence[ActorSpec], settings: ActorSettings
    ) -> None:
        super().__init__()
        self._host, self._environment = host, specs[0].environment
        self._supervisor = ActorSupervisor(host, make_actor, specs, settings)
        self._calls: dict[tuple[str, ...], bytes] = {}
        self._unused: dict[ActorSlot, tuple[Any, Experience]] = {}
        """Rollouts that have arrived, each with the version of the weights that acted."""
        self._dropped = 0
        self._steps, self._steps_since = [0] * len(specs), time.monotonic()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        try:
            call = cloudpickle.dumps((name, args, kwargs))
        except Exception as error:
            raise InputError(
                f"The arguments of {name} cannot be sent to other processes: {error}."
            ) from error
        supervisor, answers = self._supervisor, dict[ActorSlot, Called]()

        def awaited() -> list[ActorSlot]:
            """A worker process is soon replaced, but a cluster may have no CPU for long."""
            slots = supervisor.having("idle", "busy") if self._host.is_elastic else supervisor.slots
            return [slot for slot in slots if slot not in answers]

        while slots := awaited():
            for slot in slots:
                if slot.state == "idle":
                    self._ask(slot, "call", call=call)
            if delivery := self._poll():
                answers[delivery[0]] = delivery[1]
        results = []
        for slot in supervisor.slots:
            if slot not in answers:
                results += [None] * len(slot.spec.env_seeds)
            elif isinstance(pickled := answers[slot].pickled_results, Failure):
                raise pickled.error(f"{name} in {str(slot).lower()}", slot.host)
            else:
                results += pickle.loads(pickled)
        self._calls.pop(key := call_key(name, args, kwargs), None)  # They stay in the order of their making.
        self._calls[key] = call
        return results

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

    def _ask(self, slot: ActorSlot, method: str, **arguments: Any) -> None:
        missed = () if slot.method else tuple(self._calls.values())
        self._supervisor.ask(slot, Request(method, arguments, missed))

    def _poll(self) -> tuple[ActorSlot, Any] | None:
        """The next answer, unless it is a rollout: that goes to `_unused`."""
        if not (delivery := self._supervisor.poll()) or delivery[0].method != "collect":
            return delivery
        slot, experience = delivery
        for message in experience.warnings:
            self._environment.warn(message)
        self._steps[slot.number] += experience.steps
        self._unused[slot] = slot.version, experience
        return None


class ActorPool(RemoteActors):
    """Each actor has at most one rollout under way or waiting, which bounds memory and lag.

    `next` gives `parts` answers as one. With `overlap`, an actor goes on as soon as its answer is
    taken. Without, it waits for the weights that were learned from it, and a missing actor is left out.
    """

    def __init__(self, host: Host, specs: Sequence[ActorSpec], parts: int, settings: ActorSettings) -> None:
        super().__init__(host, Actor, specs, settings)
        self._parts, self._overlap = parts, settings.overlap
        usual = _MOST_ROUNDS_OF_LAG * len(specs) // parts
        self._max_lag = usual if settings.max_lag is None else settings.max_lag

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
        while len(answers) < self._parts and (not answers or self._unused or self._supervisor.having("busy")):
            if not self._unused:
                self._poll()
            if slot := next(iter(self._unused), None):
                version, experience = self._unused.pop(slot)
                if (lag := self._version - version) > self._max_lag:
                    self._dropped += 1
                else:
                    answers.append((slot.number, dataclasses.replace(experience, lag=lag)))
            if self._overlap or not answers:
                self._ask_idle()
        # In the actors' order, not that of arrival, so that a synchronous run is repeatable.
        return Experience.join([experience for _, experience in sorted(answers, key=lambda one: one[0])])

    def _ask_idle(self) -> None:
        for slot in self._supervisor.having("idle"):
            if slot not in self._unused:
                weights = None if slot.version == self._version else self._weights
                slot.version = self._version
                self._ask(slot, "collect", weights=weights, version=self._version, progress=self._progress)
