"""`parl-agents cluster`: starts xparl's programs, and records them so that only they are ever ended."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shlex
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parl_agents._runtime import cores
from parl_agents.cluster import keys, programs, xparl
from parl_agents.cluster.keys import KeyChoice
from parl_agents.cluster.xparl import Site, Unreachable
from parl_agents.errors import InputError, TrainingError
from parl_agents.settings.tools import NodeSettings

_SECONDS_TO_START, _SECONDS_FOR_EACH_CPU = 90.0, 10.0
_SECONDS_BETWEEN_TRIES = 0.3
_MARK = "PARL_AGENTS_NODE"
"""A variable that the program's descendants inherit. Unlike a process id, its value is never reused."""


def start(key: KeyChoice = None, **settings: Any) -> None:
    """Start a master on this host, and a worker unless `cpus` is 0. A missing default key is made."""
    s = NodeSettings.parse(settings)
    if key is None:
        keys.make(keys.default_file())
    with _supervised(s) as launcher:
        site = Site(s.address or own_address(), xparl.read_key(key))
        _check_free(site.address, s.port, s.wait)
        master = xparl.Master(f"{site.address}:{s.port}", site.key)
        launcher.add_master(site, master)
        if s.cpus != 0:
            launcher.add_worker(site, master)
        print("\n".join(_next_steps(site, master, key)), flush=True)


def join(master: str, key: KeyChoice = None, **settings: Any) -> None:
    """Start a worker on this host, which comes back by itself whenever it has lost the master."""
    s = NodeSettings.parse({"master": master} | settings)
    if s.cpus == 0:
        raise InputError("A host must join with at least one CPU, and --cpus is 0.")
    xparl.check_installed()
    with _supervised(s) as launcher:
        found = _find(master, key, s.wait)
        site = Site(_address_for(found, s.address), found.key)
        _check_free(site.address, 0, s.wait)
        launcher.add_worker(site, found)


def status(master: str | None, key: KeyChoice = None, wait: Any = 0) -> None:
    """Print the workers and CPUs of the cluster at `master`, or of those that this host belongs to."""
    s = NodeSettings.parse({"master": master, "wait": wait})
    xparl.check_installed()
    masters = (
        [master] if master else sorted({record.master for record in _read_records() if record.processes()})
    )
    if not masters:
        print("This host is in no cluster. To see another cluster, give its master's HOST:PORT.")
    for address in masters:
        hosts = _find(address, key, s.wait).hosts()
        free, used = sum(host[1] for host in hosts), sum(host[2] for host in hosts)
        print(f"Master {address}: {_count(len(hosts), 'worker')}, {_count(free, 'CPU')} free, {used} used")
        for worker, free, used in hosts:
            print(f"  {worker.rpartition(':')[0]}: {free} free, {used} used")


def stop() -> None:
    """End what `start` and `join` began on this host, and nothing else."""
    for record in (found := _read_records()):
        record.stop()
        print(f"Stopped the {'master at' if record.role == 'master' else 'worker of'} {record.master}.")
    if not found:
        print("Nothing was started on this host.")


def own_address() -> str:
    """Return this host's address, or raise an error that says how to give it one."""
    xparl.load(with_paddle=False)
    if address := xparl.announced_address():
        return address
    raise InputError(
        "Cannot find this host's address: it has no default route, and its name resolves to nothing, to "
        "127.0.0.1 or to 127.0.1.1. Give `cluster start` the address with --address IP, or put it in "
        "/etc/hosts. For a cluster on this machine alone, give --address 127.0.0.1."
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _find(address: str, key: KeyChoice, seconds: float) -> xparl.Master:
    """Wait for a master. The key is read afterwards, as the master may make it in a shared home."""

    def knock() -> None:
        host, _, port = xparl.located(address).rpartition(":")
        socket.create_connection((host, int(port)), timeout=3).close()

    if seconds and (error := _keep_trying(knock, seconds)):
        raise InputError(f"No xparl master answers at {address} after {seconds:g} s: {error}.")
    return xparl.check_master(address, key)


def _address_for(master: xparl.Master, given: str | None) -> str:
    """Choose a worker's address. It is on loopback only if the master is, as learners have to reach it."""
    host, _, port = master.address.rpartition(":")
    facing = xparl.address_towards(host)
    if given and xparl.is_loopback(given) and not xparl.is_loopback(facing):
        raise InputError(f"The cluster at {master.address} cannot reach {given}. Try --address {facing}.")
    is_xparls = xparl.is_loopback(facing) and xparl.EVERY_INTERFACE in xparl.listening_on(int(port))
    return given or (own_address() if is_xparls else facing)


def _check_free(address: str, port: int, seconds: float) -> None:
    if error := _keep_trying(lambda: socket.create_server((address, port)).close(), seconds):
        if error.errno == errno.EADDRNOTAVAIL:
            raise InputError(f"This host has no address {address}. Give one of its own with --address.")
        raise InputError(f"Cannot use port {port}: {os.strerror(error.errno or 0)}. Choose another --port.")


def _keep_trying(attempt: Callable[[], None], seconds: float) -> OSError | None:
    """Repeat `attempt` for up to `seconds`. Return the last error if it never worked."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            attempt()
            return None
        except OSError as error:
            if time.monotonic() >= deadline:
                return error
        time.sleep(_SECONDS_BETWEEN_TRIES)


def _next_steps(site: Site, master: xparl.Master, choice: KeyChoice) -> Iterator[str]:
    reached = master.address
    if not site.key:
        reached += " --no-key"
        yield "It has no key, so anyone who reaches its hosts can run code on them."
    else:
        reached += f" --key {shlex.quote(str(site.key.path))}" if choice else ""
        yield f"Its key is in {site.key.path}. Anyone with that file can run code on every host."
    if not xparl.is_loopback(site.address):
        if site.key:
            path, home = site.key.path, Path.home()
            there = path.relative_to(home) if not choice and path.is_relative_to(home) else path
            yield "To bring the key to a host that does not share this folder:"
            yield f"  ssh HOST {shlex.quote(shlex.join(['mkdir', '-p', str(there.parent)]))}"
            yield f"  {shlex.join(['scp', '-p', str(path), f'HOST:{there}'])}"
        yield f"On other hosts: parl-agents cluster join {reached}"
    yield f"To train: parl-agents train ALGO ENV --cluster {reached} --actors N"


@contextlib.contextmanager
def _supervised(s: NodeSettings) -> Iterator[_Launcher]:
    """What the block starts is ended if it fails. In the foreground, it then runs until a signal comes."""
    with contextlib.ExitStack() as stack:
        if s.foreground:
            stack.enter_context(contextlib.suppress(KeyboardInterrupt))
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield (launcher := _Launcher(s, stack))
        if s.foreground:
            launcher.wait_for_an_end()


class _Launcher:
    """Starts the programs of one command, and waits until each is up."""

    def __init__(self, settings: NodeSettings, stack: contextlib.ExitStack) -> None:
        self._settings, self._stack = settings, stack
        self._records: dict[int, _Record] = {}

    def add_master(self, site: Site, master: xparl.Master) -> None:
        record = self._launch(site, "master", master, self._settings.port)
        self._wait(record, lambda: master.answers(seconds=3), _SECONDS_TO_START)
        print(f"The master is at {master.address}.", flush=True)

    def add_worker(self, site: Site, master: xparl.Master) -> None:
        def ours() -> set[str]:
            return {worker for worker, _, _ in master.hosts() if worker.startswith(f"{site.address}:")}

        before, cpus = ours(), self._settings.cpus or cores()
        record = self._launch(site, "host", master, master.address, cpus)
        self._wait(record, lambda: bool(ours() - before), _SECONDS_TO_START + _SECONDS_FOR_EACH_CPU * cpus)
        log = "" if self._settings.foreground else f" Its log is {record.log}"
        print(f"{site.address} has joined {master.address} with {_count(cpus, 'CPU')}.{log}", flush=True)

    def wait_for_an_end(self) -> None:
        """As a container's first process, we are also the parent of every orphan, and pass over those."""
        while not (record := self._records.get(os.wait()[0])):
            pass
        if record.path.exists():  # It was not `cluster stop`.
            raise TrainingError(f"The {record.role} has ended.")

    def _launch(self, site: Site, role: str, master: xparl.Master, *arguments: object) -> _Record:
        launch = _launched(site, role, master.address, *arguments, foreground=self._settings.foreground)
        record = self._stack.enter_context(launch)
        self._records[record.pid] = record
        return record

    def _wait(self, record: _Record, is_up: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            with contextlib.suppress(Unreachable):
                if is_up():
                    return
            time.sleep(_SECONDS_BETWEEN_TRIES)
            if time.monotonic() > deadline or not record.processes():
                log = record.log.read_text(errors="replace")[-2000:]
                ending = f" Its log ends:\n{log}" if log else ""
                raise TrainingError(f"The {record.role} failed to start.{ending}")


@dataclass(frozen=True)
class _Record:
    """What is stored about a program that `start` or `join` began."""

    path: Path
    role: str
    master: str
    pid: int
    jobs: str | None = None
    """The path with which the folders of its jobs begin."""

    @property
    def log(self) -> Path:
        return self.path.with_suffix(".log")

    def processes(self) -> list[Any]:
        import psutil

        found = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(pid) == self.pid and psutil.Process(pid).environ().get(_MARK) == self.path.stem:
                    found.append(psutil.Process(pid))
        return found

    def stop(self) -> None:
        import psutil

        self.path.unlink(missing_ok=True)  # First, so a command in the foreground sees that this is meant.
        while processes := self.processes():  # One may have started another meanwhile.
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.log.unlink(missing_ok=True)
        if self.jobs:
            programs.remove_job_folders(self.jobs)


@contextlib.contextmanager
def _launched(site: Site, role: str, master: str, *arguments: object, foreground: bool) -> Iterator[_Record]:
    """The program is ended if the block fails. In the `foreground` it has our output, and ends with us."""
    _state_folder().mkdir(parents=True, exist_ok=True)
    path = _state_folder() / f"{uuid.uuid4().hex}.json"
    jobs = os.path.join(tempfile.gettempdir(), f"parl-agents-job-{path.stem[:8]}-")
    with path.with_suffix(".log").open("wb") as log:
        process = subprocess.Popen(
            programs.command(site, role, *arguments),
            stdin=subprocess.PIPE if foreground else subprocess.DEVNULL,
            stdout=None if foreground else log,
            stderr=None if foreground else log,
            cwd=_state_folder(),
            env=os.environ | {_MARK: path.stem, programs.JOB_FOLDERS: jobs},
            start_new_session=True,
        )
    record = _Record(path, role, master, process.pid, jobs)
    try:
        path.write_text(json.dumps({"role": role, "master": master, "pid": process.pid, "jobs": jobs}))
        yield record
    except BaseException:
        record.stop()
        raise
    if foreground:
        record.stop()


def _read_records() -> list[_Record]:
    return [_Record(path, **json.loads(path.read_text())) for path in sorted(_state_folder().glob("*.json"))]


def _state_folder() -> Path:
    """Return a folder of this host alone: machines may share a home, and so may network namespaces."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    namespace = Path("/proc/self/ns/net")
    return state / "parl-agents" / f"{socket.gethostname()}-{namespace.exists() and namespace.stat().st_ino}"
