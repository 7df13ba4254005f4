"""xparl's master, worker and job, as we run them: with the key, on one address, and with no web server.

As a program it takes `IP KEY ROLE ARGUMENTS...`. `IP` is the address to listen on, and `KEY` is the path of
the key file, or empty. The role `host` keeps a `worker` alive, and a worker starts a `job` for each CPU.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import importlib
import os
import pickle
import shutil
import stat
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from parl_agents._runtime import without_collector
from parl_agents.cluster import xparl
from parl_agents.cluster.keys import Key
from parl_agents.cluster.xparl import HEARTBEAT, Connection, Site, Unreachable, client_socket, server_socket

JOB_FOLDERS = "PARL_AGENTS_JOBS"
"""This variable has the path with which the folders of a worker's jobs begin. A job's process id follows."""
_MODULE = "parl_agents.cluster.programs"
_FIRST_ANSWER_MS = 10_000
_SECONDS_BETWEEN_HEARTBEATS = 2.0
_SECONDS_WITHOUT_HEARTBEAT = 30.0
"""As in xparl, after this long the other end counts as gone."""
_SECONDS_WITHOUT_MASTER = 8.0
"""PARL's worker gives a request up after 10 s, and from then on frees no CPU, though it may live on."""
_site: Site | None = None


def command(site: Site, *arguments: object) -> list[str]:
    """Return the command line of this program, for a role and its arguments."""
    key_file = str(site.key.path) if site.key else ""
    return [sys.executable, "-m", _MODULE, site.address, key_file, *map(str, arguments)]


def main(address: str, key_file: str, role: str, *arguments: str) -> None:
    """Run the program of `role`."""
    site = Site(address, Key(key_file) if key_file else None)
    if role == "job":
        _run_job(site, arguments)
        return
    if stat.S_ISFIFO(os.fstat(0).st_mode):
        threading.Thread(target=_end_with_the_command, daemon=True).start()
    _allow_many_sockets()
    if role == "master":
        _run_master(site, int(arguments[0]))
    elif role == "host":
        _keep_worker(site, *arguments)
    else:
        _run_worker(site, arguments[0], int(arguments[1]))
        os._exit(1)  # PARL's threads would keep a worker without a master alive.


def site_of_job() -> Site:
    """Inside a job, return its announced address and its key. A job of xparl's own worker has no key."""
    return _site or Site(str(xparl.announced_address()), None)


def _run_master(site: Site, port: int) -> None:
    """Run a master that is deaf to the workers that it has dropped, as their late messages would end it."""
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


def _run_worker(site: Site, master: str, cpus: int) -> None:
    """Run a worker without a log server, whose jobs are started through this program."""
    module = _program("worker", site)
    module.XPARL_PYTHON = command(site, "job")

    def _create_log_server(worker: Any, port: None) -> tuple[Any, str]:
        worker.reply_log_server_socket.close()
        return SimpleNamespace(kill=lambda: None, wait=lambda: None), "none"

    def check_env_consistency(worker: Any) -> None:
        """PARL waits only half a second for the master's first answers."""
        worker.request_master_socket.rcvtimeo = _FIRST_ANSWER_MS
        module.Worker.check_env_consistency(worker)

    changed = {method.__name__: method for method in (_create_log_server, check_env_consistency)}
    type("Worker", (module.Worker,), changed)(master, cpus).run()


def _run_job(site: Site, arguments: Sequence[str]) -> None:
    """Run a job. `arguments` are those with which PARL's worker would start its script."""
    global _site
    _site = site
    module = _program("job", site)
    module.tempfile = SimpleNamespace(mkdtemp=_make_job_folder)
    module.importlib = SimpleNamespace(reload=without_collector()(importlib.reload))  # That loads Paddle.
    module.Job(arguments[arguments.index("--worker_address") + 1], "none")


def _keep_worker(site: Site, address: str, cpus: str) -> None:
    """Have a sound worker whenever the master at `address` can be reached."""
    master = xparl.Master(address, site.key)
    while True:
        while not master.answers(seconds=3):
            time.sleep(0.5)
        worker = subprocess.Popen(command(site, "worker", address, cpus), stdin=subprocess.DEVNULL)
        while worker.poll() is None and master.answers(_SECONDS_WITHOUT_MASTER):
            remove_job_folders(os.environ[JOB_FOLDERS])
            time.sleep(1)
        print(f"{time.ctime()}: the worker ended or lost its master. Restarting it.", flush=True)
        _kill_the_others()
        worker.wait()
        remove_job_folders(os.environ[JOB_FOLDERS])


def _kill_the_others() -> None:
    """Kill the rest of our session, as the jobs of a dead worker are no longer our descendants."""
    import psutil

    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if pid != os.getpid() and os.getsid(pid) == os.getpid():
                psutil.Process(pid).kill()


def _end_with_the_command() -> None:
    """A command in the foreground holds a pipe to our input, which closes even if it is killed."""
    os.read(0, 1)
    _kill_the_others()
    os._exit(1)


def _allow_many_sockets() -> None:
    """The heartbeats to each worker, or each job, take three. The usual limits allow about 250 of those."""
    import resource

    import zmq

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    context: zmq.Context = zmq.Context.instance()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))


def _make_job_folder() -> str:
    """Make the folder in which this job keeps the files that it is sent."""
    parent, prefix = os.path.split(os.environ[JOB_FOLDERS])
    return tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-", dir=parent)


def remove_job_folders(prefix: str) -> None:
    """Remove the folders of the jobs that have ended. PARL removes one only after a clean end."""
    import psutil

    for folder in glob.glob(f"{glob.escape(prefix)}[0-9]*-*"):
        with contextlib.suppress(psutil.NoSuchProcess, ValueError):
            job = psutil.Process(int(folder.removeprefix(prefix).partition("-")[0]))
            if job.status() != psutil.STATUS_ZOMBIE:
                continue
        shutil.rmtree(folder, ignore_errors=True)


def _program(name: str, site: Site) -> Any:
    """Import and adapt one of PARL's programs, without the seconds in which PARL looks for Paddle."""
    remote = xparl.load(with_paddle=False).remote
    sys.path[0] = str(Path(remote.__file__).parent)  # PARL's job takes itself for a script in that folder.
    module: Any = importlib.import_module(f"parl.remote.{name}")
    module.zmq, module.get_ip_address = _Zmq(site), lambda: site.address
    module.HeartbeatServerThread = functools.partial(HeartbeatListener, site)
    if site.key:
        module.HeartbeatClientThread = functools.partial(HeartbeatSender, site.key)
    return module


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


class HeartbeatListener(threading.Thread):
    """Stands for PARL's `HeartbeatServerThread`. It calls back once the heartbeats have stopped."""

    def __init__(self, site: Site, heartbeat_exit_callback_func: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self._call_back, self._ended = heartbeat_exit_callback_func, threading.Event()
        self._heard_at = time.monotonic()
        self._address = xparl.serve_heartbeats(site, self._hear, self._ended)

    def _hear(self, name: str) -> bool:
        self._heard_at = time.monotonic()
        return True

    def run(self) -> None:
        while not self._ended.wait(_SECONDS_BETWEEN_HEARTBEATS):
            if time.monotonic() - self._heard_at > _SECONDS_WITHOUT_HEARTBEAT:
                self.exit()
        self._call_back()

    def get_address(self) -> str:
        """Return the `IP:PORT` to which the heartbeats go."""
        return self._address

    def set_host_pid(self, pid: int) -> None:
        """PARL would watch the worker's process too. Our jobs are ended along with their worker."""

    def exit(self) -> None:
        """Stop listening, and call back."""
        self._ended.set()


class HeartbeatSender(threading.Thread):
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
        connection = Connection(self._address, self._key, seconds_of_silence=_SECONDS_WITHOUT_HEARTBEAT)
        with contextlib.closing(connection), contextlib.suppress(Unreachable):
            while connection.ask([self._sender], _SECONDS_WITHOUT_HEARTBEAT) == [HEARTBEAT]:
                time.sleep(_SECONDS_BETWEEN_HEARTBEATS)
        self._call_back()


if __name__ == "__main__":
    importlib.import_module(_MODULE).main(*sys.argv[1:])  # The module that a job's workers import too.
