"""How to talk to xparl: loading PARL, sockets with the cluster's key, heartbeats, and requests to a master.

Like `host` and `programs`, this module depends on the insides of one version of PARL.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import pickle
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from parl_agents import _install
from parl_agents._runtime import silent_logs, without_collector, without_scipy_signal
from parl_agents.cluster import keys
from parl_agents.cluster.keys import Key, KeyChoice
from parl_agents.errors import InputError

PARL_VERSION = "2.2.1"
EVERY_INTERFACE = "0.0.0.0"
HEARTBEAT = b"[HEARTBEAT]"
KEYED_HEARTBEATS = b"[KEYED_HEARTBEATS]"
"""Our master adds this to its versions. Those of earlier releases send heartbeats without the key."""
SECONDS_TO_ANSWER = 20.0
"""This is long, as a CPU that the master gives while nobody waits for the answer is never free again."""
_SECONDS_OF_SILENCE = 10.0
"""A peer that has answered no ping of ZeroMQ's for this long is frozen or cut off."""
_guards: dict[tuple[int, bytes], Any] = {}
_guards_lock = threading.Lock()


def load(with_paddle: bool = True) -> Any:
    """Import and return PARL. Without Paddle that is five times as fast, but it has no Model."""
    is_lean = not with_paddle and "paddle" not in sys.modules
    if is_lean:
        os.environ["XPARL_igonre_core"] = "true"  # noqa: SIM112 (PARL's spelling)
        sys.modules["paddle"] = None  # type: ignore[assignment]
    try:
        with silent_logs(), contextlib.ExitStack() as faster:
            if "parl" not in sys.modules:
                faster.enter_context(without_scipy_signal())
                faster.enter_context(without_collector())
            import parl.remote
    except Exception as error:
        raise InputError(
            f"A cluster needs PARL, which does not import ({error}). {_how_to_install()}"
        ) from error
    finally:
        if is_lean:
            del sys.modules["paddle"]
    if parl.__version__ != PARL_VERSION:
        raise InputError(f"A cluster needs PARL {PARL_VERSION}, not {parl.__version__}. {_how_to_install()}")
    return parl


def _how_to_install() -> str:
    parl = _install.pip("install", "--no-deps", f"parl=={PARL_VERSION}")
    return f"Run: {_install.command('cluster')} && {parl}"


def announced_address() -> str | None:
    """Return the address under which xparl would announce this host."""
    from parl.utils import get_ip_address

    with silent_logs():
        return get_ip_address()


class Unreachable(ConnectionError):
    """The master or a job does not answer."""


class HungUp(Unreachable):
    """The peer took the connection and then ended it, as it does for a wrong key."""


class Site(NamedTuple):
    """Where a process of a cluster listens, and for whom."""

    address: str
    """The IPv4 address that it announces."""
    key: Key | None

    def listen(self, kind: int) -> tuple[Any, str]:
        """Bind a socket of ZeroMQ's `kind` to this address alone, and return it with its `IP:PORT`."""
        server = server_socket(self.key, kind)
        server.bind(f"tcp://{self.address}:*")
        return server, server.last_endpoint.decode().removeprefix("tcp://")


def address_towards(host: str) -> str:
    """Return the address from which this host reaches `host`. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        ours, theirs = probe.getsockname()[0], probe.getpeername()[0]
    return theirs if is_loopback(theirs) else ours


def listening_on(port: int) -> set[str]:
    """Return the IPv4 addresses of this host on which something listens at `port`."""
    import psutil

    found = psutil.net_connections("tcp4")
    return {one.laddr.ip for one in found if one.status == psutil.CONN_LISTEN and one.laddr.port == port}


def located(address: str) -> str:
    """Return `HOST:PORT` with `localhost` replaced, if this host has that port on only one address."""
    host, _, port = address.rpartition(":")
    with contextlib.suppress(OSError):
        if is_loopback(socket.gethostbyname(host)):
            found = listening_on(int(port))
            if len(found) == 1 and EVERY_INTERFACE not in found:
                return f"{found.pop()}:{port}"
    return address


def is_loopback(ip: str) -> bool:
    """Tell whether only this host can reach the IPv4 address `ip`."""
    return ip.startswith("127.")


def client_socket(key: Key | None, kind: int | None = None) -> Any:
    """Make a socket of ZeroMQ's `kind`, by default REQ, which talks only to servers with the key."""
    import zmq

    client: Any = zmq.Context.instance().socket(zmq.REQ if kind is None else kind)
    client.linger = 0
    if key:
        client.curve_serverkey, (client.curve_publickey, client.curve_secretkey) = key.server[0], key.client
    return client


def server_socket(key: Key | None, kind: int) -> Any:
    """Make a socket of ZeroMQ's `kind`, not yet bound, which admits only clients with the key."""
    import zmq

    server: Any = (_guarded_context(key) if key else zmq.Context.instance()).socket(kind)
    server.linger = 0
    if key:
        server.curve_server, server.curve_secretkey = True, key.server[1]
    return server


def _guarded_context(key: Key) -> Any:
    """Return a context whose servers admit only clients with `key`. It lasts as long as the process."""
    import zmq
    from zmq.auth.thread import ThreadAuthenticator

    with _guards_lock:
        if (guard := _guards.get(name := (os.getpid(), key.client[0]))) is None:
            guard = _guards[name] = ThreadAuthenticator(zmq.Context())
            guard.configure_curve_callback(credentials_provider=key)
            guard.start()
    return guard.context


class Connection:
    """Sends requests to one peer, from one thread, and raises `Unreachable` rather than hang.

    With `must_listen`, a peer that refuses to connect is given up at once.
    """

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
        """Send a request, and wait up to `seconds` for the answer."""
        deadline = time.monotonic() + seconds
        self.send(frames)
        return self.receive(lambda: time.monotonic() < deadline)

    def send(self, frames: Sequence[bytes]) -> None:
        """Send a request, without waiting."""
        import zmq

        try:
            self._socket.send_multipart(frames, zmq.DONTWAIT, copy=False)
        except zmq.Again:  # After a failed handshake, ZeroMQ would wait for another peer for good.
            raise HungUp(f"{self._address} hung up") from None

    def receive(self, is_wanted: Callable[[], bool]) -> list[bytes]:
        """Wait for the answer, for as long as `is_wanted()` is true."""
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
        """Close the socket, and drop what it has not sent."""
        # An event for a closed monitor would block ZeroMQ's one I/O thread, and so every socket.
        self._socket.disable_monitor()
        self._socket.close(0)
        self._ends.close(0)


def ask(
    address: str, key: Key | None, *frames: bytes, seconds: float, must_listen: bool = True
) -> list[bytes]:
    """Send one request on a socket of its own, so that a lost answer spoils no later one."""
    with contextlib.closing(Connection(address, key, must_listen)) as connection:
        return connection.ask(frames, seconds)


class Master(NamedTuple):
    """The `HOST:PORT` of a cluster's master, and the cluster's key."""

    address: str
    key: Key | None

    def ask(self, *frames: bytes, seconds: float = SECONDS_TO_ANSWER) -> list[bytes]:
        """Send a request, and wait up to `seconds` for the answer."""
        return ask(self.address, self.key, *frames, seconds=seconds, must_listen=False)

    def answers(self, seconds: float) -> bool:
        """Tell whether the master answers within `seconds`."""
        try:
            return self.ask(b"[NORMAL]", seconds=seconds) == [b"[NORMAL]"]
        except Unreachable:
            return False

    def hosts(self) -> list[tuple[str, int, int]]:
        """Return each worker's address, and its free and used CPUs as of its last report."""
        workers = pickle.loads(self.ask(b"[MONITOR]")[1])["workers"]
        return sorted((address, one["vacant_cpus"], one["used_cpus"]) for address, one in workers.items())


def check_installed() -> None:
    """Raise an `InputError` with the command to run, if PARL or ZeroMQ is missing."""
    if not (importlib.util.find_spec("parl") and importlib.util.find_spec("zmq")):
        load(with_paddle=False)  # It fails, and says what to install.


def read_key(choice: KeyChoice) -> Key | None:
    """Return the key that `cluster_key` stands for. Only False gives None."""
    check_installed()
    return Key(path) if (path := keys.file_of(choice)) else None


def check_master(address: str, choice: KeyChoice = None) -> Master:
    """Return the master at `address`, with the key that `choice` stands for.

    Raises an `InputError` if there is none, or it has another key, or we could not read its pickles.
    """
    key = read_key(choice)
    master = Master(located(address), key)
    try:
        versions = master.ask(b"[CHECK_VERSION]", seconds=7)
    except HungUp:
        cause = (
            f"another key than the one in {key.path}, or no key. Copy the key file of the master's host "
            f"there, or name it with --key. {keys.NO_KEY}"
            if key
            else "a key. Leave out --no-key, and copy the key file of the master's host to this one."
        )
        raise InputError(f"The master at {address} hung up. Most likely its cluster has {cause}") from None
    except Unreachable:
        raise InputError(
            f"No xparl master answers at {address}. Check the address, the firewall and the key, or start "
            "one with `parl-agents cluster start`."
        ) from None
    if key and KEYED_HEARTBEATS not in versions:
        raise InputError(
            f"The master at {address} was started by an earlier version of parl-agents. Install this one on "
            "every host, run `parl-agents cluster stop` there, and start the cluster again."
        )
    theirs = [frame.decode() for frame in versions[1:4]]
    ours = [PARL_VERSION, *map(str, sys.version_info[:2])]
    if theirs != ours:
        form = "PARL {} on Python {}.{}"
        raise InputError(
            f"The master at {address} has {form.format(*theirs)}, but this host has {form.format(*ours)}. "
            "Install the same versions on every host."
        )
    return master


def serve_heartbeats(site: Site, is_wanted: Callable[[str], bool], until: threading.Event) -> str:
    """Answer the heartbeats of each name that `is_wanted`, in the background, and return their `IP:PORT`.

    With a key, heartbeats pass over ZeroMQ like everything else, so nobody without it can send or answer one.
    Without, they are xparl's own, over gRPC, so that its programs and ours can form one cluster.
    """
    return (_serve_keyed if site.key else _serve_grpc)(site, is_wanted, until)


def _serve_keyed(site: Site, is_wanted: Callable[[str], bool], until: threading.Event) -> str:
    import zmq

    server, address = site.listen(zmq.REP)

    def answer() -> None:
        with server:
            while not until.is_set():
                if server.poll(500):
                    server.send(HEARTBEAT if is_wanted(server.recv().decode()) else b"")

    threading.Thread(target=answer, daemon=True).start()
    return address


def _serve_grpc(site: Site, is_wanted: Callable[[str], bool], until: threading.Event) -> str:
    import grpc
    from parl.remote.grpc_heartbeat import heartbeat_pb2, heartbeat_pb2_grpc

    class Servicer:
        def Send(self, request: Any, context: Any) -> Any:
            if not is_wanted(request.client_id):
                context.abort(grpc.StatusCode.ABORTED, "This job is no longer wanted.")
            return heartbeat_pb2.Reply(tag=HEARTBEAT)

    server = grpc.server(ThreadPoolExecutor(2))
    heartbeat_pb2_grpc.add_GrpcHeartbeatServicer_to_server(Servicer(), server)
    port = server.add_insecure_port(f"{site.address}:0")
    server.start()
    threading.Thread(target=lambda: until.wait() and server.stop(0), daemon=True).start()
    return f"{site.address}:{port}"
