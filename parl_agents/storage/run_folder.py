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

from parl_agents._files import locked, write_atomic
from parl_agents.errors import InputError, TrainingError
from parl_agents.storage.checkpoints import Checkpoints


def working_directory() -> Path:
    """Return the working directory, even if it has been deleted."""
    try:
        return Path.cwd()
    except FileNotFoundError:  # It was deleted, which absolute paths need not mind.
        return Path()


class RunFolder:
    """The paths of a run's files.

    A relative path is taken from `cwd`, by default the present one, wherever an environment goes later.
    """

    def __init__(self, path: str | os.PathLike[str], cwd: Path | None = None) -> None:
        self._cwd = cwd or working_directory()
        self._is_new = self._is_claimed = False
        self._spare_names: Iterator[Path] | None = None
        self._name(Path(path).expanduser())

    def _name(self, path: Path) -> None:
        self.path = path
        """As it was given, for messages."""
        self.root = self.locate(path)
        names = ("config.yaml", "metrics.jsonl", "episodes.csv", "summary.json", "checkpoints")
        self._contents = [self.root / name for name in names]
        self.config, self.metrics, self.episodes, self._summary, checkpoints = self._contents
        self.checkpoints = Checkpoints(checkpoints)

    def locate(self, path: str | os.PathLike[str]) -> Path:
        """Return the absolute form of a path that was given together with this folder's."""
        return self._cwd / Path(path).expanduser()

    @staticmethod
    def for_new_run(
        out: str | os.PathLike[str] | None, algorithm: str, env: str, cwd: Path | None = None
    ) -> RunFolder:
        """Choose `out`, which must hold no run, or by default a new name under `runs/`.

        Nothing is made yet.
        """
        stem = re.sub(r"[^\w.]+", "-", f"{algorithm}-{env[:80]}-{time.strftime('%Y%m%d-%H%M%S')}")
        folder = RunFolder(Path("runs", stem) if out is None else out, cwd)
        if out is None:
            folder._spare_names = (Path("runs", f"{stem}-{n}") for n in itertools.count(2))
        else:
            folder._check_vacant()
        folder._is_new = True
        if (nearest := next(path for path in (folder.root, *folder.root.parents) if path.exists())).is_file():
            raise InputError(f"Cannot make the run folder {folder.path}: {nearest} is a file.")
        return folder

    def make(self) -> None:
        """Make the folder.

        A default name belongs to the run that makes it, so runs begun together stay apart.
        """
        while True:
            try:
                self.root.mkdir(parents=True, exist_ok=self._spare_names is None)
            except OSError as error:
                if not (self._spare_names and self.root.exists()):
                    raise InputError(f"Cannot make the run folder {self.path}: {error.strerror}.") from error
                self._name(next(self._spare_names))
            else:
                self._spare_names = None
                return

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other processes out of the folder during this block. A folder for a new run is made here."""
        if self._is_claimed:
            yield
            return
        self.make()
        with locked(self.root):
            if self._is_new:
                self._check_vacant()
            self._is_claimed, self._is_new = True, False
            try:
                yield
            finally:
                self._is_claimed = False

    def check_restart(self) -> None:
        """Refuse to go on from step 0 where that would overwrite a best checkpoint or an ended run's logs."""
        if self._is_new:
            return
        if self.checkpoints.exist("best"):
            raise InputError(
                f"{self.path} has its best checkpoint but none to resume from, and starting over would "
                f"overwrite it. Start a new run from it with --init-from {self.path}."
            )
        if self.read_summary().get("steps"):
            raise InputError(
                f"{self.path} has lost its checkpoints, and starting over would overwrite its logs. Start a "
                f"new run with --config {self.path / self.config.name}."
            )

    def begin(self, config: str, steps: int) -> None:
        """Make the folder that of a run under way, at `steps`. `config` is YAML."""
        self._write(self.config, config, private=True)
        self._summary.unlink(missing_ok=True)
        self.checkpoints.set_aside_after(steps)

    def read_summary(self) -> dict[str, Any]:
        """Read `summary.json`. The result is empty for a run that is under way, or was killed."""
        try:
            return json.loads(self._summary.read_bytes())
        except (OSError, ValueError):
            return {}

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Write `summary.json`, which marks the run as ended."""
        self._write(self._summary, json.dumps(summary, indent=2) + "\n")

    def _check_vacant(self) -> None:
        if any(path.exists() for path in self._contents):
            raise InputError(
                f"{self.path} already holds a run, which is left unchanged. Choose another folder, or "
                "continue that run with resume."
            )

    @staticmethod
    def _write(path: Path, text: str, private: bool = False) -> None:
        try:
            write_atomic(path, text, private)
        except OSError as error:
            raise TrainingError(f"Cannot write {path}: {error.strerror}.") from error
