"""All that is adapted in PARL, and all that depends on its insides. It is written for one version.

PARL's client is left out. It starts its heartbeat server in a fork, where a current gRPC falls
silent; it waits for minutes on a full cluster or a dead job; and it never finds a lost master again.
`Client` does that part. The master, the workers, the jobs and `parl.remote_class` are PARL's own.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import pickle
import runpy
import socket
import sys
import threading
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from parl_agents import _install
from parl_agents._runtime import silent_logs
from parl_agents.errors import InputError

PARL_VERSION = "2.2.1"
_PARL = _install.pip("install", "--no-deps", f"parl=={PARL_VERSION}")
_INSTALL = f"Run: {_install.command('cluster')} && {_PARL}"
_SILENT_MS = 10_000
"""A job that has answered no ping of ZeroMQ's for this long is frozen or cut off."""
_local = threading.local()


class Unreachable(ConnectionError):
    """The master or a job does not answer."""


def load(with_paddle: bool = True) -> Any:
    """PARL. Without Paddle it loads in a fifth of the time, but has no Model, Algorithm or Agent."""
    is_lean = not with_paddle and "paddle" not in sys.modules
    if is_lean:
        os.environ["XPARL_igonre_core"] = "true"  # noqa: SIM112 (PARL's spelling)
        sys.modules["paddle"] = None  # type: ignore[assignment]
    try:
        with silent_logs():
            import parl.remote
    except Exception as error:
        raise InputError(f"A cluster needs PARL, which does not import ({error}). {_INSTALL}") from error
    finally:
        if is_lean:
            del sys.modules["paddle"]
    if parl.__version__ != PARL_VERSION:
        raise InputError(f"A cluster needs PARL {PARL_VERSION}, not {parl.__version__}. {_INSTALL}")
    return parl


def own_address() -> str | None:
    """The address under which xparl would announce this host."""
    from parl.utils import get_ip_address

    with silent_logs():
        return get_ip_address()


def ask(address: str, *frames: bytes, seconds: float = 5.0) -> list[bytes]:
    """One request on a socket of its own, so that a lost answer spoils no later one."""
    import zmq

    requests: Any = zmq.Context.instance().socket(zmq.REQ)
    with requests:
        requests.linger = 0
        requests.connect(f"tcp://{address}")
        requests.send_multipart(frames)
        if not requests.poll(int(1000 * seconds)):
            raise Unreachable(f"{address} does not answer")
        return requests.recv_multipart()


def answers(master: str, seconds: float) -> bool:
    try:
        return ask(master, b"[NORMAL]", seconds=seconds) == [b"[NORMAL]"]
    except Unreachable:
        return False


def check_master(master: str) -> None:
    """Refuse an address with no master, or with one whose pickles we could not read."""
    if not (importlib.util.find_spec("parl") and importlib.util.find_spec("zmq")):
        load(with_paddle=False)  # It fails, and says what to install.
    if not answers(master, seconds=8):
        raise InputError(
            f"No xparl master answers at {master}. Check the address and the firewall, or start one "
            "with `parl-agents cluster start`."
        )
    theirs = [frame.decode() for frame in ask(master, b"[CHECK_VERSION]")[1:4]]
    ours = [PARL_VERSION, *map(str, sys.version_info[:2])]
    if theirs != ours:
        form = "PARL {} on Python {}.{}"
        raise InputError(f"The master at {master} has {form.format(*theirs)}; we have {form.format(*ours)}.")


def hosts(master: str) -> list[tuple[str, int, int]]:
    """Each worker's address, and its free and used CPUs as of its last report."""
    workers = pickle.loads(ask(master, b"[MONITOR]")[1])["workers"]
    return sorted((address, one["vacant_cpus"], one["used_cpus"]) for address, one in workers.items())


class Client:
    """Takes CPUs from a master. A job ends by itself once this no longer answers its heartbeats."""

    def __init__(self, master: str, files: Mapping[str, bytes]) -> None:
        import grpc
        from parl.remote import remote_wrapper
        from parl.remote.grpc_heartbeat import heartbeat_pb2, heartbeat_pb2_grpc

        self.master, self.jobs = master, set[str]()
        self.files = pickle.dumps({"python_files": {}, "other_files": files, "empty_subfolders": set()})
        self._name, jobs = f"parl-agents-{uuid.uuid4().hex}".encode(), self.jobs

        class Heartbeats:
            def Send(self, request: Any, context: Any) -> Any:
                if request.client_id not in jobs:
                    context.abort(grpc.StatusCode.ABORTED, "This job is no longer wanted.")
                return heartbeat_pb2.Reply(tag=b"[HEARTBEAT]")

        self._server = grpc.server(ThreadPoolExecutor(2))
        heartbeat_pb2_grpc.add_GrpcHeartbeatServicer_to_server(Heartbeats(), self._server)
        self.port = self._server.add_insecure_port("[::]:0")
        self._server.start()
        stock = load().remote.client.get_global_client
        remote_wrapper.get_global_client = lambda: getattr(_local, "job", None) or stock()

    def take_job(self) -> Job | None:
        """A job on a free CPU, or None if there is none."""
        # First, as a frozen master would give the CPU away later, to nobody.
        if not answers(self.master, seconds=3):
            raise Unreachable(f"the master at {self.master} does not answer")
        tag, *rest = ask(self.master, b"[CLIENT_SUBMIT]", self._name, self._name, b"1", b"0")
        if tag == b"[REJECT_CPU_JOB]":
            raise Unreachable(f"the master at {self.master} has GPUs only")
        return Job(self, pickle.loads(rest[0])) if tag == b"[NORMAL]" else None

    def close(self) -> None:
        self.jobs.clear()
        self._server.stop(0).wait(2)


class Job:
    """One CPU of the cluster, used by one thread. PARL's proxy takes it for its client and its socket."""

    connected_to_master = True

    def __init__(self, client: Client, info: Any) -> None:
        self._client, self._info, self._name = client, info, uuid.uuid4().hex
        self.host = info.job_address.rpartition(":")[0]
        self.pyfiles, self.ctx = client.files, self
        self._sockets: list[Any] = []
        client.jobs.add(self._name)

    def create(self, cls: type) -> Any:
        """A `parl.remote_class` object of `cls`, whose calls raise `Unreachable` rather than hang."""
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((self.host, 9))  # Sends nothing. It picks our address on the way to the job.
            heartbeats = f"{probe.getsockname()[0]}:{self._client.port}".encode()
        greeting = (b"[HEARTBEAT]", heartbeats, b"None", b"", self._name.encode())
        ask(self._info.ping_heartbeat_address, *greeting)
        cls.__module__ = "<by value>"  # Otherwise the job would look for a file at our path.
        _local.job = self
        try:
            return load().remote_class(cls)()
        finally:
            _local.job = None

    def abandon(self) -> None:
        """From any thread: make a call under way raise, and have the job end at its next heartbeat."""
        self._client.jobs.discard(self._name)

    def close(self) -> None:
        """Give the CPU back. A job that is still in a call ends after it, or at its next heartbeat."""
        self.abandon()
        if self._sockets:
            # An event for a closed monitor would block ZeroMQ's one I/O thread, and so every socket.
            self._requests.disable_monitor()
        for one in self._sockets:
            one.close(0)
        with contextlib.suppress(Unreachable):
            ask(self._info.job_address, b"[KILLJOB]", seconds=0.5)

    # What PARL's proxy calls.

    def submit_job(self, *_: Any) -> Any:
        return self._info

    def socket(self, kind: int) -> Job:
        import zmq

        context: Any = zmq.Context.instance()
        self._requests: Any = context.socket(kind)
        self._requests.heartbeat_ivl, self._requests.heartbeat_timeout = _SILENT_MS // 5, _SILENT_MS
        self._ends = self._requests.get_monitor_socket(zmq.EVENT_DISCONNECTED, f"inproc://{self._name}")
        self._sockets = [self._requests, self._ends]
        return self

    def connect(self, address: str) -> None:
        self._requests.connect(address)

    def setsockopt(self, *_: Any) -> None:
        """PARL sets only its own deadlines."""

    def send_multipart(self, frames: Sequence[bytes]) -> None:
        self._requests.send_multipart(frames, copy=False)

    def recv_multipart(self) -> list[bytes]:
        while not self._requests.poll(200):
            if self._ends.poll(0) or self._name not in self._client.jobs:
                raise Unreachable("its job was killed, is frozen, or is cut off")
        return self._requests.recv_multipart()


def run_master(port: int) -> None:
    """PARL's master, deaf to the workers that it has dropped: their late messages would end it."""
    master = load(with_paddle=False).remote.Master(port)
    requests = master.client_socket

    def is_late(message: list[bytes]) -> bool:
        if message[0] == b"[NEW_JOB]":
            return pickle.loads(message[1]).worker_address not in master.worker_manager.worker_hostname
        is_report = message[0] == b"[WORKER_STATUS_UPDATE_TAG]"
        return is_report and message[1].decode() not in master.worker_manager.worker_hostname

    class Filter:
        send_multipart, setsockopt = requests.send_multipart, requests.setsockopt

        def recv_multipart(self) -> list[bytes]:
            while is_late(message := requests.recv_multipart()):
                requests.send_multipart([b"[NORMAL]"])
            return message

    master.client_socket = Filter()
    master.run()


def run_worker(master: str, cpus: int, launcher: Sequence[str]) -> None:
    """PARL's worker. `launcher` is a command that passes its arguments to `run_script`."""
    worker = load(with_paddle=False).remote.worker
    worker.XPARL_PYTHON = list(launcher)
    worker.Worker(master, cpus).run()


def run_script(arguments: Sequence[str]) -> None:
    """One of PARL's programs, without the seconds in which PARL looks for Paddle."""
    load(with_paddle=False)
    sys.argv, sys.path[0] = list(arguments), str(Path(arguments[0]).parent)
    runpy.run_path(arguments[0], run_name="__main__")
