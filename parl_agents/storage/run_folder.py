"""The folder of a run, and the names of what it holds."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parl_agents.errors import InputError, TrainingError
from parl_agents.storage.checkpoints import Checkpoints
from parl_agents.storage.files import locked, write_atomic


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        names = ("config.yaml", "metrics.jsonl", "episodes.csv", "summary.json", "checkpoints")
        self._contents = [self.path / name for name in names]
        self.config, self.metrics, self.episodes, self._summary, checkpoints = self._contents
        self.checkpoints = Checkpoints(checkpoints)
        self._is_new = self._is_claimed = False

    @staticmethod
    def for_new_run(out: str | os.PathLike[str] | None, algorithm: str, env: str) -> RunFolder:
        """`out` if it holds no run, or else by default a new name under `runs/`. Nothing is made yet."""
        if out is None:
            stem = re.sub(r"[^\w.]+", "-", f"{algorithm}-{env}-{time.strftime('%Y%m%d-%H%M%S')}")
            paths = (Path("runs", f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
            out = next(path for path in paths if not path.exists())
        folder = RunFolder(out)
        folder._check_vacant()
        folder._is_new = True
        if (
            nearest := next(path for path in (folder.path, *folder.path.absolute().parents) if path.exists())
        ).is_file():
            raise InputError(f"Cannot make the run folder {folder.path}: {nearest} is a file.")
        return folder

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """While this lasts, other processes are refused. A folder for a new run is made here."""
        if self._is_claimed:
            yield
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the run folder {self.path}: {error.strerror}.") from error
        with locked(self.path):
            if self._is_new:
                self._check_vacant()
            self._is_claimed, self._is_new = True, False
            try:
                yield
            finally:
                self._is_claimed = False

    def begin(self, config: str, steps: int) -> None:
        """Make the folder that of a run under way, at `steps`. `config` is YAML."""
        self._write(self.config, config)
        self._summary.unlink(missing_ok=True)
        self.checkpoints.set_aside_after(steps)

    def write_summary(self, summary: dict[str, Any]) -> None:
        self._write(self._summary, json.dumps(summary, indent=2) + "\n")

    def _check_vacant(self) -> None:
        if any(path.exists() for path in self._contents):
            raise InputError(
                f"{self.path} already holds a run, which stays as it is. Choose another folder, or resume it."
            )

    @staticmethod
    def _write(path: Path, text: str) -> None:
        try:
            write_atomic(path, text)
        except OSError as error:
            raise TrainingError(f"Cannot write {path}: {error.strerror}.") from error
