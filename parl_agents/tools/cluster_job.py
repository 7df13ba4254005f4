"""A whole run in one job of a cluster, and how its folder travels."""

from __future__ import annotations

import logging
import queue
import shutil
import tempfile
import threading
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from parl_agents._runtime import limit_cores
from parl_agents.actors.links import Failure
from parl_agents.config import config_file
from parl_agents.config.trust import Trust
from parl_agents.storage.files import open_atomic
from parl_agents.storage.run_folder import RunFolder
from parl_agents.training import api
from parl_agents.training.callbacks import Update

_SECONDS_BETWEEN_REPORTS = 2.0
Files = dict[str, bytes | None]
"""All of a folder, by relative path. None for a file that the receiver has."""


class Task(NamedTuple):
    files: Files
    """Empty for a new run."""
    settings: dict[str, Any]
    """Of `train`, or else of `resume`."""
    evaluation: dict[str, Any] | None
    """The arguments of `evaluate`, if a finished run is to get a score."""
    cores: int
    trust: bool = False


class Report(NamedTuple):
    files: Files | None
    """At the start, after each checkpoint, and at the end."""
    curve: list[tuple[int, float | None]]
    """The steps and the mean return after each update since the last report."""
    warnings: list[str]
    has_ended: bool = False
    failure: Failure | None = None
    score: float | None = None


def pack(folder: Path, known: dict[Path, Any]) -> Files:
    """`known` holds the size and time of each file as it was last packed."""
    files: Files = {}
    for path in folder.rglob("[!.]*"):
        if path.is_file():
            stamp = (status := path.stat()).st_size, status.st_mtime_ns
            files[path.relative_to(folder).as_posix()] = (
                None if known.get(path) == stamp else path.read_bytes()
            )
            known[path] = stamp
    return files


def unpack(folder: Path, files: Files, earlier: Files) -> None:
    """A checkpoint vouches for the rest, so it is written last. Only then do the `earlier` files go."""
    for name in sorted(
        files, key=lambda name: (name == "summary.json", name.startswith("checkpoints/"), name)
    ):
        if (content := files[name]) is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open_atomic(folder / name, private=name == "config.yaml") as file:
                file.write(content)
    for name in earlier.keys() - files.keys():
        (path := folder / name).unlink(missing_ok=True)
        if path.parent.is_dir() and not any(path.parent.iterdir()):
            path.parent.rmdir()


def seal(folder: Path) -> None:
    """Vouch for the config of a run that has come from the other end, where the signing key may differ."""
    if (config := RunFolder(folder).config).exists():
        Trust().seal(config_file.read(config, stored=True), folder)


class RunJob(logging.Handler):
    """The run has a thread of its own, and goes on only during a call of `advance`."""

    def __init__(self, task: Task) -> None:
        super().__init__(logging.WARNING)
        self._folder = Path(tempfile.mkdtemp(dir=".")).absolute()
        self._orders, self._reports = queue.SimpleQueue[str](), queue.SimpleQueue[Report]()
        self._known: dict[Path, Any] = {}
        self._checkpoints: set[Path] | None = None
        self._curve: list[tuple[int, float | None]] = []
        self._warnings: list[str] = []
        self._due = 0.0
        limit_cores(task.cores)
        unpack(self._folder, task.files, {})
        seal(self._folder)
        pack(self._folder, self._known)
        logging.getLogger("parl_agents").addHandler(self)
        warnings.showwarning = lambda message, *_, **__: self._warnings.append(str(message))
        threading.Thread(
            target=self._run, args=(task._replace(files={}), bool(task.files)), daemon=True
        ).start()

    def advance(self, order: str) -> Report:
        """`order` is `go`, `stop` as a callback does, or `interrupt` as Ctrl-C does."""
        self._orders.put(order)
        return self._reports.get()

    def emit(self, record: logging.LogRecord) -> None:
        self._warnings.append(record.getMessage())

    def _run(self, task: Task, has_begun: bool) -> None:
        self._orders.get()
        failure = score = None
        own: dict[str, Any] = task.settings | {
            "quiet": True,
            "trust": task.trust,
            "callback": self._after_update,
        }
        try:
            run = api.resume(self._folder, **own) if has_begun else api.train(**own, out=self._folder)
            if task.evaluation and run.summary["status"] != "stopped":
                score = api.evaluate(self._folder, trust=task.trust, **task.evaluation).mean_learner_return
        except KeyboardInterrupt:
            pass
        except BaseException as error:
            failure = Failure.of(error)
        files = pack(self._folder, self._known)
        shutil.rmtree(self._folder, ignore_errors=True)
        self._reports.put(Report(files, self._curve, self._warnings, True, failure, score))

    def _after_update(self, update: Update) -> bool:
        self._curve.append((update.steps, update.metrics["mean_return"]))
        if time.monotonic() < self._due:
            return False
        earlier, self._checkpoints = self._checkpoints, set(self._folder.glob("checkpoints/*"))
        files = None if earlier == self._checkpoints else pack(self._folder, self._known)
        report, self._curve, self._warnings = Report(files, self._curve, self._warnings), [], []
        self._reports.put(report)
        if (order := self._orders.get()) == "interrupt":
            raise KeyboardInterrupt
        self._due = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        return order == "stop"
