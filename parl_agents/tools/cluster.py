"""`parl-agents cluster`: a thin cover over xparl's master and worker."""

from __future__ import annotations

import contextlib
import shlex
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

from parl_agents._runtime import cores
from parl_agents.actors.cluster import keys, xparl
from parl_agents.actors.cluster.sockets import Unreachable
from parl_agents.errors import InputError, TrainingError
from parl_agents.settings.tools import NodeSettings
from parl_agents.tools.node_records import Record, launch, records

_SECONDS_TO_START, _SECONDS_FOR_EACH_CPU = 90.0, 10.0


def start(port: Any, cpus: Any, key: str | None = None) -> None:
    """A master on this host, and a worker unless `cpus` is 0. `key` is the path of the key file."""
    if key is None and (path := keys.file_of(key)):
        keys.make(path)
    s, secret = NodeSettings.parse({"port": port, "cpus": cpus}), xparl.read_key(key)
    master = xparl.Master(f"{own_address()}:{s.port}", secret)
    try:
        socket.create_server(("", s.port)).close()
    except OSError as error:
        raise InputError(f"Cannot use port {s.port}: {error.strerror}. Choose another --port.") from None
    with _undone_on_failure(launch("master", master, s.port)) as record:
        _wait(record, lambda: master.answers(seconds=3), _SECONDS_TO_START)
        print(f"The master is at {master.address}.")
        if s.cpus != 0:
            _add_worker(master, s.cpus or cores())
    reached = master.address + (f" --key {shlex.quote(key)}" if key else "")
    print(f"On other hosts: parl-agents cluster join {reached}")
    print(f"To train: parl-agents train ALGO ENV --cluster {reached} --actors N")


def join(master: str, cpus: Any, key: str | None = None) -> None:
    """A worker on this host, which comes back by itself whenever it has lost the master."""
    s = NodeSettings.parse({"address": master, "cpus": cpus})
    if s.cpus == 0:
        raise InputError("A host joins with at least one CPU.")
    found = xparl.check_master(master, key)
    _add_worker(found, s.cpus or cores())


def status(master: str | None, key: str | None = None) -> None:
    """Of the cluster at `master`, or of those that this host belongs to."""
    NodeSettings.parse({"address": master})
    xparl.read_key(key)
    masters = [master] if master else sorted({record.master for record in records() if record.processes()})
    if not masters:
        print("This host is in no cluster. For any other, give the master's HOST:PORT.")
    for address in masters:
        found = xparl.check_master(address, key)
        hosts = found.hosts()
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
        "xparl cannot find this host's address. It takes the one on the default route, or else the one "
        "that the host's name resolves to, unless that is 127.0.0.1 or 127.0.1.1. Add a default route, "
        f"or put the line `ADDRESS {socket.gethostname()}` first in /etc/hosts. For a cluster on this "
        "machine alone, ADDRESS may be 127.0.0.2."
    )


def _add_worker(master: xparl.Master, cpus: int) -> None:
    def ours() -> set[str]:
        return {worker for worker, _, _ in master.hosts() if worker.startswith(f"{address}:")}

    address = own_address()
    before = ours()
    with _undone_on_failure(launch("host", master, master.address, cpus)) as record:
        _wait(record, lambda: bool(ours() - before), _SECONDS_TO_START + _SECONDS_FOR_EACH_CPU * cpus)
    print(f"{address} has joined {master.address} with {cpus} CPUs. Its log is {record.log}")


def _wait(record: Record, is_up: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(Unreachable):
            if is_up():
                return
        time.sleep(0.3)
        if time.monotonic() > deadline or not record.processes():
            log = record.log.read_text(errors="replace")[-2000:]
            raise TrainingError(f"The {record.role} did not come up. Its log ends:\n{log}")


@contextlib.contextmanager
def _undone_on_failure(record: Record) -> Iterator[Record]:
    try:
        yield record
    except BaseException:
        record.stop()
        raise
