"""Trains several runs: one after another in this process, or side by side in processes or on a cluster."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import math
import os
import queue
import shutil
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from parl_agents._files import open_atomic
from parl_agents._references import import_module
from parl_agents._runtime import cores, limit_cores
from parl_agents._signals import Interrupts, exit_as_error
from parl_agents.cluster.host import ClusterHost
from parl_agents.cluster.shipping import Shipment
from parl_agents.config import trust
from parl_agents.config.config import Config
from parl_agents.errors import InputError, TrainingError
from parl_agents.settings.groups import CLUSTER_SETTINGS, ActorSettings
from parl_agents.storage.run_folder import RunFolder
from parl_agents.storage.stored_run import StoredRun
from parl_agents.training import api, progress
from parl_agents.training.callbacks import Callback, Update
from parl_agents.training.evaluation import format_return
from parl_agents.training.planning import plan
from parl_agents.workers.links import Failure, Host, Lost, Ready, Request, Waiting, dumps
from parl_agents.workers.processes import ProcessHost
from parl_agents.workers.supervisor import Slot, Supervisor

_log = logging.getLogger(__name__)
_SECONDS_BETWEEN_REPORTS, _SECONDS_BETWEEN_LINES = 2.0, 10.0
_NO_CLUSTER: dict[str, Any] = {"cluster": None, "cluster_key": None, "cluster_files": []}

_Command = Literal["go", "stop", "interrupt"]
"""What a run in a worker does next. It stops as for a callback, and is interrupted as by Ctrl-C."""
_Files = dict[str, bytes | None]
"""All files of a folder, by relative path. None stands for one that the receiver has already."""


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """A run to train. If its folder holds a run already, that one is resumed."""

    folder: RunFolder
    settings: dict[str, Any]
    """The settings of `train`, or the changes for `resume`."""
    trust: bool = False
    evaluation: dict[str, Any] | None = None
    """The arguments of `evaluate`, if the finished run is to get a score."""
    should_stop: Callable[[int, float | None], bool] | None = None
    """Gets the steps and the mean return after each update, in this process, and can end the run early."""

    def has_begun(self) -> bool:
        """Tell whether its folder holds a run."""
        return StoredRun(self.folder).exists()


class Result(NamedTuple):
    """How a task has ended."""

    score: float | None = None
    """The mean return of the task's evaluation. A run that was stopped or has failed has none."""
    error: Exception | None = None


def execute(
    tasks: Iterable[Task],
    on_end: Callable[[Task, Result], None],
    where: Mapping[str, Any],
    *,
    processes: int = 0,
    quiet: bool = False,
    survives_errors: bool = False,
) -> None:
    """Train each task's run. Bad input, Ctrl-C or an exception in `on_end` saves and ends them all.

    Args:
        tasks: The next one is taken only once there is room for it, so it can depend on earlier results.
        on_end: Is called as each run ends, also if it has failed with a `TrainingError`.
        where: Settings. If they name a `cluster`, each run takes one of its jobs.
        processes: Without a cluster, how many runs go side by side. With 0 they run in this process.
        quiet: Whether to print no progress.
        survives_errors: Whether every exception in a run, even bad input, only goes to `on_end`.
    """

    def report(task: Task, result: Result) -> None:
        if result.error and not (survives_errors or isinstance(result.error, TrainingError)):
            raise result.error
        on_end(task, result)

    if not (where.get("cluster") or processes):
        for task in tasks:
            report(task, _train_here(task, quiet))
        return
    tasks = iter(tasks)
    if (first := next(tasks, None)) is None:
        return
    s = host_settings({**without_cluster(first.settings), **where})
    host: Host = ProcessHost()
    if s.cluster:
        import_named_modules(checked_config(first.folder, without_cluster(first.settings), first.trust))
        host = ClusterHost(s.cluster, s.cluster_key, Shipment(s.cluster_files))
    _SideBySide(host, s, processes, quiet).run(itertools.chain([first], tasks), report)


def host_settings(given: Mapping[str, Any]) -> ActorSettings:
    """Validate those of the settings that say where runs go, and what happens if a worker is lost."""
    names = (*CLUSTER_SETTINGS, "max_restarts", "cluster_timeout")
    return ActorSettings.parse({"actors": 1} | {name: given[name] for name in names if name in given})


def without_cluster(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` without those that name a cluster."""
    return {key: value for key, value in settings.items() if key not in CLUSTER_SETTINGS}


def _train(task: Task, callback: Callback | None, quiet: bool) -> float | None:
    """Train or resume the run in this process, and return its score."""
    arguments: dict[str, Any] = task.settings | {"quiet": quiet, "trust": task.trust, "callback": callback}
    if task.has_begun():
        run = api.resume(task.folder.root, **arguments)
    else:
        run = api.train(**arguments, out=task.folder.root)
    if not task.evaluation or run.summary["status"] == "stopped":
        return None
    return api.evaluate(task.folder.root, trust=task.trust, **task.evaluation).mean_return


def _train_here(task: Task, quiet: bool) -> Result:
    def ask_task(update: Update) -> bool:
        assert task.should_stop
        return task.should_stop(update.steps, update.metrics["mean_return"])

    try:
        return Result(_train(task, ask_task if task.should_stop else None, quiet))
    except Exception as error:
        return Result(error=error)


class _Report(NamedTuple):
    """What a run in a worker has done since its last report."""

    curve: list[tuple[int, float | None]]
    """The steps and the mean return after each update."""
    warnings: list[str]
    logged: list[str]
    """What the run has logged about itself. It is shown with the name of its folder."""
    files: _Files | None = None
    """A job sends its copy of the run's folder at the start, after each checkpoint, and at the end."""
    has_new_checkpoint: bool = False
    has_ended: bool = False
    failure: Failure | None = None
    score: float | None = None


@dataclasses.dataclass(eq=False)
class _RunSlot(Slot):
    task: Task
    changes: dict[str, Any]
    """For `resume`. They are empty once the run's config.yaml has them."""
    command: _Command = "go"
    losses: int = 0
    """How many workers the run has lost since its last checkpoint."""
    files: set[str] = dataclasses.field(default_factory=set)
    """The files of its folder that a job was sent or has sent."""
    claim: contextlib.ExitStack | None = None
    shown_at: float = -math.inf


class _SideBySide:
    """Trains each run in a worker, and goes on from the last checkpoint if a worker is lost.

    A cluster's job trains in a copy of the run's folder. A local process trains in the folder itself.
    """

    def __init__(self, host: Host, settings: ActorSettings, processes: int, quiet: bool) -> None:
        self._host, self._settings, self._processes, self._quiet = host, settings, processes, quiet
        self._supervisor = Supervisor[_RunSlot](host, "run", math.inf, settings.cluster_timeout)
        self._interrupts, self._exit = Interrupts(), contextlib.ExitStack()
        self._why_waiting = ""

    def run(self, tasks: Iterator[Task], on_end: Callable[[Task, Result], None]) -> None:
        with self._interrupts, self._exit, contextlib.closing(self._supervisor):
            try:
                while True:
                    while self._has_room() and (task := next(tasks, None)):
                        changes = task.settings if task.has_begun() else {}
                        self._start(_RunSlot(task, changes))
                    if not self._supervisor.slots:
                        return
                    if ended := self._poll():
                        on_end(*ended)
            finally:
                self._interrupt_all()

    def _has_room(self) -> bool:
        if self._settings.cluster:
            return not self._supervisor.having("placing", "waiting")
        return len(self._supervisor.slots) < self._processes

    def _start(self, slot: _RunSlot) -> None:
        folder, has_begun = slot.task.folder, slot.task.has_begun()
        settings = without_cluster(slot.changes if has_begun else slot.task.settings)
        config = checked_config(folder, settings, slot.task.trust)
        settings = settings | _NO_CLUSTER if has_begun else for_one_cpu(settings)
        files: _Files | None = None
        if self._settings.cluster:
            files, share = {}, config.actors.actors
            if has_begun:
                self._claim(slot)
                files = _pack(folder.root, {})
            slot.files = set(files)
        else:
            share = cores() // self._processes
        task = Task(RunFolder(folder.root), settings, slot.task.trust, slot.task.evaluation)
        self._supervisor.start(slot, dumps((_RunWorker, (task, files, max(1, share)))))

    def _interrupt_all(self) -> None:
        """Have each run that is under way save, and wait for its folder."""
        for slot in self._supervisor.having("vacant", "placing", "waiting"):
            self._supervisor.remove(slot)
        for slot in self._supervisor.slots:
            slot.command = "interrupt"
            if slot.state == "idle":  # Its `should_stop` has raised.
                self._supervisor.ask(slot, Request("advance", {"command": slot.command}))
        while self._supervisor.slots:
            self._poll()

    def _poll(self) -> tuple[Task, Result] | None:
        """Deal with the next message. Return the task and its result if a run has ended."""
        with self._interrupts.held():
            slot, message = self._supervisor.poll() or (None, None)
            if slot is None or (result := self._handle(slot, message)) is None:
                return None
            if slot.claim:
                slot.claim.close()
        summary = StoredRun(slot.task.folder).summary
        self._show(slot, summary.get("status", "failed"), summary.get("steps", 0), summary.get("mean_return"))
        return slot.task, result

    def _handle(self, slot: _RunSlot, message: Any) -> Result | None:
        name = str(slot.task.folder.path)
        if isinstance(message, Waiting) and message.reason != self._why_waiting:
            self._why_waiting = message.reason
            _log.warning(f"Runs wait for a CPU: {message.reason}.")
        elif isinstance(message, Ready):
            self._supervisor.ask(slot, Request("advance", {"command": slot.command}))
        elif isinstance(message, Failure):
            self._supervisor.remove(slot)
            return Result(error=message.error(name, slot.host))
        elif isinstance(message, Lost):
            self._supervisor.remove(slot)
            slot.losses += 1
            worker = f"job on {slot.host}" if slot.host else "process"
            news = f"{name} has lost its {worker}: {message.reason.rstrip('.')}."
            if slot.command != "go" or slot.losses > self._settings.max_restarts:
                return Result(error=TrainingError(f"{news} It is not replaced."))
            _log.warning(f"{news} It continues from its last checkpoint, or starts over if it has none.")
            self._start(slot)
        elif isinstance(message, _Report):
            return self._take_report(slot, message)
        return None

    def _take_report(self, slot: _RunSlot, report: _Report) -> Result | None:
        slot.changes, should_stop = {}, slot.task.should_stop
        if slot.command == "go" and should_stop and any(should_stop(*point) for point in report.curve):
            slot.command = "stop"
        if report.has_ended:  # Both come first, so that no worker is waited for in vain if writing fails.
            self._supervisor.remove(slot)
        else:
            self._supervisor.ask(slot, Request("advance", {"command": slot.command}))
        if report.has_new_checkpoint:
            slot.losses = 0
        if report.files:
            self._store(slot, report.files)
        for line in (*report.warnings, *(f"{slot.task.folder.path}: {one}" for one in report.logged)):
            warnings.warn(line, stacklevel=1)
        if report.curve and time.monotonic() - slot.shown_at >= _SECONDS_BETWEEN_LINES:
            self._show(slot, "under way", *report.curve[-1])
        if report.failure:
            failure = self._host.explained(report.failure)
            return Result(error=failure.error(str(slot.task.folder.path), slot.host))
        return Result(report.score) if report.has_ended else None

    def _store(self, slot: _RunSlot, files: _Files) -> None:
        folder = slot.task.folder
        self._claim(slot)
        try:
            _unpack(folder.root, files, slot.files)
        except OSError as error:
            raise TrainingError(f"Cannot write in {folder.path}: {error.strerror}.") from error
        slot.files = set(files)

    def _claim(self, slot: _RunSlot) -> None:
        """Keep other processes out of the run's folder until the run ends."""
        if slot.claim is None:
            slot.claim = self._exit.enter_context(contextlib.ExitStack())
            slot.claim.enter_context(slot.task.folder.claimed())

    def _show(self, slot: _RunSlot, status: str, steps: int, mean_return: float | None) -> None:
        slot.shown_at = time.monotonic()
        if not self._quiet:
            name = f"{slot.task.folder.path}{slot.host and f' on {slot.host}'}"
            score = "-" if mean_return is None else format_return(mean_return)
            progress.say(f"{name}: {status.replace('_', ' ')}, {steps:,} steps, return {score}")


class _RunWorker(logging.Handler):
    """A run in a worker. It has a thread of its own, and goes on only during a call of `advance`.

    Its spec has the task, the files of the run's folder if it trains in a copy, and its number of cores.
    """

    def __init__(self, spec: tuple[Task, _Files | None, int]) -> None:
        super().__init__(logging.WARNING)
        self._task, files, share = spec
        self._commands, self._reports = queue.SimpleQueue[_Command](), queue.SimpleQueue[_Report]()
        self._next_report, self._report_due = _Report([], [], []), 0.0
        self._is_copy = files is not None
        self._stamps: dict[Path, tuple[int, int]] = {}
        limit_cores(share)
        if files is not None:
            self._task = dataclasses.replace(self._task, folder=RunFolder(tempfile.mkdtemp(dir=".")))
            _unpack(self._task.folder.root, files, set())
            _pack(self._task.folder.root, self._stamps)  # The caller has these files already.
        self._checkpoints = self._list_checkpoints()
        (logger := logging.getLogger("parl_agents")).addHandler(self)
        logger.propagate = False  # The caller shows it.
        warnings.showwarning = lambda message, *_, **__: self._next_report.warnings.append(str(message))
        threading.Thread(target=self._run, daemon=True).start()

    def advance(self, command: _Command) -> _Report:
        self._commands.put(command)
        return self._reports.get()

    def emit(self, record: logging.LogRecord) -> None:
        self._next_report.logged.append(record.getMessage())

    def _run(self) -> None:
        self._commands.get()
        failure = score = None
        try:
            score = _train(self._task, self._after_update, quiet=True)
        except KeyboardInterrupt:
            pass
        except BaseException as error:
            failure = Failure.of(error)
        report = self._finish_report(with_files=True)
        if self._is_copy:
            shutil.rmtree(self._task.folder.root, ignore_errors=True)
        self._reports.put(report._replace(has_ended=True, failure=failure, score=score))

    def _after_update(self, update: Update) -> bool:
        self._next_report.curve.append((update.steps, update.metrics["mean_return"]))
        if time.monotonic() < self._report_due:
            return False
        self._reports.put(self._finish_report(with_files=not self._report_due))
        if (command := self._commands.get()) == "interrupt":
            raise KeyboardInterrupt
        self._report_due = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        return command == "stop"

    def _finish_report(self, with_files: bool) -> _Report:
        """Begin a new report and return the last. It has the files also if there is a new checkpoint."""
        report, self._next_report = self._next_report, _Report([], [], [])
        earlier, self._checkpoints = self._checkpoints, self._list_checkpoints()
        if self._is_copy and (with_files or earlier != self._checkpoints):
            report = report._replace(files=_pack(self._task.folder.root, self._stamps))
        return report._replace(has_new_checkpoint=bool(self._checkpoints - earlier))

    def _list_checkpoints(self) -> set[Path]:
        return set(self._task.folder.root.glob("checkpoints/*"))


def _pack(folder: Path, stamps: dict[Path, tuple[int, int]]) -> _Files:
    """Read the files that have changed. `stamps` keeps the size and time of each as it was last packed."""
    files: _Files = {}
    for path in filter(Path.is_file, folder.rglob("[!.]*")):
        status = path.stat()
        stamp = status.st_size, status.st_mtime_ns
        files[path.relative_to(folder).as_posix()] = None if stamps.get(path) == stamp else path.read_bytes()
        stamps[path] = stamp
    return files


def _unpack(folder: Path, files: _Files, earlier: set[str]) -> None:
    """Write `files`, and only then delete the `earlier` ones that are not among them."""

    def order(name: str) -> tuple[bool, bool, str]:
        """A checkpoint and the summary vouch for the other files, so they come last."""
        return name == "summary.json", name.startswith("checkpoints/"), name

    for name in sorted(files, key=order):
        if (content := files[name]) is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open_atomic(folder / name, private=name == "config.yaml") as file:
                file.write(content)
    for name in earlier - files.keys():
        (path := folder / name).unlink(missing_ok=True)
        if path.parent.is_dir() and not any(path.parent.iterdir()):
            path.parent.rmdir()
    if (run := StoredRun(folder)).exists():  # The other end may have another signing key.
        trust.Trust().seal(run.settings, folder)


def for_one_cpu(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the recipe's worker processes, and make paths absolute for hosts that share a file system."""

    def absolute(path: Any) -> Any:
        return os.path.abspath(os.path.expanduser(path)) if isinstance(path, str) else path

    own = dict(settings)
    for key in own.keys() & {"init_from", "dataset"}:
        own[key] = absolute(own[key])
    if isinstance(roles := own.get("fixed_agents"), dict):
        own["fixed_agents"] = {
            name: role | {"run": absolute(role["run"])} if isinstance(role, dict) and "run" in role else role
            for name, role in roles.items()
        }
    return own if own.get("data_parallel") not in (None, False) else {"actors": 0} | own


def checked_config(folder: RunFolder, settings: dict[str, Any], is_trusted: bool) -> Config:
    """Return a run's config, so that bad input is refused in this process. The worker gives the warnings."""
    if (run := StoredRun(folder)).exists():
        config = run.config(trust=is_trusted)
        unused = ["init_from"] if folder.checkpoints.exist() else []
        config.trust.without(*settings, *CLUSTER_SETTINGS, *unused).check_all()
        return config
    settings = for_one_cpu(settings)
    with warnings.catch_warnings(), exit_as_error():
        warnings.simplefilter("ignore")
        return plan(settings["algorithm"], settings["env"], settings.get("model"), settings)[0]


def import_named_modules(config: Config) -> None:
    """Import the trusted modules that `config` names, as only imported modules are sent to a cluster."""
    for reference in trust.references(config.flat(), config.trust.doubts):
        with contextlib.suppress(InputError):  # The job names it, if it is a module at all.
            import_module(reference.partition(":")[0])
