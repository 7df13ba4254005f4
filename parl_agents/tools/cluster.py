"""`parl-agents cluster`: a thin cover over xparl's master and worker."""

from __future__ import annotations

import contextlib
import errno
import os
import shlex
import signal
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from parl_agents._runtime import cores
from parl_agents.actors.cluster import keys, sockets, xparl
from parl_agents.actors.cluster.keys import KeyChoice
from parl_agents.actors.cluster.sockets import Site, Unreachable
from parl_agents.errors import InputError, TrainingError
from parl_agents.settings.tools import NodeSettings
from parl_agents.tools.node_records import Record, launched, records

_SECONDS_TO_START, _SECONDS_FOR_EACH_CPU = 90.0, 10.0
_SECONDS_BETWEEN_TRIES = 0.3


def start(key: KeyChoice = None, **settings: Any) -> None:
    """A master on this host, and a worker unless `cpus` is 0. The default key is made if there is none."""
    s = NodeSettings.parse(settings)
    if key is None:
        keys.make(keys.default_file())
    with _supervised(s) as programs:
        site = Site(s.address or own_address(), xparl.read_key(key))
        _check_free(site.address, s.port, s.wait)
        master = xparl.Master(f"{site.address}:{s.port}", site.key)
        programs.add_master(site, master)
        if s.cpus != 0:
            programs.add_worker(site, master)
        print("\n".join(_next_steps(site, master, key)), flush=True)


def join(master: str, key: KeyChoice = None, **settings: Any) -> None:
    """A worker on this host, which comes back by itself whenever it has lost the master."""
    s = NodeSettings.parse({"master": master} | settings)
    if s.cpus == 0:
        raise InputError("A host joins with at least one CPU.")
    xparl.check_installed()
    with _supervised(s) as programs:
        found = _find(master, key, s.wait)
        site = Site(_address_for(found, s.address), found.key)
        _check_free(site.address, 0, s.wait)
        programs.add_worker(site, found)


def status(master: str | None, key: KeyChoice = None, wait: Any = 0) -> None:
    """Of the cluster at `master`, or of those that this host belongs to."""
    s = NodeSettings.parse({"master": master, "wait": wait})
    xparl.check_installed()
    masters = [master] if master else sorted({record.master for record in records() if record.processes()})
    if not masters:
        print("This host is in no cluster. For any other, give the master's HOST:PORT.")
    for address in masters:
        hosts = _find(address, key, s.wait).hosts()
        free, used = sum(host[1] for host in hosts), sum(host[2] for host in hosts)
        print(f"Master {address}: {len(hosts)} workers, {free} CPUs free, {used} used")
        for worker, free, used in hosts:
            print(f"  {worker.rpartition(':')[0]}: {free} free, {used} used")


def stop() -> None:
    """End what `start` and `join` began on this host, and nothing else."""
    for record in (found := records()):
        record.stop()
        print(f"Stopped the {'master at' if record.role == 'master' else 'worker of'} {record.master}.")
    if not found:
        print("Nothing was started on this host.")


def own_address() -> str:
    """Or an error that says how to give the host one."""
    xparl.load(with_paddle=False)
    if address := xparl.own_address():
        return address
    raise InputError(
        "Cannot find this host's address: it has no default route, and its name resolves to nothing, to "
        "127.0.0.1 or to 127.0.1.1. Give `cluster start` the address with --address IP, or put it in "
        "/etc/hosts. For a cluster on this machine alone, give --address 127.0.0.1."
    )


def _find(address: str, key: KeyChoice, seconds: float) -> xparl.Master:
    """The key is read after the wait, as the master may make it in a home that this host shares."""

    def knock() -> None:
        host, _, port = sockets.located(address).rpartition(":")
        socket.create_connection((host, int(port)), timeout=3).close()

    if seconds and (error := _keep_trying(knock, seconds)):
        raise InputError(f"No xparl master answers at {address} after {seconds:g} s: {error}.")
    return xparl.check_master(address, key)


def _address_for(master: xparl.Master, given: str | None) -> str:
    """That of a worker. It is on loopback only if the master is, since every learner has to reach it."""
    host, _, port = master.address.rpartition(":")
    facing = sockets.address_towards(host)
    if given and sockets.is_loopback(given) and not sockets.is_loopback(facing):
        raise InputError(f"The cluster at {master.address} cannot reach {given}. Try --address {facing}.")
    is_xparls = sockets.is_loopback(facing) and sockets.EVERY_INTERFACE in sockets.listening_on(int(port))
    return given or (own_address() if is_xparls else facing)


def _check_free(address: str, port: int, seconds: float) -> None:
    if error := _keep_trying(lambda: socket.create_server((address, port)).close(), seconds):
        if error.errno == errno.EADDRNOTAVAIL:
            raise InputError(f"This host has no address {address}. Give one of its own with --address.")
        raise InputError(f"Cannot use port {port}: {os.strerror(error.errno or 0)}. Choose another --port.")


def _keep_trying(attempt: Callable[[], None], seconds: float) -> OSError | None:
    """The last error, if no attempt within `seconds` has worked."""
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
        yield "It has no key, so whoever reaches its hosts can run code on them."
    else:
        reached += f" --key {shlex.quote(str(site.key.path))}" if choice else ""
        yield f"Its key is in {site.key.path}. Whoever has that can run code on every host."
    if not sockets.is_loopback(site.address):
        if site.key:
            path, home = site.key.path, Path.home()
            there = path.relative_to(home) if not choice and path.is_relative_to(home) else path
            yield "To bring the key to a host that does not share this folder:"
            yield f"  ssh HOST {shlex.quote(shlex.join(['mkdir', '-p', str(there.parent)]))}"
            yield f"  {shlex.join(['scp', '-p', str(path), f'HOST:{there}'])}"
        yield f"On other hosts: parl-agents cluster join {reached}"
    yield f"To train: parl-agents train ALGO ENV --cluster {reached} --actors N"


@contextlib.contextmanager
def _supervised(s: NodeSettings) -> Iterator[_Programs]:
    """What the block starts is ended if it fails. In the foreground, it then runs until a signal comes."""
    with contextlib.ExitStack() as stack:
        if s.foreground:
            stack.enter_context(contextlib.suppress(KeyboardInterrupt))
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield (programs := _Programs(s, stack))
        if s.foreground:
            programs.wait_for_an_end()


class _Programs:
    """Those that one command starts."""

    def __init__(self, settings: NodeSettings, stack: contextlib.ExitStack) -> None:
        self._settings, self._stack = settings, stack
        self._records: dict[int, Record] = {}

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
        print(f"{site.address} has joined {master.address} with {cpus} CPUs.{log}", flush=True)

    def wait_for_an_end(self) -> None:
        """As a container's first process, we are also the parent of every orphan, and pass over those."""
        while not (record := self._records.get(os.wait()[0])):
            pass
        if record.path.exists():  # It was not `cluster stop`.
            raise TrainingError(f"The {record.role} has ended.")

    def _launch(self, site: Site, role: str, master: xparl.Master, *arguments: object) -> Record:
        launch = launched(site, role, master.address, *arguments, foreground=self._settings.foreground)
        record = self._stack.enter_context(launch)
        self._records[record.pid] = record
        return record

    def _wait(self, record: Record, is_up: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            with contextlib.suppress(Unreachable):
                if is_up():
                    return
            time.sleep(_SECONDS_BETWEEN_TRIES)
            if time.monotonic() > deadline or not record.processes():
                log = record.log.read_text(errors="replace")[-2000:]
                ending = f" Its log ends:\n{log}" if log else ""
                raise TrainingError(f"The {record.role} did not come up.{ending}")
