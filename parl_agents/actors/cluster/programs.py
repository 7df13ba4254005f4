"""PARL's master, worker and job, as `parl-agents cluster` runs them: with the key, and with no web server."""

from __future__ import annotations

import importlib
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from parl_agents.actors.cluster import xparl
from parl_agents.actors.cluster.keys import Key
from parl_agents.actors.cluster.sockets import KeyedZmq, Site

_FIRST_ANSWER_MS = 10_000
_site: Site | None = None


def site_of_job() -> Site:
    """Inside a job: the address that it announces, and its key. A job of xparl's own worker has no key."""
    return _site or Site(str(xparl.own_address()), None)


def _program(name: str, key: Key | None) -> Any:
    """Its module, without the seconds in which PARL looks for Paddle."""
    remote = xparl.load(with_paddle=False).remote
    sys.path[0] = str(
        Path(remote.__file__).parent
    )  # As for a script there, which the job's takes itself for.
    module: Any = importlib.import_module(f"parl.remote.{name}")
    if key:
        module.zmq = KeyedZmq(key)
    return module


def run_master(port: int, key: Key | None) -> None:
    """Deaf to the workers that it has dropped: their late messages would end it."""
    master = _program("master", key).Master(port)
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


def run_worker(master: xparl.Master, cpus: int, launcher: Sequence[str]) -> None:
    """`launcher` is a command that passes its arguments to `run_job`."""
    module = _program("worker", master.key)
    module.XPARL_PYTHON = list(launcher)

    def _create_log_server(worker: Any, port: None) -> tuple[Any, str]:
        worker.reply_log_server_socket.close()
        return SimpleNamespace(kill=lambda: None, wait=lambda: None), "none"

    def check_env_consistency(worker: Any) -> None:
        """PARL waits only half a second for the master's first answers."""
        worker.request_master_socket.rcvtimeo = _FIRST_ANSWER_MS
        module.Worker.check_env_consistency(worker)

    changed = {method.__name__: method for method in (_create_log_server, check_env_consistency)}
    type("Worker", (module.Worker,), changed)(master.address, cpus).run()


def run_job(arguments: Sequence[str], key: Key | None) -> None:
    """`arguments` are those with which PARL's worker would start its script."""
    global _site
    module = _program("job", key)
    _site = Site(str(xparl.own_address()), key)
    module.Job(arguments[arguments.index("--worker_address") + 1], "none")
