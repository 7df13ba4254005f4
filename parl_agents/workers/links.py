"""The protocol between a caller and its workers, wherever they run.

A `Host` starts a worker and returns a `Link` to it. At the link's far end, a `Server` makes the worker's
object and calls its methods. The link delivers `Placed` and `Ready`, and then one answer for each `Request`.
"""

from __future__ import annotations

import abc
import io
import marshal
import pickle
import threading
import traceback
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

from parl_agents import _scripts
from parl_agents.errors import InputError, TrainingError


class Request(NamedTuple):
    """A call of one of the worker's methods."""

    method: str
    arguments: dict[str, Any]
    missed_calls: tuple[bytes, ...] = ()
    """The arguments of the worker's method `call` that the others got before this worker started."""


class Waiting(NamedTuple):
    """The worker has no CPU yet."""

    reason: str


class Placed(NamedTuple):
    """The worker has a CPU, and is starting."""

    host: str = ""
    """The address of its machine. It is empty on the caller's."""


class Ready:
    """The worker's object has been made."""


class Lost(NamedTuple):
    """The worker is gone without an exception."""

    reason: str


class Failure(NamedTuple):
    """An exception in a worker, which a new worker would only repeat."""

    description: str
    is_bad_input: bool

    @staticmethod
    def of(error: BaseException) -> Failure:
        """Describe bad input by its message, and any other exception by its traceback."""
        if isinstance(error, InputError):
            return Failure(str(error), is_bad_input=True)
        return Failure("".join(traceback.format_exception(error)), is_bad_input=False)

    def error(self, who: str, host: str) -> Exception:
        """Return the exception that the caller raises for the worker `who`."""
        if not self.is_bad_input:
            return TrainingError(f"{who} failed:\n{self.description}")
        return InputError(f"On {host}: {self.description}" if host else self.description)


class Called(NamedTuple):
    """The answer of a worker's method `call`. A failure in it leaves the worker at work."""

    pickled_results: bytes | Failure


class Link(abc.ABC):
    """The caller's end of one worker. It passes the worker's messages to a `Deliver`, from any thread."""

    @abc.abstractmethod
    def request(self, request: Request) -> None:
        """Send `request`, without waiting for the answer."""

    @abc.abstractmethod
    def stop(self) -> None:
        """Tell the worker to end, without waiting for it."""

    @abc.abstractmethod
    def join(self, deadline: float) -> None:
        """After `stop`, wait for the end until this `time.monotonic`, and then force it if possible."""


Deliver = Callable[[Link, Any], None]


class Traffic:
    """Counts the bytes of the requests and answers that crossed a network."""

    def __init__(self) -> None:
        self.totals = {"bytes_sent": 0, "bytes_received": 0}
        self._lock = threading.Lock()

    def add(self, sent: int, received: int) -> None:
        """Count one request and its answer, from any thread."""
        with self._lock:
            self.totals["bytes_sent"] += sent
            self.totals["bytes_received"] += received


class Host(abc.ABC):
    """A place where workers run: the processes of this machine, or a cluster."""

    is_elastic = False
    """Whether workers may have to wait for a CPU, and losing some is part of a long run."""
    traffic: Traffic | None = None

    @abc.abstractmethod
    def start(self, pickled_spec: bytes, deliver: Deliver) -> Link:
        """Start a worker whose object is `make(spec)`, given `dumps((make, spec))`."""

    def explained(self, message: Any) -> Any:
        """Return `message`, with the cure if it is a `Failure` that the worker's machine has caused."""
        return message

    def close(self) -> None:  # noqa: B027 (most hosts hold nothing)
        """Release what the host holds, after all its links have ended."""


class Server:
    """The far end of a link. Its methods never raise: they return a `Failure`."""

    _worker: Any = None

    def start(self, pickled_spec: bytes) -> Ready | Failure:
        """Make the worker's object."""
        try:
            make, spec = pickle.loads(pickled_spec)
            self._worker = make(spec)
        except ImportError as error:
            return Failure(f"The worker cannot import what it needs: {error}.", is_bad_input=True)
        except (Exception, SystemExit) as error:
            return Failure.of(error)
        return Ready()

    def answer(self, request: Request) -> Any:
        """Return what the requested method returns."""
        try:
            for call in request.missed_calls:
                if isinstance(results := self._worker.call(call).pickled_results, Failure):
                    return results
            return getattr(self._worker, request.method)(**request.arguments)
        except (Exception, SystemExit) as error:
            return Failure.of(error)

    def close(self) -> None:
        """Close the worker's object, if it was made."""
        if self._worker:
            self._worker.close()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would rename its file to `<dynamic-code>`.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    """Pickle `value` for a worker. Code that travels by value keeps its file's name, for tracebacks."""
    file = io.BytesIO()
    _Pickler(file).dump(_scripts.WithSources(value))
    return file.getvalue()
