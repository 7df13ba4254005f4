"""Starts a cluster's programs, and records them so that only they are ever ended."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parl_agents.actors.cluster import job_folders
from parl_agents.actors.cluster.sockets import Site
from parl_agents.tools import node

_MARK = "PARL_AGENTS_NODE"
"""A variable that the program's descendants inherit. Unlike a process id, its value is never reused."""


@dataclass(frozen=True)
class Record:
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
            job_folders.remove_stale(self.jobs)


@contextlib.contextmanager
def launched(site: Site, role: str, master: str, *arguments: object, foreground: bool) -> Iterator[Record]:
    """The program is ended if the block fails. In the `foreground` it has our output, and ends with us."""
    _folder().mkdir(parents=True, exist_ok=True)
    path = _folder() / f"{uuid.uuid4().hex}.json"
    jobs = os.path.join(tempfile.gettempdir(), f"parl-agents-job-{path.stem[:8]}-")
    with path.with_suffix(".log").open("wb") as log:
        process = subprocess.Popen(
            node.command(site, role, *arguments),
            stdin=subprocess.PIPE if foreground else subprocess.DEVNULL,
            stdout=None if foreground else log,
            stderr=None if foreground else log,
            cwd=_folder(),
            env=os.environ | {_MARK: path.stem, job_folders.VARIABLE: jobs},
            start_new_session=True,
        )
    record = Record(path, role, master, process.pid, jobs)
    try:
        path.write_text(json.dumps({"role": role, "master": master, "pid": process.pid, "jobs": jobs}))
        yield record
    except BaseException:
        record.stop()
        raise
    if foreground:
        record.stop()


def records() -> list[Record]:
    return [Record(path, **json.loads(path.read_text())) for path in sorted(_folder().glob("*.json"))]


def _folder() -> Path:
    """Of this host alone: machines may share a home, and so may network namespaces."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    namespace = Path("/proc/self/ns/net")
    return state / "parl-agents" / f"{socket.gethostname()}-{namespace.exists() and namespace.stat().st_ino}"
