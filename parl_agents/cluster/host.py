"""The caller's end of the workers on a cluster: a thread for each, which takes a job and calls it.

PARL's client is left out. It starts its heartbeat server in a fork, where a current gRPC falls
silent; it waits for minutes on a full cluster or a dead job; and it never finds a lost master again.
`ClusterHost` does that part. The master, the workers, the jobs and `parl.remote_class` are PARL's own.
"""

from __future__ import annotations

import contextlib
import pickle
import queue
import threading
import time
import uuid
from collections.abc import Sequence
from typing import Any

from parl_agents.cluster import xparl
from parl_agents.cluster.keys import KeyChoice
from parl_agents.cluster.shipping import Shipment, Wire
from parl_agents.cluster.xparl import SECONDS_TO_ANSWER, Connection, HungUp, Site, Unreachable
from parl_agents.workers.links import Deliver, Failure, Host, Link, Lost, Placed, Request, Traffic, Waiting

_SECONDS_BETWEEN_TRIES = 1.0
_local = threading.local()


class ClusterHost(Host):
    """Starts each worker in a job of a cluster. A job ends once this no longer answers its heartbeats.

    Args:
        address: The master's `HOST:PORT`.
        key: The value of `cluster_key`.
        shipment: The files that each job gets.
        frame_stack: How many frames the observations in the workers' rollouts stack.
    """

    is_elastic = True
    traffic: Traffic

    def __init__(self, address: str, key: KeyChoice, shipment: Shipment, frame_stack: int = 1) -> None:
        self.master = xparl.check_master(address, key)
        self.frame_stack, self.traffic, self._shipment = frame_stack, Traffic(), shipment
        self.library = _server_class()().library()
        self.files = pickle.dumps(
            {"python_files": {}, "other_files": shipment.files, "empty_subfolders": set()}
        )
        self.jobs = set[str]()
        """The names of the jobs whose heartbeats are answered."""
        self._name = f"parl-agents-{uuid.uuid4().hex}".encode()
        self._heartbeat_addresses: dict[str, str] = {}
        self._job_lock, self._heartbeat_lock = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        self._next_try, self._why_not = 0.0, ""
        remote = xparl.load().remote
        parls_client = remote.client.get_global_client
        remote.remote_wrapper.get_global_client = lambda: getattr(_local, "job", None) or parls_client()

    def start(self, pickled_spec: bytes, deliver: Deliver) -> Link:
        return _ClusterLink(self, pickled_spec, deliver)

    def explained(self, message: Any) -> Any:
        if isinstance(message, Failure) and (advice := self._shipment.advice(message.description)):
            return Failure(advice, is_bad_input=True)
        return message

    def close(self) -> None:
        self.jobs.clear()
        self._closed.set()

    def take_job(self) -> Job | Waiting:
        """Take a job on a free CPU. However many workers wait, the master is asked once a second."""
        with self._job_lock:
            if time.monotonic() >= self._next_try:
                try:
                    return self._ask_for_job()
                except Unreachable as error:
                    self._why_not = str(error)
                    self._next_try = time.monotonic() + _SECONDS_BETWEEN_TRIES
            return Waiting(self._why_not)

    def heartbeat_address(self, host: str) -> str:
        """Return where the jobs of `host` send their heartbeats: a port on our address that faces it."""
        site = Site(xparl.address_towards(host), self.master.key)
        with self._heartbeat_lock:
            if site.address not in self._heartbeat_addresses:
                served = xparl.serve_heartbeats(site, self.jobs.__contains__, self._closed)
                self._heartbeat_addresses[site.address] = served
            return self._heartbeat_addresses[site.address]

    def _ask_for_job(self) -> Job:
        # This comes first, as a frozen master would give the CPU away later, to nobody.
        if not self.master.answers(seconds=3):
            raise Unreachable(f"the master at {self.master.address} does not answer")
        tag, *rest = self.master.ask(b"[CLIENT_SUBMIT]", self._name, self._name, b"1", b"0")
        if tag == b"[REJECT_CPU_JOB]":
            raise Unreachable(f"the master at {self.master.address} has GPUs only")
        if tag != b"[NORMAL]":
            raise Unreachable(f"the cluster at {self.master.address} has 0 free CPUs")
        return Job(self, pickle.loads(rest[0]))


class _ClusterLink(Link):
    def __init__(self, host: ClusterHost, pickled_spec: bytes, deliver: Deliver) -> None:
        self._host, self._deliver = host, deliver
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._stopped = threading.Event()
        self._job: Job | None = None
        self._thread = threading.Thread(target=self._run, args=(pickled_spec,), daemon=True)
        self._thread.start()

    def request(self, request: Request) -> None:
        self._requests.put(request)

    def stop(self) -> None:
        self._stopped.set()
        self._requests.put(None)
        if self._job:
            self._job.abandon()

    def join(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))

    def _run(self, pickled_spec: bytes) -> None:
        if not (job := self._wait_for_job()):
            return
        self._job = job
        try:
            if not self._stopped.is_set():
                self._deliver(self, Placed(job.host))
                self._serve(job.create(_server_class()), pickled_spec)
        except Exception as error:
            self._deliver(self, Lost(str(error)))
        finally:
            job.close()

    def _wait_for_job(self) -> Job | None:
        told = None
        while not self._stopped.is_set():
            if isinstance(found := self._host.take_job(), Job):
                try:
                    found.greet()
                    return found
                except OSError:  # No loss of ours, so it does not count as a restart.
                    threading.Thread(target=found.close, daemon=True).start()
                    found = Waiting(f"a job on {found.host} does not answer")
            if found != told:
                self._deliver(self, told := found)
            self._stopped.wait(_SECONDS_BETWEEN_TRIES)
        return None

    def _serve(self, server: Any, pickled_spec: bytes) -> None:
        if problem := server.check(self._host.library):
            self._deliver(self, Failure(problem, is_bad_input=True))
            return
        wire = Wire(self._host.frame_stack)
        started = pickle.loads(server.start(pickled_spec, self._host.frame_stack))
        self._deliver(self, self._host.explained(started))
        while request := self._requests.get():
            data = server.answer(sent := pickle.dumps(request, protocol=5))
            self._host.traffic.add(sent=len(sent), received=len(data))
            self._deliver(self, self._host.explained(wire.decode(data)))


def _server_class() -> type:
    """Return the class of a job's `Server`. It travels by value, so it runs where parl-agents is missing."""

    class JobServer:
        def library(self) -> dict[str, bytes]:
            """Hash each source file and recipe of parl-agents, whatever its line endings are."""
            import hashlib
            from importlib.resources import files
            from pathlib import Path

            root = Path(str(files("parl_agents")))
            paths = {path.relative_to(root).as_posix(): path for path in root.rglob("*")}
            return {
                name: hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).digest()
                for name, path in paths.items()
                if name.endswith((".py", ".yaml")) and "/." not in f"/{name}"
            }

        def check(self, callers: dict[str, bytes]) -> str | None:
            """Say what is wrong with this host's parl-agents, given the hashes of the caller's."""
            cure = "Install the same release or commit on every host."
            try:
                if changed := sorted(dict(self.library().items() ^ callers.items())):
                    others = f" and {len(changed) - 1} more files" * (len(changed) > 1)
                    return (
                        f"parl-agents on that host differs from the copy here, in {changed[0]}{others}. "
                        f"{cure}"
                    )
                import parl_agents.cluster.shipping  # noqa: F401
            except ImportError as error:
                return f"parl-agents does not import there ({error}). {cure}"
            return None

        def start(self, pickled_spec: bytes, frame_stack: int) -> bytes:
            from parl_agents.cluster.shipping import Wire
            from parl_agents.workers.links import Server

            self._server, self._wire = Server(), Wire(frame_stack)
            return self._wire.encode(self._server.start(pickled_spec))

        def answer(self, request: bytes) -> bytes:
            import pickle

            return self._wire.encode(self._server.answer(pickle.loads(request)))

    return JobServer


class Job:
    """One CPU of the cluster, used by one thread. PARL's proxy takes it for its client and its socket."""

    connected_to_master = True

    def __init__(self, client: ClusterHost, info: Any) -> None:
        self._client, self._info, self._name = client, info, uuid.uuid4().hex
        self.host = info.job_address.rpartition(":")[0]
        self.pyfiles, self.ctx = client.files, self
        self._key = client.master.key
        self._connection: Connection | None = None
        client.jobs.add(self._name)

    def greet(self) -> None:
        """Tell the job where its heartbeats go. For a while the master still gives out a dead host's."""
        ours = self._client.heartbeat_address(self.host)
        greeting = (xparl.HEARTBEAT, ours.encode(), b"None", b"", self._name.encode())
        # The job closes that socket without waiting for its answer to leave.
        with contextlib.suppress(HungUp):
            xparl.ask(self._info.ping_heartbeat_address, self._key, *greeting, seconds=SECONDS_TO_ANSWER)

    def create(self, cls: type) -> Any:
        """Make a `parl.remote_class` object of `cls`, whose calls raise `Unreachable` rather than hang."""
        cls.__module__ = "<by value>"  # Otherwise the job would look for a file at our path.
        _local.job = self
        try:
            return xparl.load().remote_class(cls)()
        finally:
            _local.job = None

    def abandon(self) -> None:
        """From any thread: make a call under way raise, and have the job end at its next heartbeat."""
        self._client.jobs.discard(self._name)

    def close(self) -> None:
        """Give the CPU back. A job that is still in a call ends after it, or at its next heartbeat."""
        self.abandon()
        if self._connection:
            self._connection.close()
        with contextlib.suppress(Unreachable):
            xparl.ask(self._info.job_address, self._key, b"[KILLJOB]", seconds=SECONDS_TO_ANSWER)

    # PARL's proxy calls the methods below, which stand for those of its client, context and socket.

    def submit_job(self, *_: Any) -> Any:
        return self._info

    def socket(self, kind: int) -> Job:
        return self

    def connect(self, address: str) -> None:
        self._connection = Connection(address.removeprefix("tcp://"), self._key)

    def setsockopt(self, *_: Any) -> None:
        """PARL sets only its own deadlines."""

    def send_multipart(self, frames: Sequence[bytes]) -> None:
        assert self._connection
        self._connection.send(frames)

    def recv_multipart(self) -> list[bytes]:
        assert self._connection
        try:
            return self._connection.receive(lambda: self._name in self._client.jobs)
        except Unreachable:
            raise Unreachable("its job was killed, is frozen, or is cut off") from None
