"""The objects of PARL's remote classes: the caller's proxies and futures, and what holds one in its job."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import pickle
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

import gymnasium

from parl_agents._runtime import limit_cores
from parl_agents.backend.process import tune_process
from parl_agents.workers.links import Failure, Host, Link, Lost, Placed, Request, Waiting, dumps

_SECONDS_BETWEEN_MEMORY_CHECKS = 0.5
_SECONDS_FOR_A_CPU = 300
"""How long a new object waits for a free CPU, as in PARL."""
_objects: weakref.WeakSet[RemoteObject] = weakref.WeakSet()


def _parl() -> Any:
    """Return `parl.remote`, which `connect` has imported."""
    return sys.modules["parl.remote"]


class Proxy:
    """Stands for a remote object. Its own attributes have the prefix that PARL reserves."""

    def __init__(self, cls: type, remote: RemoteObject) -> None:
        vars(self).update(_xparl_class=cls, _xparl_remote=remote)
        weakref.finalize(self, remote.close).atexit = False
        if remote.waits:
            remote.latest.result()

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_xparl")):
            raise AttributeError(name)
        is_method = callable(getattr(self._xparl_class, name, None))
        found = [] if is_method else self._xparl_remote.send("get", name).get()
        return found[0] if found else functools.partial(self._xparl_send, "call", name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._xparl_send("set", name, value)

    def _xparl_send(self, /, *arguments: Any, **keywords: Any) -> Any:
        future = self._xparl_remote.send(*arguments, **keywords)
        return future.get() if self._xparl_remote.waits else future


class ProxyWithFutures(Proxy):
    """Stands for a remote object whose calls return a `FutureObject` at once."""

    def destroy(self) -> None:
        """Free the CPU once the call under way has ended."""
        self._xparl_remote.close()


class FutureObject:
    """The result of a call with `wait=False`. As in PARL, it can be taken once."""

    def __init__(self, answer: futures.Future[bytes]) -> None:
        self._answer: futures.Future[bytes] | None = answer

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Return the result. Raises `FutureObjectEmpty` if it is late, or else `FutureFunctionError`."""
        if self._answer is None:
            raise _parl().FutureGetRepeatedlyError
        try:
            data = self._answer.result(timeout if block else 0)
        except futures.TimeoutError:
            raise _parl().FutureObjectEmpty from None
        self._answer = None
        return _parl().communication.loads_return(data)

    def get_nowait(self) -> Any:
        """Return the result if it has come, or else raise `FutureObjectEmpty`."""
        return self.get(block=False)

    def empty(self) -> bool:
        """Tell whether there is no result to take now."""
        return self._answer is None or not self._answer.done()


class RemoteObject:
    """Sends the requests to one object in a job, one at a time. As in PARL, an exception ends the object.

    `waits` is the `wait` of `remote_class`, and `log` is PARL's logger or our stand-in for it.
    """

    def __init__(self, host: Host, spec: ObjectSpec, waits: bool, log: Any) -> None:
        self.waits, self.pid = waits, os.getpid()
        self.latest: futures.Future[bytes] = futures.Future()
        """The answer to the latest request, which at first is the one to make the object."""
        self._host, self._max_memory, self._log = host, spec.max_memory, log
        self._name, self._address, self._turn = "__init__", "", threading.Lock()
        self._is_closed = self._is_abandoned = False
        self._deadline: threading.Timer | None = None
        self._link = host.start(pickle.dumps((_Holder, spec)), self._receive)
        _objects.add(self)

    def send(self, action: str, name: str, /, *arguments: Any, **keywords: Any) -> FutureObject:
        """Send a request, once the one before has been answered. An exception of that one is raised."""
        if self.pid != os.getpid() or self._is_abandoned:
            raise _parl().RemoteError(
                name, "The object belongs to another process, or to one that is ending."
            )
        data = _parl().communication.dumps_argument(*arguments, **keywords)
        with self._turn:
            if self._is_closed:
                raise _parl().RemoteError(name, "The object has been destroyed.")
            self.latest.result()
            self._name, self.latest = name, futures.Future()
            self._link.request(Request("answer", {"action": action, "name": name, "data": data}))
            return FutureObject(self.latest)

    def close(self) -> None:
        """Free the CPU after the request under way."""
        if self.pid == os.getpid() and not self._is_abandoned:
            with self._turn:
                self._is_closed = True
                self.latest.add_done_callback(lambda _: self._link.stop())

    def abandon(self) -> Link:
        """As the program ends, stop at once. A call under way then raises nothing in its daemon thread."""
        self._is_abandoned = True
        self._link.stop()
        return self._link

    def _receive(self, link: Link, message: Any) -> None:
        """Take a message, on the link's thread."""
        if isinstance(message, Waiting):
            if not self._deadline:
                self._log.warning(f"A remote object waits for a CPU: {message.reason}.")
                error = _parl().ResourceError(
                    f"No CPU became free in {_SECONDS_FOR_A_CPU} s: {message.reason}."
                )
                self._deadline = threading.Timer(_SECONDS_FOR_A_CPU, self._fail, (link, error))
                self._deadline.daemon = True
                self._deadline.start()
        elif isinstance(message, Placed):
            self._address = message.host
            if self._deadline:
                self._deadline.cancel()
        elif isinstance(message, Lost):
            limit = f" It ends by itself above max_memory={self._max_memory}." if self._max_memory else ""
            self._report(link, "RemoteError", f"The object is lost: {message.reason}.{limit}")
        elif isinstance(message, Failure):
            self._report(link, "RemoteError", message.description)
        elif isinstance(message, _Raised):
            failure = self._host.explained(Failure(message.description, is_bad_input=False))
            self._report(link, message.kind, failure.description)
        elif not self.latest.done():  # A CPU may have come just after the deadline.
            self.latest.set_result(message)

    def _report(self, link: Link, kind: str, description: str) -> None:
        self._fail(link, getattr(_parl(), kind)(self._name, f"On {self._address}: {description}"))

    def _fail(self, link: Link, error: Exception) -> None:
        link.stop()
        if self._is_abandoned or self.latest.done():
            return
        if not self.waits:
            cause, error = error, _parl().FutureFunctionError(self._name)
            error.__cause__ = cause
            vars(error)["error_info"] = str(cause)  # PARL's own text only points to another thread's output.
            self._log.error(error)  # Nobody may ever ask for this result.
        self.latest.set_exception(error)


@atexit.register
def _free_cpus() -> None:
    """End the jobs now. Otherwise each would last until it misses a heartbeat."""
    links = [remote.abandon() for remote in list(_objects) if remote.pid == os.getpid()]
    deadline = time.monotonic() + 2
    for link in links:
        link.join(deadline)


class ObjectSpec(NamedTuple):
    """What a job needs to make the object."""

    make: bytes
    """A pickled function without arguments."""
    env_specs: dict[str, bytes]
    """Gymnasium's registry. The job does not run the script, which may have registered environments."""
    max_memory: float | None

    @staticmethod
    def of(make: Callable[[], Any], max_memory: float | None) -> ObjectSpec:
        """Pickle `make` and Gymnasium's registry."""
        specs = {}
        for name, env_spec in list(gymnasium.registry.items()):
            with contextlib.suppress(Exception):  # Gymnasium names the id, should the object ask for it.
                specs[name] = dumps(env_spec)
        return ObjectSpec(dumps(make), specs, max_memory)


class _Raised(NamedTuple):
    """An exception in a call."""

    kind: str
    """The name of its class in `parl.remote.exceptions`."""
    description: str


class _Holder:
    """Keeps the object, and does to it what the caller's proxy asks for."""

    def __init__(self, spec: ObjectSpec) -> None:
        limit_cores(1)
        tune_process()
        make = pickle.loads(spec.make)
        for name in spec.env_specs.keys() - gymnasium.registry.keys():
            with contextlib.suppress(Exception):
                gymnasium.registry[name] = pickle.loads(spec.env_specs[name])
        if spec.max_memory is not None:
            most = _megabytes() + spec.max_memory
            threading.Thread(target=_exit_above, args=(most,), daemon=True).start()
        self._object = make()

    def answer(self, action: str, name: str, data: bytes) -> bytes | _Raised:
        """`action` is `call`, `get` or `set`. `data` has its arguments."""
        from parl.remote import communication

        try:
            arguments, keywords = communication.loads_argument(data)
            return communication.dumps_return(getattr(self, f"_{action}")(name, *arguments, **keywords))
        except Exception as error:
            kinds = (AttributeError, communication.SerializeError, communication.DeserializeError)
            kind = type(error).__name__ if type(error) in kinds else "Error"
            return _Raised(f"Remote{kind}", traceback.format_exc())

    def _call(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self._object, name)(*arguments, **keywords)

    def _get(self, name: str) -> list[Any]:
        """Return the attribute's value in a list. That is empty for an unknown name, taken for a method."""
        if name in getattr(self._object, "__dict__", ()) or hasattr(type(self._object), name):
            return [getattr(self._object, name)]
        return []

    def _set(self, name: str, value: Any) -> None:
        setattr(self._object, name, value)


def _megabytes() -> float:
    import psutil

    return psutil.Process().memory_info().rss / 2**20


def _exit_above(megabytes: float) -> None:
    """xparl's own limit would count Paddle and the other imports too, which alone exceed a usual one."""
    while _megabytes() <= megabytes:
        time.sleep(_SECONDS_BETWEEN_MEMORY_CHECKS)
    os._exit(1)
