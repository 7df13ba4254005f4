"""The programs that `parl-agents cluster` leaves running: `master PORT` and `host ADDRESS CPUS`."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time

from parl_agents.actors.cluster import xparl

COMMAND = [sys.executable, "-m", "parl_agents.tools.node"]
_SECONDS_OF_SILENCE = 6.0
"""PARL's worker gives a request up after 10 s, and from then on frees no CPU, though it may live on."""


def keep_worker(master: str, cpus: str) -> None:
    """Have a sound worker whenever the master can be reached."""
    import psutil

    while True:
        while not xparl.answers(master, seconds=1.5):
            pass
        worker, heard = subprocess.Popen([*COMMAND, "worker", master, cpus]), time.monotonic()
        while worker.poll() is None and time.monotonic() - heard < _SECONDS_OF_SILENCE:
            time.sleep(1)
            heard = time.monotonic() if xparl.answers(master, seconds=1.5) else heard
        print(f"{time.ctime()}: the worker ended or lost its master. Starting anew.", flush=True)
        # By session, as the jobs of a dead worker are no longer our descendants.
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if pid != os.getpid() and os.getsid(pid) == os.getpid():
                    psutil.Process(pid).kill()
        worker.wait()


def main(role: str, *arguments: str) -> None:
    if role == "master":
        xparl.run_master(int(arguments[0]))
    elif role == "host":
        keep_worker(*arguments)
    elif role == "worker":
        xparl.run_worker(arguments[0], int(arguments[1]), [*COMMAND, "script"])
        os._exit(1)  # PARL's threads would keep a worker without a master alive.
    else:
        xparl.run_script(arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
