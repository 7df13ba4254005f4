"""How a master, a worker, a job and a learner tell that the other is still there.

With a key, heartbeats pass over ZeroMQ like everything else, so nobody without it can send or answer one.
Without, they are xparl's own, over gRPC, so that its programs and ours can form one cluster.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from parl_agents.actors.cluster.keys import Key
from parl_agents.actors.cluster.sockets import Connection, Site, Unreachable

_BEAT = b"[HEARTBEAT]"
_SECONDS_BETWEEN = 2.0
_SECONDS_OF_SILENCE = 30.0
"""As in xparl, after this long the other end counts as gone."""


def serve(site: Site, is_wanted: Callable[[str], bool], until: threading.Event) -> str:
    """Answer, in the background, the heartbeats of each name that `is_wanted`. Returns their `IP:PORT`."""
    return (_serve_keyed if site.key else _serve_grpc)(site, is_wanted, until)


def _serve_keyed(site: Site, is_wanted: Callable[[str], bool], until: threading.Event) -> str:
    import zmq

    server, address = site.listen(zmq.REP)

    def answer() -> None:
        with server:
            while not until.is_set():
                if server.poll(500):
                    server.send(_BEAT if is_wanted(server.recv().decode()) else b"")

    threading.Thread(target=answer, daemon=True).start()
    return address


def _serve_grpc(site: Site, is_wanted: Callable[[str], bool], until: threading.Event) -> str:
    import grpc
    from parl.remote.grpc_heartbeat import heartbeat_pb2, heartbeat_pb2_grpc

    class Servicer:
        def Send(self, request: Any, context: Any) -> Any:
            if not is_wanted(request.client_id):
                context.abort(grpc.StatusCode.ABORTED, "This job is no longer wanted.")
            return heartbeat_pb2.Reply(tag=_BEAT)

    server = grpc.server(ThreadPoolExecutor(2))
    heartbeat_pb2_grpc.add_GrpcHeartbeatServicer_to_server(Servicer(), server)
    port = server.add_insecure_port(f"{site.address}:0")
    server.start()
    threading.Thread(target=lambda: until.wait() and server.stop(0), daemon=True).start()
    return f"{site.address}:{port}"


class Listener(threading.Thread):
    """Stands for PARL's `HeartbeatServerThread`. It calls back once the heartbeats have stopped."""

    def __init__(self, site: Site, heartbeat_exit_callback_func: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self._call_back, self._ended = heartbeat_exit_callback_func, threading.Event()
        self._heard_at = time.monotonic()
        self._address = serve(site, self._hear, self._ended)

    def _hear(self, name: str) -> bool:
        self._heard_at = time.monotonic()
        return True

    def run(self) -> None:
        while not self._ended.wait(_SECONDS_BETWEEN):
            if time.monotonic() - self._heard_at > _SECONDS_OF_SILENCE:
                self.exit()
        self._call_back()

    def get_address(self) -> str:
        return self._address

    def set_host_pid(self, pid: int) -> None:
        """PARL would watch the worker's process too. Our jobs are ended along with their worker."""

    def exit(self) -> None:
        self._ended.set()


class Sender(threading.Thread):
    """Stands for PARL's `HeartbeatClientThread`. It calls back once a heartbeat is refused or unanswered."""

    def __init__(
        self,
        key: Key,
        heartbeat_server_addr: str,
        heartbeat_exit_callback_func: Callable[..., None],
        exit_func_args: Sequence[Any] = (),
        client_id: str = "",
    ) -> None:
        super().__init__(daemon=True)
        self._key, self._address, self._sender = key, heartbeat_server_addr, client_id.encode()
        self._call_back = lambda: heartbeat_exit_callback_func(*exit_func_args)

    def run(self) -> None:
        connection = Connection(self._address, self._key, seconds_of_silence=_SECONDS_OF_SILENCE)
        with contextlib.closing(connection), contextlib.suppress(Unreachable):
            while connection.ask([self._sender], _SECONDS_OF_SILENCE) == [_BEAT]:
                time.sleep(_SECONDS_BETWEEN)
        self._call_back()
