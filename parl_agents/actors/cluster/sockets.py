"""ZeroMQ sockets for xparl: with the cluster's key, and with requests that raise rather than hang."""

from __future__ import annotations

import os
import socket
import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from parl_agents.actors.cluster.keys import Key

_SILENT_MS = 10_000
"""A peer that has answered no ping of ZeroMQ's for this long is frozen or cut off."""
_guards: dict[tuple[int, bytes], Any] = {}
_guards_lock = threading.Lock()


class Unreachable(ConnectionError):
    """The master or a job does not answer."""


class HungUp(Unreachable):
    """It took the connection and then ended it, as it does for a wrong key."""


class Site(NamedTuple):
    """Where a process of a cluster listens, and for whom."""

    address: str
    """The IPv4 address that it announces."""
    key: Key | None

    def listen(self, kind: int, port: int | None = None) -> tuple[Any, str]:
        """A socket of ZeroMQ's `kind` on this address alone, for those with the key, and its `IP:PORT`."""
        server = server_socket(self.key, kind)
        server.bind(f"tcp://{self.address}:{port or '*'}")
        return server, server.last_endpoint.decode().removeprefix("tcp://")


def address_towards(host: str) -> str:
    """The address of this host from which it reaches `host`. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        ours, theirs = probe.getsockname()[0], probe.getpeername()[0]
    return theirs if theirs.startswith("127.") else ours


def client_socket(key: Key | None, kind: int | None = None) -> Any:
    """A socket of ZeroMQ's `kind`, or else for requests, which talks only to servers with the key."""
    import zmq

    client: Any = zmq.Context.instance().socket(zmq.REQ if kind is None else kind)
    client.linger = 0
    if key:
        client.curve_serverkey, (client.curve_publickey, client.curve_secretkey) = key.server[0], key.client
    return client


def server_socket(key: Key | None, kind: int) -> Any:
    """One that is not bound yet."""
    import zmq

    server: Any = (_guarded_context(key) if key else zmq.Context.instance()).socket(kind)
    server.linger = 0
    if key:
        server.curve_server, server.curve_secretkey = True, key.server[1]
    return server


def _guarded_context(key: Key) -> Any:
    """Its servers admit only clients with `key`. It lasts as long as the process."""
    import zmq
    from zmq.auth.thread import ThreadAuthenticator

    with _guards_lock:
        if (guard := _guards.get(name := (os.getpid(), key.client[0]))) is None:
            guard = _guards[name] = ThreadAuthenticator(zmq.Context())
            guard.configure_curve_callback(credentials_provider=key)
            guard.start()
    return guard.context


class KeyedZmq:
    """Stands for the module `zmq` in one of PARL's programs, and for its contexts.

    So PARL's sockets have the key, and those of a user's simulator in the same process are left alone.
    """

    def __init__(self, key: Key) -> None:
        import zmq

        self._key, self._zmq, self.Context = key, zmq, self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._zmq, name)

    def instance(self) -> KeyedZmq:
        return self

    __call__ = instance

    def socket(self, kind: int) -> Any:
        return client_socket(self._key) if kind == self._zmq.REQ else server_socket(self._key, kind)


class Connection:
    """Requests to one peer, from one thread. One that `must_listen` is given up if it refuses to connect."""

    def __init__(self, address: str, key: Key | None, must_listen: bool = True) -> None:
        import zmq

        self._address, self._socket = address, client_socket(key)
        self._socket.heartbeat_ivl, self._socket.heartbeat_timeout = _SILENT_MS // 5, _SILENT_MS
        self._socket.connect_timeout = _SILENT_MS
        events = zmq.EVENT_DISCONNECTED | (zmq.EVENT_CONNECT_RETRIED if must_listen else 0)
        self._ends = self._socket.get_monitor_socket(events, f"inproc://{uuid.uuid4().hex}")
        self._socket.connect(f"tcp://{address}")

    def send(self, frames: Sequence[bytes]) -> None:
        import zmq

        try:
            self._socket.send_multipart(frames, zmq.DONTWAIT, copy=False)
        except zmq.Again:  # After a failed handshake, ZeroMQ would wait for another peer for good.
            raise HungUp(f"{self._address} hung up") from None

    def receive(self, is_wanted: Callable[[], bool]) -> list[bytes]:
        import zmq
        from zmq.utils.monitor import recv_monitor_message

        while True:
            has_ended = self._ends.poll(0)  # First, as an answer may come just before the end.
            if self._socket.poll(0 if has_ended else 100):
                return self._socket.recv_multipart()
            if has_ended and recv_monitor_message(self._ends)["event"] == zmq.EVENT_DISCONNECTED:
                raise HungUp(f"{self._address} hung up")
            if has_ended or not is_wanted():
                raise Unreachable(f"{self._address} does not answer")

    def close(self) -> None:
        # An event for a closed monitor would block ZeroMQ's one I/O thread, and so every socket.
        self._socket.disable_monitor()
        self._socket.close(0)
        self._ends.close(0)
