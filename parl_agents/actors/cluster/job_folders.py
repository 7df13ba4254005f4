"""The folders in which jobs keep the files that they were sent. PARL removes one only after a clean end."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import tempfile

VARIABLE = "PARL_AGENTS_JOBS"
"""It holds the path with which the folders of one worker's jobs begin. Each job's process id follows."""


def make() -> str:
    """Make the folder of the job that this process is."""
    parent, prefix = os.path.split(os.environ[VARIABLE])
    return tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-", dir=parent)


def remove_stale(prefix: str) -> None:
    """Remove the folders of the jobs that have ended."""
    import psutil

    for folder in glob.glob(f"{glob.escape(prefix)}[0-9]*-*"):
        with contextlib.suppress(psutil.NoSuchProcess, ValueError):
            job = psutil.Process(int(folder.removeprefix(prefix).partition("-")[0]))
            if job.status() != psutil.STATUS_ZOMBIE:
                continue
        shutil.rmtree(folder, ignore_errors=True)
