"""Actors outside the learner's process: who collects when, and with which weights."""

from __future__ import annotations

import dataclasses
import logging
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parl_agents._runtime import seed_everything
from parl_agents.actors.base import Actors
from parl_agents.actors.collector import ActorSpec
from parl_agents.data.rollout import Experience
from parl_agents.envs.calls import call_key
from parl_agents.errors import InputError, TrainingError
from parl_agents.settings.groups import ActorSettings
from parl_agents.workers.links import Called, Failure, Host, Lost, Placed, Ready, Request, Waiting, dumps
from parl_agents.workers.supervisor import Slot, Supervisor

_log = logging.getLogger(__name__)
_MOST_ROUNDS_OF_LAG = 20
_SECONDS_AFTER_FAILED_START = 10.0


class Actor:
    """An actor in a worker: a collector with an agent of its own. A `Request` names one of its methods."""

    def __init__(self, spec: ActorSpec) -> None:
        import paddle

        paddle.set_device("cpu")
        spec.environment.warn.silent = True  # The learner gives the warnings.
        seed_everything(spec.env_seeds[0])
        self.agent = spec.make_agent()
        self.collector = spec.collector(self.agent, spec)

    def collect(self, weights: dict[str, np.ndarray] | None, version: int, progress: float) -> Experience:
        """Collect a rollout with `weights`, which is None if the actor has this version already."""
        if weights is not None:
            self.agent.set_weights(weights)
        self.agent.alg.set_progress(progress)
        return self.collector.collect(version)

    def call(self, call: bytes) -> Called:
        """Call a method of each environment. `call` has its name, arguments and keywords, pickled."""
        try:
            name, args, kwargs = pickle.loads(call)
            return Called(dumps(self.collector.call(name, *args, **kwargs)))
        except (Exception, SystemExit) as error:
            return Called(Failure.of(error))

    def close(self) -> None:
        """Close the environments."""
        self.collector.close()


@dataclasses.dataclass(eq=False)
class ActorSlot(Slot):
    """A share of the environments, and the actor that has it now."""

    number: int
    spec: ActorSpec
    version: int | None = None
    """The version of the weights that the actor has."""

    def __str__(self) -> str:
        return f"Actor {self.number}{self.host and f' on {self.host}'}"


class RemoteActors(Actors):
    """The base of all actors in other processes. It replaces lost ones, and has their metrics and `call`.

    Each actor is what `make_actor` returns for its spec. The constructor returns once each actor is ready
    or waits for a CPU, and at least one is ready.
    """

    def __init__(
        self, host: Host, make_actor: Callable[..., Any], specs: Sequence[ActorSpec], settings: ActorSettings
    ) -> None:
        super().__init__()
        self._host, self._make_actor, self._environment = host, make_actor, specs[0].environment
        self._supervisor = Supervisor[ActorSlot](
            host, "actor", settings.actor_timeout, settings.cluster_timeout
        )
        self._calls: dict[tuple[str, ...], bytes] = {}
        self._unused: dict[ActorSlot, tuple[Any, Experience]] = {}
        """Rollouts that have arrived, each with the version of the weights that acted."""
        self._max_restarts = settings.max_restarts
        self._restarts = self._losses = self._dropped = 0
        self._has_begun, self._why_waiting, self._last_warning = False, "", ""
        try:
            for number, spec in enumerate(specs):
                self._start_actor(ActorSlot(number, spec))
            while self._supervisor.having("placing", "starting") or not self._supervisor.having("idle"):
                self._next_answer()
        except BaseException:
            self._supervisor.close()
            raise
        self._has_begun = True
        self._warn_of_missing()
        self._steps, self._steps_since = [0] * len(specs), time.monotonic()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        try:
            call = dumps((name, args, kwargs))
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
        key = call_key(name, args, kwargs)
        self._calls.pop(key, None)  # The calls stay in the order in which they were made.
        self._calls[key] = call
        return results

    def metrics(self) -> dict[str, float]:
        seconds = max(time.monotonic() - self._steps_since, 1e-6)
        rates = {f"actor_{i}/steps_per_second": steps / seconds for i, steps in enumerate(self._steps)}
        self._steps, self._steps_since = [0] * len(self._steps), time.monotonic()
        return {
            "actors": len(self._supervisor.having("idle", "busy")),
            "actor_restarts": self._restarts,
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
        """Wait briefly for the next answer, and return it. A rollout goes to `_unused` instead."""
        if not (delivery := self._next_answer()) or delivery[0].method != "collect":
            return delivery
        slot, experience = delivery
        if self._host.is_elastic:
            self._losses = 0
        for message in experience.warnings:
            self._environment.warn(message)
        self._steps[slot.number] += experience.steps
        self._unused[slot] = slot.version, experience
        return None

    def _next_answer(self) -> tuple[ActorSlot, Any] | None:
        """Deal with the supervisor's next message, and return it if it is an answer."""
        supervisor = self._supervisor
        if not (delivery := supervisor.poll()):
            return None
        slot, message = delivery
        if isinstance(message, Waiting):
            self._why_waiting = message.reason
            self._warn_of_missing()
        elif isinstance(message, Ready):
            if self._has_begun:
                ready = len(supervisor.having("idle", "busy"))
                self._warn_once(f"{slot} is ready: {ready} of {len(supervisor.slots)} actors.")
        elif isinstance(message, Lost):
            self._replace(slot, message.reason)
        elif isinstance(message, Failure):
            if not (self._has_begun and slot.state == "starting" and self._host.is_elastic):
                raise message.error(str(slot), slot.host)
            # A badly set up host that joins late must not end a run that the others can carry.
            self._replace(slot, f"it could not start. {message.description}", _SECONDS_AFTER_FAILED_START)
        elif not isinstance(message, Placed):
            return delivery
        return None

    def _start_actor(self, slot: ActorSlot, delay: float = 0.0) -> None:
        try:
            pickled = dumps((self._make_actor, slot.spec))
        except Exception as error:
            raise InputError(
                f"The environment or the model cannot be sent to other processes: {error}. Set actors=0."
            ) from error
        self._supervisor.start(slot, pickled, delay)

    def _replace(self, slot: ActorSlot, reason: str, delay: float = 0.0) -> None:
        news = f"{slot} is gone: {reason.rstrip('.')}."
        self._losses += 1
        if self._losses > self._max_restarts * (len(self._supervisor.slots) if self._host.is_elastic else 1):
            raise TrainingError(f"{news} It is not replaced, as max_restarts={self._max_restarts}.")
        self._warn_once(f"{news} A new one takes its place.")
        self._restarts += 1
        slot.spec, slot.version = slot.spec.renewed(), None
        self._start_actor(slot, delay)

    def _warn_of_missing(self) -> None:
        supervisor = self._supervisor
        if (missing := len(supervisor.having("waiting"))) and not supervisor.having("placing"):
            self._warn_once(
                f"{missing} of {len(supervisor.slots)} actors are missing: {self._why_waiting}. "
                "They start as CPUs come free, or as hosts join with `parl-agents cluster join`."
            )

    def _warn_once(self, line: str) -> None:
        if line != self._last_warning:
            _log.warning(line)
        self._last_warning = line


class ActorPool(RemoteActors):
    """Actors that are sent the learner's weights, and answer with experience.

    Each has at most one rollout under way or waiting, which bounds memory and lag.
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
