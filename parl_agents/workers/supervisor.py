"""Starts workers, passes their messages on, and holds them to their deadlines."""

from __future__ import annotations

import queue
import time
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from parl_agents.errors import TrainingError
from parl_agents.workers.links import Failure, Host, Link, Lost, Placed, Ready, Request, Waiting

_TICK = 0.5
"""Seconds between two checks of the deadlines."""
_SECONDS_TO_START, _SECONDS_TO_CLOSE = 300.0, 2.0
_SECONDS_FOR_FIRST_ANSWER, _LEAST_SECONDS_FOR_ANSWER, _TIMES_SLOWEST_ANSWER = 120.0, 30.0, 10.0

State = Literal["vacant", "placing", "waiting", "starting", "idle", "busy"]


@dataclass(eq=False, kw_only=True)
class Slot:
    """A piece of work, and the worker that has it now. Subclasses say what the work is."""

    link: Link | None = None
    state: State = "vacant"
    since: float = 0.0
    """When the state began, by the supervisor's clock."""
    host: str = ""
    method: str = ""
    """The method of the worker's last request. It is empty for a new worker."""


_Slot = TypeVar("_Slot", bound=Slot)


class Supervisor(Generic[_Slot]):
    """Keeps track of a worker for each slot. Its caller decides what to ask, and whether to replace one.

    Args:
        host: Where the workers run. The supervisor closes it.
        noun: What errors call a worker, such as `actor`.
        answer_timeout: Seconds after which a worker that has not answered is lost. None derives them from
            the slowest answer so far.
        cpu_timeout: Seconds for which an elastic host may leave all workers without a CPU.
    """

    def __init__(self, host: Host, noun: str, answer_timeout: float | None, cpu_timeout: float) -> None:
        self.slots: list[_Slot] = []
        self.slowest: dict[str, float] = {}
        """By method, the seconds of the slowest answer so far."""
        self.grace: dict[str, float] = {}
        """By method, the least seconds beyond those that a worker gets, whatever `answer_timeout` is."""
        self._host, self._noun = host, noun
        self._answer_timeout, self._cpu_timeout = answer_timeout, cpu_timeout
        self._inbox: queue.SimpleQueue[tuple[Link, Any]] = queue.SimpleQueue()
        self._unread: list[Link] = []
        """The sender of each message in the inbox."""
        self._slot_of: dict[Link, _Slot] = {}
        self._delayed: dict[_Slot, tuple[float, bytes]] = {}
        self._ending: list[Link] = []
        self._now, self._last_look = 0.0, time.monotonic()
        self._at_work_at = self._next_check = 0.0
        self._patience, self._why_waiting = 1.0, "none could be used"

    def having(self, *states: State) -> list[_Slot]:
        """Return the slots that are in one of these states."""
        return [slot for slot in self.slots if slot.state in states]

    def start(self, slot: _Slot, pickled_spec: bytes, delay: float = 0.0) -> None:
        """Start a worker for `slot` after `delay` seconds. One that the slot has is ended by force."""
        if slot not in self.slots:
            self.slots.append(slot)
        if link := self._dismiss(slot):
            link.join(time.monotonic())
        slot.host = slot.method = ""
        if delay:
            self._delayed[slot] = self._now + delay, pickled_spec
            return
        slot.link = self._host.start(pickled_spec, self._deliver)
        self._slot_of[slot.link] = slot
        self._enter(slot, "placing")

    def remove(self, slot: _Slot) -> None:
        """Forget `slot`, and tell its worker to end."""
        self.slots.remove(slot)
        self._delayed.pop(slot, None)
        if link := self._dismiss(slot):
            self._ending.append(link)

    def ask(self, slot: _Slot, request: Request) -> None:
        """Send `request` to an idle worker. `poll` returns the answer."""
        assert slot.link is not None
        slot.method = request.method
        self._enter(slot, "busy")
        slot.link.request(request)

    def poll(self) -> tuple[_Slot, Any] | None:
        """Wait briefly for the next message of any worker, and return it with the worker's slot.

        After `Lost` or a `Failure`, the caller has to `start` the slot again, `remove` it, or `close`.
        """
        self._advance_clock()
        if self._now >= self._next_check:
            self._check_deadlines()
        try:
            link, message = self._inbox.get(timeout=_TICK)
        except queue.Empty:
            return None
        self._advance_clock()
        self._unread.remove(link)
        if (slot := self._slot_of.get(link)) is None:  # The worker was given up.
            return None
        if isinstance(message, Waiting):
            self._why_waiting = message.reason
            self._enter(slot, "waiting")
        elif isinstance(message, Placed):
            slot.host = message.host
            self._enter(slot, "starting")
        elif not isinstance(message, (Lost, Failure)):
            if not isinstance(message, Ready):
                self.slowest[slot.method] = max(self.slowest.get(slot.method, 0.0), self._now - slot.since)
            self._at_work_at = self._now
            self._enter(slot, "idle")
        return slot, message

    def close(self) -> None:
        """End all workers, and close the host."""
        self._ending += filter(None, map(self._dismiss, self.slots))
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        while self._ending:
            self._ending.pop().join(deadline)
        self._host.close()

    def _deliver(self, link: Link, message: Any) -> None:
        """Take a worker's message, on any thread."""
        self._unread.append(link)
        self._inbox.put((link, message))

    def _dismiss(self, slot: _Slot) -> Link | None:
        """Tell the slot's worker to end, if it has one, and return its link."""
        link, slot.link = slot.link, None
        self._enter(slot, "vacant")
        if link:
            self._slot_of.pop(link, None)
            link.stop()
        return link

    def _check_deadlines(self) -> None:
        self._next_check = self._now + _TICK
        for slot, (due, pickled_spec) in list(self._delayed.items()):
            if self._now >= due:
                del self._delayed[slot]
                self.start(slot, pickled_spec)
        for slot in self.having("starting", "busy"):
            waited = self._now - slot.since
            if slot.link and slot.link not in self._unread and waited > self._seconds_allowed(slot):
                self._patience *= 2  # It may just be slow.
                reason = (
                    f"it gave no answer in {waited:.0f} s. If it needs more time, raise {self._noun}_timeout"
                )
                self._deliver(slot.link, Lost(reason))
        if self.having("starting", "idle", "busy"):
            self._at_work_at = self._now
        elif self._host.is_elastic and self._now - self._at_work_at > self._cpu_timeout:
            wanted = "1 CPU is" if len(self.slots) == 1 else f"{len(self.slots)} CPUs are"
            raise TrainingError(
                f"There has been no {self._noun} at work for {self._cpu_timeout:g} s (cluster_timeout): "
                f"{wanted} wanted, and {self._why_waiting}."
            )

    def _seconds_allowed(self, slot: _Slot) -> float:
        if slot.state == "starting":
            return max(self._answer_timeout or 0.0, _SECONDS_TO_START)
        slowest = self.slowest.get(slot.method)
        if self._answer_timeout:
            limit = self._answer_timeout
        elif slowest is None:
            limit = self._patience * _SECONDS_FOR_FIRST_ANSWER
        else:
            limit = self._patience * max(_LEAST_SECONDS_FOR_ANSWER, _TIMES_SLOWEST_ANSWER * slowest)
        if slot.method in self.grace:
            return max(limit, (slowest or limit) + self.grace[slot.method])
        return limit

    def _enter(self, slot: _Slot, state: State) -> None:
        slot.state, slot.since = state, self._now

    def _advance_clock(self) -> None:
        """Time in which this process was stopped, or busy for long, counts against no deadline."""
        looked, self._last_look = self._last_look, time.monotonic()
        self._now += min(self._last_look - looked, 10 * _TICK)
