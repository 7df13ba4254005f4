"""ZeroMQ sockets for xparl: with the cluster's key, and with requests that raise rather than hang."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from parl_agents.actors.cluster.keys import Key

EVERY_INTERFACE = "0.0.0.0"
_SECONDS_OF_SILENCE = 10.0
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

    def listen(self, kind: int) -> tuple[Any, str]:
        """A socket of ZeroMQ's `kind` on this address alone, for those with the key, and its `IP:PORT`."""
        server = server_socket(self.key, kind)
        server.bind(f"tcp://{self.address}:*")
        return server, server.last_endpoint.decode().removeprefix("tcp://")


def address_towards(host: str) -> str:
    """The address of this host from which it reaches `host`. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        ours, theirs = probe.getsockname()[0], probe.getpeername()[0]
    return theirs if is_loopback(theirs) else ours


def listening_on(port: int) -> set[str]:
    """The IPv4 addresses of this host on which something listens at `port`."""
    import psutil

    found = psutil.net_connections("tcp4")
    return {one.laddr.ip for one in found if one.status == psutil.CONN_LISTEN and one.laddr.port == port}


def located(address: str) -> str:
    """`HOST:PORT`, in which `localhost` stands for the one address at which this host has that port."""
    host, _, port = address.rpartition(":")
    with contextlib.suppress(OSError):
        if is_loopback(socket.gethostbyname(host)):
            found = listening_on(int(port))
            if len(found) == 1 and EVERY_INTERFACE not in found:
                return f"{found.pop()}:{port}"
    return address


def is_loopback(ip: str) -> bool:
    return ip.startswith("127.")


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


class Connection:
    """Requests to one peer, from one thread. One that `must_listen` is given up if it refuses to connect."""

    def __init__(
        self,
        address: str,
        key: Key | None,
        must_listen: bool = True,
        seconds_of_silence: float = _SECONDS_OF_SILENCE,
    ) -> None:
        import zmq

        self._address, self._socket = address, client_socket(key)
        self._socket.heartbeat_timeout = self._socket.connect_timeout = int(1000 * seconds_of_silence)
        self._socket.heartbeat_ivl = int(200 * seconds_of_silence)
        events = zmq.EVENT_DISCONNECTED | (zmq.EVENT_CONNECT_RETRIED if must_listen else 0)
        self._ends = self._socket.get_monitor_socket(events, f"inproc://{uuid.uuid4().hex}")
        self._socket.connect(f"tcp://{address}")

    def ask(self, frames: Sequence[bytes], seconds: float) -> list[bytes]:
        deadline = time.monotonic() + seconds
        self.send(frames)
        return self.receive(lambda: time.monotonic() < deadline)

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
