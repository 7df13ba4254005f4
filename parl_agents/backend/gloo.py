"""A group of processes that `paddle.distributed` joins by gloo.

Paddle's public `init_parallel_env` forms one group for the life of a process. This takes the two steps
behind it, so that the survivors of a group can form another.
"""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import socket
import threading
from typing import Any, NamedTuple

import numpy as np
import paddle

from parl_agents.errors import InputError

_SECONDS_TO_FORM = 30
"""As long as gloo itself waits for a peer in a group that has formed."""


class GroupBroken(ConnectionError):
    """A peer is gone, or has kept the others waiting for 30 s."""


class Place(NamedTuple):
    """A process's place in a group."""

    store: tuple[str, int]
    """The host and port at which the group meets."""
    number: int
    """Another for each group that a process joins."""
    rank: int
    size: int
    address: str
    """The process's own."""


@functools.cache
def _store() -> tuple[int, Any]:
    with socket.create_server(("", 0)) as probe:
        port = probe.getsockname()[1]
    return port, paddle.base.core.TCPStore("127.0.0.1", port, True, 1, _SECONDS_TO_FORM)


def open_store() -> int:
    """The port at which groups can meet in this process. Paddle opens it on every interface."""
    return _store()[0]


class Group:
    """Constructed once all have come."""

    def __init__(self, place: Place) -> None:
        import resource

        os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface(place.address))
        os.environ.setdefault("PADDLE_TRAINER_ID", "0")  # Required, but only to be logged.
        with contextlib.suppress(ValueError):  # Paddle never closes the sockets of an earlier group.
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        core, outcome = paddle.base.core, queue.SimpleQueue[Any]()

        def form() -> None:
            try:
                store = core.TCPStore(*place.store, False, 1, _SECONDS_TO_FORM)
                outcome.put(
                    (store, core.ProcessGroupGloo.create(store, place.rank, place.size, place.number))
                )
            except Exception as error:
                outcome.put(error)

        # On a thread that can be left behind, as Paddle waits without end for a peer that does not come.
        threading.Thread(target=form, daemon=True).start()
        try:
            formed = outcome.get(timeout=_SECONDS_TO_FORM)
        except queue.Empty:
            raise GroupBroken(f"not all of them met at {place.store[0]}:{place.store[1]}") from None
        if isinstance(formed, Exception):
            raise GroupBroken(str(formed))
        self._store, self._group = formed

    def all_reduce(self, array: np.ndarray, operation: str = "SUM") -> np.ndarray:
        """In place: the `SUM` or the `MAX` of all members' arrays."""
        try:
            self._group.all_reduce(
                paddle.from_dlpack(array), getattr(paddle.base.core.ReduceOp, operation), True
            )
        except RuntimeError as error:
            raise GroupBroken(str(error)) from None
        return array


def _interface(address: str) -> str:
    if address.startswith("127."):
        return socket.if_nameindex()[0][1]
    import psutil

    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address == address for one in addresses):
            return name
    raise InputError(f"No network interface has the address {address}, under which xparl knows this host.")
