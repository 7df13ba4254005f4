"""The programs that `parl-agents cluster` leaves running: `KEY master PORT` and `KEY host ADDRESS CPUS`.

`KEY` is the path of the key file, or empty.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time

from parl_agents.actors.cluster import programs, xparl
from parl_agents.actors.cluster.keys import Key

_SECONDS_OF_SILENCE = 8.0
"""PARL's worker gives a request up after 10 s, and from then on frees no CPU, though it may live on."""


def command(key: Key | None, *arguments: object) -> list[str]:
    return [
        sys.executable,
        "-m",
        "parl_agents.tools.node",
        str(key.path) if key else "",
        *map(str, arguments),
    ]


def keep_worker(master: xparl.Master, cpus: str) -> None:
    """Have a sound worker whenever the master can be reached."""
    import psutil

    while True:
        while not master.answers(seconds=3):
            time.sleep(0.5)
        worker = subprocess.Popen(command(master.key, "worker", master.address, cpus))
        while worker.poll() is None and master.answers(_SECONDS_OF_SILENCE):
            time.sleep(1)
        print(f"{time.ctime()}: the worker ended or lost its master. Starting anew.", flush=True)
        # By session, as the jobs of a dead worker are no longer our descendants.
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if pid != os.getpid() and os.getsid(pid) == os.getpid():
                    psutil.Process(pid).kill()
        worker.wait()


def main(key_file: str, role: str, *arguments: str) -> None:
    key = Key(key_file) if key_file else None
    if role == "master":
        programs.run_master(int(arguments[0]), key)
    elif role == "host":
        keep_worker(xparl.Master(arguments[0], key), arguments[1])
    elif role == "worker":
        programs.run_worker(xparl.Master(arguments[0], key), int(arguments[1]), command(key, "job"))
        os._exit(1)  # PARL's threads would keep a worker without a master alive.
    else:
        programs.run_job(arguments, key)


if __name__ == "__main__":
    main(*sys.argv[1:])
