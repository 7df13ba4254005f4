"""What a pool needs of the place where its actors run."""

from __future__ import annotations

import abc
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from parl_agents.errors import InputError, TrainingError


class Request(NamedTuple):
    """Calls a method of the actor."""

    method: str
    arguments: dict[str, Any]
    missed_calls: tuple[bytes, ...] = ()
    """Of the environments' methods, made before this actor started."""


class Waiting(NamedTuple):
    """An actor has no CPU yet."""

    reason: str


class Placed(NamedTuple):
    """An actor has a CPU, and is starting."""

    host: str = ""
    """Empty on the learner's machine."""


class Ready:
    """An actor has made its agent and its environments."""


class Failure(NamedTuple):
    """An exception in an actor, which a new actor would only repeat."""

    description: str
    is_bad_input: bool

    @staticmethod
    def of(error: BaseException) -> Failure:
        is_bad_input = isinstance(error, InputError)
        return Failure(
            str(error) if is_bad_input else "".join(traceback.format_exception(error)), is_bad_input
        )

    def error(self, who: str, host: str) -> Exception:
        if not self.is_bad_input:
            return TrainingError(f"{who} failed:\n{self.description}")
        return InputError(f"On {host}: {self.description}" if host else self.description)


class Called(NamedTuple):
    """What a method of an actor's environments gave. An exception there leaves the actor at work."""

    pickled_results: bytes | Failure


class Lost(NamedTuple):
    """An actor is gone without an exception."""

    reason: str


class Link(abc.ABC):
    """The learner's end of one actor. Its messages go to a `Deliver`, from any thread."""

    @abc.abstractmethod
    def request(self, request: Request) -> None:
        """Send it, without waiting for the answer."""

    @abc.abstractmethod
    def stop(self) -> None:
        """Tell the actor to end, without waiting for it."""

    @abc.abstractmethod
    def join(self, deadline: float) -> None:
        """After `stop`, wait for the end until this `time.monotonic`, and then force it if possible."""


Deliver = Callable[[Link, Any], None]


class Traffic:
    """The bytes of weights and of experience that crossed a network."""

    def __init__(self) -> None:
        self.totals = {"bytes_sent": 0, "bytes_received": 0}
        self._lock = threading.Lock()

    def add(self, sent: int, received: int) -> None:
        with self._lock:
            self.totals["bytes_sent"] += sent
            self.totals["bytes_received"] += received


class Host(abc.ABC):
    is_elastic = False
    """Actors may have to wait for a CPU, and losing some is part of a long run."""
    traffic: Traffic | None = None

    @abc.abstractmethod
    def start(self, pickled_spec: bytes, deliver: Deliver) -> Link:
        """Begin one actor. It says `Placed` and then `Ready`; before that, perhaps `Waiting`."""

    def close(self) -> None:  # noqa: B027 (most hosts hold nothing)
        """After all links have ended."""
