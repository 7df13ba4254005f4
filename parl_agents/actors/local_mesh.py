"""A mesh on one machine. It opens no port: the numbers lie in shared memory, and Unix sockets say where."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from typing import Any

from parl_agents.backend.mesh import SECONDS_TO_WAIT, Mesh, Span
from parl_agents.workers.processes import SharedMemory

_RANK, _SPAN, _CREDENTIALS = struct.Struct("i"), struct.Struct("qq"), struct.Struct("iII")


class LocalMesh(Mesh):
    """A mesh in which each worker writes to two outboxes of shared memory in turn.

    It returns to one only after hearing from all the others in between, so they have finished reading it.
    """

    def __init__(self) -> None:
        self._opened = contextlib.ExitStack()
        self._listener = self._keep(socket.socket(socket.AF_UNIX))
        self._listener.bind("")  # Linux picks a name that is no file, so a killed run leaves nothing behind.
        self._listener.listen(socket.SOMAXCONN)
        self.address = self._listener.getsockname()
        self._sockets: dict[int, socket.socket] = {}
        self._outboxes: dict[int, list[SharedMemory]] = {}
        self._turn = 0

    def close(self) -> None:
        self._opened.close()

    def _connect(self, others: dict[int, Any]) -> None:
        """Call the lower ranks, and take the calls of the higher ones. Other users are turned away."""
        own = [os.memfd_create("parl-agents") for _ in range(2)]
        self._add_outboxes(self.rank, own)
        connections = [self._call(others[rank]) for rank in range(self.rank)]
        while len(connections) < len(others):
            if _is_same_user(caller := self._listener.accept()[0]):
                connections.append(self._keep(caller))
            else:
                caller.close()
        self._listener.close()
        for connection in connections:
            socket.send_fds(connection, [_RANK.pack(self.rank)], own)
        for connection in connections:
            message, theirs, _, _ = socket.recv_fds(connection, _RANK.size, len(own))
            [rank] = _unpack(_RANK, message)
            self._sockets[rank] = connection
            self._add_outboxes(rank, theirs)

    def _exchange(self, data: memoryview, spans: list[Span]) -> dict[int, memoryview]:
        self._turn = turn = 1 - self._turn
        for start, stop in {spans[rank] for rank in self._sockets}:
            self._outboxes[self.rank][turn].span(start, stop)[:] = data[start:stop]
        for rank, connection in self._sockets.items():
            connection.sendall(_SPAN.pack(*spans[rank]))
        return {
            rank: self._outboxes[rank][turn].span(*_unpack(_SPAN, connection.recv(_SPAN.size)))
            for rank, connection in self._sockets.items()
        }

    def _call(self, address: bytes) -> socket.socket:
        (connection := self._keep(socket.socket(socket.AF_UNIX))).connect(address)
        if not _is_same_user(connection):
            raise ConnectionError("another user's process has taken the place of one of them")
        return connection

    def _keep(self, connection: socket.socket) -> socket.socket:
        connection.settimeout(SECONDS_TO_WAIT)
        return self._opened.enter_context(connection)

    def _add_outboxes(self, rank: int, descriptors: list[int]) -> None:
        self._outboxes[rank] = [
            self._opened.enter_context(contextlib.closing(SharedMemory(one))) for one in descriptors
        ]


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return user == os.geteuid()


def _unpack(form: struct.Struct, message: bytes) -> tuple[int, ...]:
    if not message:
        raise ConnectionError("one of them hung up")
    return form.unpack(message)
