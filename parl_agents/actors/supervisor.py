"""Which actors there are: starts them, holds them to their deadlines, and replaces the lost ones."""

from __future__ import annotations

import logging
import queue
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import cloudpickle

from parl_agents.actors.collector import ActorSpec
from parl_agents.actors.links import Failure, Host, Link, Lost, Placed, Ready, Request, Waiting
from parl_agents.data.rollout import Experience
from parl_agents.errors import InputError, TrainingError
from parl_agents.settings.groups import ActorSettings

_log = logging.getLogger(__name__)
_TICK = 0.5
_SECONDS_TO_START, _SECONDS_FOR_FIRST, _LEAST_SECONDS, _TIMES_SLOWEST = 300.0, 120.0, 30.0, 10.0
_SECONDS_TO_CLOSE, _SECONDS_AFTER_REFUSAL = 2.0, 10.0


@dataclass(eq=False)
class ActorSlot:
    """A share of the environments, and the actor that has it now."""

    number: int
    spec: ActorSpec
    link: Link | None = None
    state: Literal["vacant", "placing", "waiting", "starting", "idle", "busy"] = "vacant"
    since: float = 0.0
    """When the state began; while vacant, when it will end."""
    host: str = ""
    version: int | None = None
    """Of the weights that the actor has."""
    method: str = ""
    """That of the actor's last request."""

    def __str__(self) -> str:
        return f"Actor {self.number}{self.host and f' on {self.host}'}"


class ActorSupervisor:
    """Constructed once each actor is ready or waits for a CPU, and at least one is ready.

    Each actor is what `make_actor` gives for its spec.
    """

    def __init__(
        self, host: Host, make_actor: Callable[..., Any], specs: Sequence[ActorSpec], settings: ActorSettings
    ) -> None:
        self.slots = [ActorSlot(*pair) for pair in enumerate(specs)]
        self.restarts = 0
        self._host, self._make_actor, self._settings = host, make_actor, settings
        self._inbox: queue.SimpleQueue[tuple[Link, Any]] = queue.SimpleQueue()
        self._unread: list[Link] = []
        self._slot_of: dict[Link, ActorSlot] = {}
        self._now, self._last_look = 0.0, time.monotonic()
        self._manned_at = self._next_round = 0.0
        self.slowest: dict[str, float] = {}
        """By method, the seconds of the slowest answer so far."""
        self.grace: dict[str, float] = {}
        """By method, the least seconds beyond those that an actor gets, whatever the settings say."""
        self._losses, self._patience, self._has_begun = 0, 1.0, False
        self._why_waiting = self._last_said = ""
        try:
            while self.having("vacant", "placing", "starting") or not self.having("idle"):
                self.poll()
        except BaseException:
            self.close()
            raise
        self._has_begun = True
        self._tell_missing()

    def having(self, *states: str) -> list[ActorSlot]:
        return [slot for slot in self.slots if slot.state in states]

    def ask(self, slot: ActorSlot, request: Request) -> None:
        assert slot.link is not None
        slot.method = request.method
        self._enter(slot, "busy")
        slot.link.request(request)

    def poll(self) -> tuple[ActorSlot, Any] | None:
        """Deal with the next message, or with the passing of time. Gives an answer if that was one."""
        self._advance_clock()
        if self._now >= self._next_round:
            self._make_round()
        try:
            link, message = self._inbox.get(timeout=_TICK)
        except queue.Empty:
            return None
        self._advance_clock()
        self._unread.remove(link)
        slot = self._slot_of.get(link)  # None for an actor that was given up.
        if slot and not isinstance(message, (Waiting, Placed, Ready, Lost, Failure)):
            self.slowest[slot.method] = max(self.slowest.get(slot.method, 0.0), self._now - slot.since)
            self._manned_at = self._now
            if self._host.is_elastic and isinstance(message, Experience):
                self._losses = 0
            self._enter(slot, "idle")
            return slot, message
        if slot:
            self._handle(slot, message)
        return None

    def close(self) -> None:
        links, self._slot_of = list(self._slot_of), {}
        for link in links:
            link.stop()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for link in links:
            link.join(deadline)
        self._host.close()

    def _deliver(self, link: Link, message: Any) -> None:
        """From any thread."""
        self._unread.append(link)
        self._inbox.put((link, message))

    def _handle(self, slot: ActorSlot, message: Any) -> None:
        if isinstance(message, Waiting):
            self._enter(slot, "waiting")
            self._why_waiting = message.reason
            self._tell_missing()
        elif isinstance(message, Placed):
            slot.host = message.host
            self._enter(slot, "starting")
        elif isinstance(message, Ready):
            self._enter(slot, "idle")
            if self._has_begun:
                self._say(f"{slot} is ready: {len(self.having('idle', 'busy'))} of {len(self.slots)} actors.")
        elif isinstance(message, Lost):
            self._replace(slot, message.reason)
        elif self._has_begun and slot.state == "starting" and self._host.is_elastic:
            # A badly set up host that joins late must not end a run that the others can carry.
            self._replace(slot, f"it could not start. {message.description}", _SECONDS_AFTER_REFUSAL)
        else:
            raise message.error(str(slot), slot.host)

    def _make_round(self) -> None:
        self._next_round = self._now + _TICK
        for slot in self.slots:
            waited = 0.0 if slot.link in self._unread else self._now - slot.since
            if slot.state == "vacant" and waited >= 0:
                self._start(slot)
            elif slot.state in ("starting", "busy") and waited > self._deadline(slot):
                self._patience *= 2 if self._settings.actor_timeout is None else 1  # It may just be slow.
                self._replace(
                    slot, f"it gave no answer in {waited:.0f} s. If it needs more, set actor_timeout"
                )
        if self.having("starting", "idle", "busy"):
            self._manned_at = self._now
        elif self._host.is_elastic and self._now - self._manned_at > self._settings.cluster_timeout:
            raise TrainingError(
                f"There has been no actor for {self._settings.cluster_timeout:g} s (cluster_timeout): "
                f"{len(self.slots)} CPUs are wanted, and {self._why_waiting or 'none could be used'}."
            )

    def _deadline(self, slot: ActorSlot) -> float:
        chosen = self._settings.actor_timeout
        if slot.state == "starting":
            return max(chosen or 0.0, _SECONDS_TO_START)
        if (slowest := self.slowest.get(slot.method)) is None:
            limit = chosen or self._patience * _SECONDS_FOR_FIRST
        else:
            limit = chosen or self._patience * max(_LEAST_SECONDS, _TIMES_SLOWEST * slowest)
        return (
            max(limit, (slowest or limit) + self.grace[slot.method]) if slot.method in self.grace else limit
        )

    def _start(self, slot: ActorSlot) -> None:
        try:
            pickled = cloudpickle.dumps((self._make_actor, slot.spec))
        except Exception as error:
            raise InputError(
                f"The environment or the model cannot be sent to other processes: {error}. Set actors=0."
            ) from error
        slot.link = self._host.start(pickled, self._deliver)
        self._slot_of[slot.link] = slot
        self._enter(slot, "placing")

    def _replace(self, slot: ActorSlot, reason: str, pause: float = 0.0) -> None:
        assert slot.link is not None
        del self._slot_of[slot.link]
        slot.link.stop()
        slot.link.join(time.monotonic())
        news = f"{slot} is gone: {reason.rstrip('.')}."
        self._losses += 1
        if self._losses > self._settings.max_restarts * (len(self.slots) if self._host.is_elastic else 1):
            raise TrainingError(f"{news} It is not replaced, as max_restarts={self._settings.max_restarts}.")
        self._say(f"{news} A new one takes its place.")
        self.restarts += 1
        slot.spec, slot.link, slot.version, slot.host, slot.method = slot.spec.renewed(), None, None, "", ""
        slot.state, slot.since = "vacant", self._now + pause

    def _enter(self, slot: ActorSlot, state: Any) -> None:
        slot.state, slot.since = state, self._now

    def _advance_clock(self) -> None:
        """Time in which this process was stopped, or learning for long, counts against no deadline."""
        looked, self._last_look = self._last_look, time.monotonic()
        self._now += min(self._last_look - looked, 10 * _TICK)

    def _tell_missing(self) -> None:
        if (missing := len(self.having("waiting"))) and not self.having("placing"):
            self._say(
                f"{missing} of {len(self.slots)} actors are missing: {self._why_waiting}. "
                "They start as CPUs come free."
            )

    def _say(self, line: str) -> None:
        if line != self._last_said:
            _log.warning(line)
        self._last_said = line
