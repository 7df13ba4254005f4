"""The caller's end of an object of a remote class: its proxy, its futures, and its requests."""

from __future__ import annotations

import atexit
import functools
import os
import pickle
import sys
import threading
import time
import weakref
from concurrent import futures
from typing import Any

from parl_agents.actors.cluster.host import ClusterHost
from parl_agents.actors.links import Failure, Link, Lost, Placed, Request, Waiting
from parl_agents.compat import logger
from parl_agents.compat.remote_job import Holder, Order, Raised

_SECONDS_FOR_A_CPU = 300
"""How long a new object waits for a free CPU, as in PARL."""
_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


def _parl() -> Any:
    """`parl.remote`, which `connect` has imported."""
    return sys.modules["parl.remote"]


class Proxy:
    """Stands for a remote object. Its own attributes have the prefix that PARL reserves."""

    def __init__(self, cls: type, channel: Channel) -> None:
        vars(self).update(_xparl_class=cls, _xparl_channel=channel)
        weakref.finalize(self, channel.close).atexit = False
        if channel.waits:
            channel.latest.result()

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_xparl")):
            raise AttributeError(name)
        is_method = callable(getattr(self._xparl_class, name, None))
        found = [] if is_method else self._xparl_channel.send("get", name).get()
        return found[0] if found else functools.partial(self._xparl_send, "call", name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._xparl_send("set", name, value)

    def _xparl_send(self, /, *arguments: Any, **keywords: Any) -> Any:
        future = self._xparl_channel.send(*arguments, **keywords)
        return future.get() if self._xparl_channel.waits else future


class ProxyWithFutures(Proxy):
    def destroy(self) -> None:
        """Free the CPU once the call under way has ended."""
        self._xparl_channel.close()


class FutureObject:
    """The result of a call with `wait=False`. As in PARL, it can be taken once."""

    def __init__(self, answer: futures.Future[bytes]) -> None:
        self._answer: futures.Future[bytes] | None = answer

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Raises `FutureObjectEmpty` if it does not come in time, and `FutureFunctionError` if it failed."""
        if self._answer is None:
            raise _parl().FutureGetRepeatedlyError
        try:
            data = self._answer.result(timeout if block else 0)
        except futures.TimeoutError:
            raise _parl().FutureObjectEmpty from None
        self._answer = None
        return _parl().communication.loads_return(data)

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def empty(self) -> bool:
        return self._answer is None or not self._answer.done()


class Channel:
    """The requests to one object, one at a time. As in PARL, an exception ends the object."""

    def __init__(self, host: ClusterHost, order: Order, waits: bool) -> None:
        self.waits, self.pid = waits, os.getpid()
        self.latest: futures.Future[bytes] = futures.Future()
        """The answer to the latest request, which at first is the one to make the object."""
        self._host, self._max_memory = host, order.max_memory
        self._name, self._address, self._turn = "__init__", "", threading.Lock()
        self._is_closed = self._is_abandoned = False
        self._deadline: threading.Timer | None = None
        self._link = host.start(pickle.dumps((Holder, order)), self._receive)
        _channels.add(self)

    def send(self, action: str, name: str, /, *arguments: Any, **keywords: Any) -> FutureObject:
        """First wait for the request before this one, and raise its exception if it had one."""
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
        """The link's thread calls it."""
        if isinstance(message, Waiting):
            if not self._deadline:
                logger.warning(f"A remote object waits for a CPU: {message.reason}.")
                error = _parl().ResourceError(
                    f"No CPU came free in {_SECONDS_FOR_A_CPU} s: {message.reason}."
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
        elif isinstance(message, Raised):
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
            logger.error(error)  # Nobody may ever ask for this result.
        self.latest.set_exception(error)


@atexit.register
def _free_cpus() -> None:
    """Otherwise each job would last until it misses a heartbeat."""
    links = [channel.abandon() for channel in list(_channels) if channel.pid == os.getpid()]
    deadline = time.monotonic() + 2
    for link in links:
        link.join(deadline)
