"""PARL's master, worker and job, as we run them: with the key, on one address, and with no web server."""

from __future__ import annotations

import functools
import importlib
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from parl_agents.actors.cluster import heartbeats, job_folders, xparl
from parl_agents.actors.cluster.sockets import Site, client_socket, server_socket

_FIRST_ANSWER_MS = 10_000
_site: Site | None = None


def site_of_job() -> Site:
    """Inside a job: the address that it announces, and its key. A job of xparl's own worker has no key."""
    return _site or Site(str(xparl.own_address()), None)


class _Zmq:
    """Stands for the module `zmq` in one of PARL's programs, and for its contexts.

    So PARL's sockets keep to the site, and those of a user's simulator in the same process are left alone.
    """

    def __init__(self, site: Site) -> None:
        import zmq

        self._site, self._zmq, self.Context = site, zmq, self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._zmq, name)

    def instance(self) -> _Zmq:
        return self

    __call__ = instance

    def socket(self, kind: int) -> Any:
        return client_socket(self._site.key) if kind == self._zmq.REQ else _Server(self._site, kind)


class _Server:
    """A socket that takes the site's address where PARL asks for every interface."""

    def __init__(self, site: Site, kind: int) -> None:
        self._socket, self._where = server_socket(site.key, kind), f"tcp://{site.address}"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    def bind(self, addr: str) -> None:
        self._socket.bind(addr.replace("tcp://*", self._where))

    def bind_to_random_port(self, addr: str) -> int:
        return self._socket.bind_to_random_port(self._where)


def _program(name: str, site: Site) -> Any:
    """Its module, without the seconds in which PARL looks for Paddle."""
    remote = xparl.load(with_paddle=False).remote
    sys.path[0] = str(
        Path(remote.__file__).parent
    )  # As for a script there, which the job's takes itself for.
    module: Any = importlib.import_module(f"parl.remote.{name}")
    module.zmq, module.get_ip_address = _Zmq(site), lambda: site.address
    module.HeartbeatServerThread = functools.partial(heartbeats.Listener, site)
    if site.key:
        module.HeartbeatClientThread = functools.partial(heartbeats.Sender, site.key)
    return module


def run_master(site: Site, port: int) -> None:
    """Deaf to the workers that it has dropped: their late messages would end it."""
    master = _program("master", site).Master(port)
    requests = master.client_socket

    def is_late(message: list[bytes]) -> bool:
        if message[0] == b"[NEW_JOB]":
            return pickle.loads(message[1]).worker_address not in master.worker_manager.worker_hostname
        is_report = message[0] == b"[WORKER_STATUS_UPDATE_TAG]"
        return is_report and message[1].decode() not in master.worker_manager.worker_hostname

    class Filter:
        setsockopt = requests.setsockopt

        def recv_multipart(self) -> list[bytes]:
            while is_late(message := requests.recv_multipart()):
                requests.send_multipart([b"[NORMAL]"])
            self._added = [xparl.KEYED_HEARTBEATS] if message[0] == b"[CHECK_VERSION]" else []
            return message

        def send_multipart(self, frames: list[bytes]) -> None:
            requests.send_multipart(frames + self._added)

    master.client_socket = Filter()
    master.run()


def run_worker(site: Site, master: str, cpus: int, launcher: Sequence[str]) -> None:
    """`launcher` is a command that passes its arguments to `run_job`."""
    module = _program("worker", site)
    module.XPARL_PYTHON = list(launcher)

    def _create_log_server(worker: Any, port: None) -> tuple[Any, str]:
        worker.reply_log_server_socket.close()
        return SimpleNamespace(kill=lambda: None, wait=lambda: None), "none"

    def check_env_consistency(worker: Any) -> None:
        """PARL waits only half a second for the master's first answers."""
        worker.request_master_socket.rcvtimeo = _FIRST_ANSWER_MS
        module.Worker.check_env_consistency(worker)

    changed = {method.__name__: method for method in (_create_log_server, check_env_consistency)}
    type("Worker", (module.Worker,), changed)(master, cpus).run()


def run_job(site: Site, arguments: Sequence[str]) -> None:
    """`arguments` are those with which PARL's worker would start its script."""
    global _site
    _site = site
    module = _program("job", site)
    module.tempfile = SimpleNamespace(mkdtemp=job_folders.make)
    module.Job(arguments[arguments.index("--worker_address") + 1], "none")
