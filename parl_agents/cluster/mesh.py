"""A mesh between the jobs of a cluster, on ZeroMQ sockets that have the cluster's key."""

from __future__ import annotations

import collections
import uuid
from typing import Any

import zmq

from parl_agents.backend.mesh import SECONDS_TO_WAIT, Mesh, Span
from parl_agents.cluster import programs
from parl_agents.cluster.xparl import client_socket


class ClusterMesh(Mesh):
    """A mesh in which one socket, on the job's announced address, receives, and another sends to all.

    Only the sender's connections are watched, as anybody can open and close one to the receiver.
    """

    def __init__(self) -> None:
        site = programs.site_of_job()
        self._receiver, self.address = site.listen(zmq.DEALER)
        self._sender = client_socket(site.key, zmq.ROUTER)
        self._sender.reconnect_ivl = -1  # A later group may have got the same port.
        self._ends = self._sender.get_monitor_socket(
            zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED, f"inproc://{uuid.uuid4().hex}"
        )
        self._unread: dict[int, collections.deque[memoryview]] = {}
        """By the sender's rank. A worker can be one exchange ahead of this one."""

    def close(self) -> None:
        if not self._sender.closed:
            self._sender.disable_monitor()  # An event for a closed monitor would block every socket.
        for socket in (self._sender, self._receiver, self._ends):
            socket.close(0)

    def _connect(self, others: dict[int, Any]) -> None:
        for rank, address in others.items():
            self._unread[rank] = collections.deque()
            self._sender.connect_routing_id = b"%d" % rank
            self._sender.connect(f"tcp://{address}")

    def _exchange(self, data: memoryview, spans: list[Span]) -> dict[int, memoryview]:
        for rank in self._unread:
            self._sender.send_multipart([b"%d" % rank, b"%d" % self.rank, data[slice(*spans[rank])]])
        while not all(self._unread.values()):
            ready, _, _ = zmq.select([self._receiver, self._ends], [], [], SECONDS_TO_WAIT)
            if not ready:
                raise TimeoutError
            if self._receiver not in ready:
                raise ConnectionError("one of them hung up, or cannot be reached")
            sender, message = self._receiver.recv_multipart(copy=False)
            self._unread[int(sender.bytes)].append(message.buffer)
        return {rank: messages.popleft() for rank, messages in self._unread.items()}
