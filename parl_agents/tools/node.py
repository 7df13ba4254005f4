"""The programs that `parl-agents cluster` runs: `IP KEY master PORT` and `IP KEY host MASTER CPUS`.

`IP` is the address to listen on. `KEY` is the path of the key file, or empty.
"""

from __future__ import annotations

import contextlib
import os
import stat
import subprocess
import sys
import threading
import time

from parl_agents.actors.cluster import job_folders, programs, xparl
from parl_agents.actors.cluster.keys import Key
from parl_agents.actors.cluster.sockets import Site

_SECONDS_OF_SILENCE = 8.0
"""PARL's worker gives a request up after 10 s, and from then on frees no CPU, though it may live on."""


def command(site: Site, *arguments: object) -> list[str]:
    key_file = str(site.key.path) if site.key else ""
    return [sys.executable, "-m", "parl_agents.tools.node", site.address, key_file, *map(str, arguments)]


def keep_worker(site: Site, address: str, cpus: str) -> None:
    """Have a sound worker whenever the master at `address` can be reached."""
    master = xparl.Master(address, site.key)
    while True:
        while not master.answers(seconds=3):
            time.sleep(0.5)
        worker = subprocess.Popen(command(site, "worker", address, cpus), stdin=subprocess.DEVNULL)
        while worker.poll() is None and master.answers(_SECONDS_OF_SILENCE):
            job_folders.remove_stale(os.environ[job_folders.VARIABLE])
            time.sleep(1)
        print(f"{time.ctime()}: the worker ended or lost its master. Starting anew.", flush=True)
        _kill_the_others()
        worker.wait()
        job_folders.remove_stale(os.environ[job_folders.VARIABLE])


def _kill_the_others() -> None:
    """Those of the session that we lead, as the jobs of a dead worker are no longer our descendants."""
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


def main(address: str, key_file: str, role: str, *arguments: str) -> None:
    site = Site(address, Key(key_file) if key_file else None)
    if role == "job":
        programs.run_job(site, arguments)
        return
    if stat.S_ISFIFO(os.fstat(0).st_mode):
        threading.Thread(target=_end_with_the_command, daemon=True).start()
    _allow_many_sockets()
    if role == "master":
        programs.run_master(site, int(arguments[0]))
    elif role == "host":
        keep_worker(site, *arguments)
    else:
        programs.run_worker(site, arguments[0], int(arguments[1]), command(site, "job"))
        os._exit(1)  # PARL's threads would keep a worker without a master alive.


if __name__ == "__main__":
    main(*sys.argv[1:])
