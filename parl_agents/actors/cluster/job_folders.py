"""The folders in which jobs keep the files that they were sent. PARL removes one only after a clean end."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

VARIABLE = "PARL_AGENTS_JOBS"
"""It names the folder that holds those of one host's jobs, and that `cluster stop` removes."""


def make() -> str:
    """Make the folder of the job that this process is."""
    os.makedirs(os.environ[VARIABLE], 0o700, exist_ok=True)  # A cleaner of old temporary files removes it.
    return tempfile.mkdtemp(prefix=f"{os.getpid()}-", dir=os.environ[VARIABLE])


def remove_stale() -> None:
    """Remove the folders of the jobs that have ended."""
    import psutil

    for folder in Path(os.environ[VARIABLE]).glob("[0-9]*-*"):
        try:
            has_ended = psutil.Process(int(folder.name.partition("-")[0])).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            has_ended = True
        if has_ended:
            shutil.rmtree(folder, ignore_errors=True)
