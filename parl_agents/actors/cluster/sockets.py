"""ZeroMQ sockets for xparl: with the cluster's key, and with requests that raise rather than hang."""

from __future__ import annotations

import codecs
import functools
import hashlib
import os
import shlex
import uuid
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from parl_agents.errors import InputError

_LEAST_BYTES, _MOST_BYTES = 20, 1 << 20
_SILENT_MS = 10_000
"""A peer that has answered no ping of ZeroMQ's for this long is frozen or cut off."""


class Unreachable(ConnectionError):
    """The master or a job does not answer."""


class HungUp(Unreachable):
    """It took the connection and then ended it, as it does for a wrong key."""


class Key:
    """The two CURVE key pairs, of all servers and of all clients, that follow from the secret in a file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        secret = _read_secret(self.path)
        self.server, self.client = _pair(b"server", secret), _pair(b"client", secret)

    def callback(self, domain: str, public: bytes) -> bool:
        """ZeroMQ's authenticator asks whether to admit a client."""
        return public == self.client[0]


def _read_secret(path: Path) -> bytes:
    quoted = shlex.quote(str(path))
    how = f"Make one with: (umask 077; head -c 32 /dev/urandom | base64 > {quoted})"
    try:
        with path.open("rb") as file:
            mode, content = os.fstat(file.fileno()).st_mode, file.read(_MOST_BYTES)
    except OSError as error:
        raise InputError(
            f"Cannot read the key file {path}: {error.strerror}. Copy the master's with scp -p. "
            f"For a new cluster: {how}"
        ) from None
    if mode & 0o077:
        raise InputError(f"Others can read or change the key file {path}. Run: chmod 600 {quoted}")
    if not (secret := content.removeprefix(codecs.BOM_UTF8).strip()):
        raise InputError(f"The key file {path} is empty. {how}")
    if len(secret) < _LEAST_BYTES:
        warnings.warn(f"The key in {path} is short enough to be guessed. {how}", stacklevel=1)
    return secret


def _pair(role: bytes, secret: bytes) -> tuple[bytes, bytes]:
    """The public key and the private one."""
    import zmq
    from zmq.utils import z85

    private = z85.encode(hashlib.sha256(role + secret).digest())
    return zmq.curve_public(private), private


def client_socket(key: Key | None) -> Any:
    import zmq

    socket: Any = zmq.Context.instance().socket(zmq.REQ)
    socket.linger = 0
    if key:
        socket.curve_serverkey, (socket.curve_publickey, socket.curve_secretkey) = key.server[0], key.client
    return socket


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
        if kind == self._zmq.REQ:
            return client_socket(self._key)
        socket = self._guarded_context.socket(kind)
        socket.curve_server, socket.curve_secretkey = True, self._key.server[1]
        return socket

    @functools.cached_property
    def _guarded_context(self) -> Any:
        """Not made sooner, as PARL's worker forks first."""
        from zmq.auth.thread import ThreadAuthenticator

        self._authenticator = ThreadAuthenticator(context := self._zmq.Context())
        self._authenticator.configure_curve_callback(credentials_provider=self._key)
        self._authenticator.start()
        return context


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
