"""Runs the process that copies a run's logs to a tracker. Whatever happens to it, the run goes on."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import subprocess
import sys

from parl_agents import _install
from parl_agents.config.config import Config
from parl_agents.errors import InputError
from parl_agents.storage.run_folder import RunFolder

_log = logging.getLogger(__name__)
_SECONDS_TO_FINISH, _SECONDS_AFTER_INTERRUPT = 180.0, 15.0


def check_installed(config: Config) -> None:
    """Refuse a run whose tracker is not installed."""
    if (name := config.run.track) and not importlib.util.find_spec(name):
        raise InputError(f"track={name} needs its client. Run: {_install.command(name)}")


class Tracker:
    """Starts `tools.track` on the run in `folder`, with the tracker of this `name`. The run is at `steps`."""

    def __init__(self, name: str, folder: RunFolder, steps: int) -> None:
        self._name, self._output = name, folder.root / "tracker.log"
        self._process: subprocess.Popen[bytes] | None = None
        try:
            with self._output.open("ab") as output:
                self._process = subprocess.Popen(
                    [sys.executable, "-m", "parl_agents.tools.track", name, folder.root, str(steps)],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                    start_new_session=True,  # Ctrl-C is for the run, which then ends this process.
                )
        except OSError:
            self._give_up()

    def check(self) -> None:
        """Warn once if the process has ended before the run."""
        if self._process and self._process.poll() is not None:
            self._give_up()

    def close(self, status: str) -> None:
        """Tell the tracker how the run ended, and wait a limited time for it to take the rest."""
        if not self._process:
            return
        seconds = _SECONDS_AFTER_INTERRUPT if status == "interrupted" else _SECONDS_TO_FINISH
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.communicate(status.encode(), seconds)
        finally:
            if self._process.returncode != 0:
                self._give_up()

    def _give_up(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self._process = None
        _log.warning(
            f"{self._name} does not have all of this run: {self._output} says why. The run's folder has "
            "everything, and a resume sends what is missing."
        )
