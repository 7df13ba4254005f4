"""Whole runs side by side on a cluster, one job each. Their folders are here as of their last checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import logging
import os
import queue
import re
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle

from parl_agents.actors.cluster.host import ClusterHost
from parl_agents.actors.cluster.shipping import Shipment
from parl_agents.actors.links import Failure, Link, Lost, Placed, Ready, Request, Waiting
from parl_agents.config import trust
from parl_agents.config.config import Config, plan
from parl_agents.errors import TrainingError
from parl_agents.settings.groups import CLUSTER_SETTINGS, ActorSettings
from parl_agents.storage.run_folder import RunFolder
from parl_agents.tools.cluster_job import Files, Report, RunJob, Task, pack, seal, unpack
from parl_agents.training.signals import Interrupts, exit_as_error

_log = logging.getLogger(__name__)
_NO_CLUSTER: dict[str, Any] = {"cluster": None, "cluster_key": None, "cluster_files": []}


def own_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in CLUSTER_SETTINGS}


@dataclasses.dataclass(eq=False)
class RemoteRun:
    folder: RunFolder
    settings: dict[str, Any]
    """Of `train`; or of `resume`, if the folder holds a run."""
    evaluation: dict[str, Any] | None = None
    trust: bool = False
    order: str = "go"
    host: str = ""
    """Empty while it has no CPU."""
    report: Report = dataclasses.field(default_factory=lambda: Report(None, [], []))
    """The latest."""
    losses: int = 0
    """Of its job, since its last checkpoint."""
    files: Files = dataclasses.field(default_factory=dict)

    @property
    def error(self) -> Exception | None:
        return self.report.failure.error(str(self.folder.path), self.host) if self.report.failure else None


class ClusterRuns:
    """`settings` name the cluster, and `example` is one of the runs. Leaving it saves those under way."""

    def __init__(self, settings: Mapping[str, Any], example: RemoteRun) -> None:
        names = (*CLUSTER_SETTINGS, "max_restarts", "cluster_timeout")
        self._settings = s = ActorSettings.parse(
            {"actors": 1} | {key: settings[key] for key in names if key in settings}
        )
        assert s.cluster
        _import_named_modules(_config(example))  # The modules that are loaded here go to the jobs.
        self._host = ClusterHost(s.cluster, s.cluster_key, Shipment(s.cluster_files))
        self._runs: dict[Link, RemoteRun] = {}
        self._inbox: queue.SimpleQueue[tuple[Link, Any]] = queue.SimpleQueue()
        self._exit, self._interrupts = contextlib.ExitStack(), Interrupts()
        self._claims: dict[RemoteRun, contextlib.ExitStack] = {}
        self._at_work, self._why_waiting = time.monotonic(), "none could be used"

    def __enter__(self) -> ClusterRuns:
        self._exit.enter_context(self._interrupts)
        return self

    def __exit__(self, *exception: object) -> None:
        with self._exit, contextlib.closing(self._host):
            try:
                for link, run in list(self._runs.items()):
                    run.order = "interrupt"
                    if not run.host:
                        self._drop(link)
                for _ in self.news():
                    pass
            finally:
                for link in list(self._runs):
                    self._drop(link)

    @property
    def is_full(self) -> bool:
        """Whether a run has no CPU yet."""
        return not all(run.host for run in self._runs.values())

    def start(self, run: RemoteRun) -> None:
        config = _config(run)
        if run.folder.config.exists():
            self._claim(run)
            run.files = dict.fromkeys(files := pack(run.folder.root, {}))
            settings = run.settings | _NO_CLUSTER
        else:
            files, settings = {}, _for_one_cpu(run.settings)
        task = Task(files, settings, run.evaluation, max(1, config.actors.actors), run.trust)
        link = self._host.start(cloudpickle.dumps((RunJob, task)), lambda *message: self._inbox.put(message))
        self._runs[link], run.host = run, ""

    def news(self) -> Iterator[RemoteRun]:
        """Each run as it gets a CPU or reports, until all have ended."""
        while self._runs:
            if any(run.host for run in self._runs.values()):
                self._at_work = time.monotonic()
            elif time.monotonic() - self._at_work > (limit := self._settings.cluster_timeout):
                raise TrainingError(
                    f"No run has had a CPU for {limit:g} s (cluster_timeout): {self._why_waiting}."
                )
            try:
                link, message = self._inbox.get(timeout=0.5)
            except queue.Empty:
                continue
            with self._interrupts.held():
                run = self._handle(link, message) if link in self._runs else None
            if run:
                yield run

    def _handle(self, link: Link, message: Any) -> RemoteRun | None:
        run = self._runs[link]
        if isinstance(message, Waiting):
            if message.reason != self._why_waiting:
                _log.warning(f"Runs wait for a CPU: {message.reason}.")
            self._why_waiting = message.reason
            return None
        if isinstance(message, Placed):
            run.host, run.report = message.host, Report(None, [], [])
            return run
        if isinstance(message, Lost):
            return self._replace(link, message.reason)
        report = Report(None, [], [], True, message) if isinstance(message, Failure) else message
        if isinstance(report, Ready) or not report.has_ended:
            link.request(Request("advance", {"order": run.order}))
        if isinstance(report, Ready):
            return None
        failure = message if isinstance(message, Failure) else self._host.explained(report.failure)
        run.report = report._replace(files=None, failure=failure)
        if report.has_ended:
            self._drop(link)
        if report.files:
            self._store(run, report.files)
        for line in report.warnings:
            warnings.warn(line, stacklevel=1)
        if report.has_ended and run in self._claims:
            self._claims.pop(run).close()
        return run

    def _store(self, run: RemoteRun, files: Files) -> None:
        self._claim(run)
        try:
            unpack(run.folder.root, files, run.files)
            seal(run.folder.root)
        except OSError as error:
            raise TrainingError(f"Cannot write in {run.folder.path}: {error.strerror}.") from error
        if any(name.startswith("checkpoints/") for name in files.keys() - run.files.keys()):
            run.losses = 0
        run.files, run.settings = dict.fromkeys(files), {}  # Its config.yaml has the settings now.

    def _replace(self, link: Link, reason: str) -> RemoteRun | None:
        run = self._runs[link]
        self._drop(link)
        run.losses += 1
        news = f"{run.folder.path} has lost its job on {run.host}: {reason.rstrip('.')}."
        if run.order == "go" and run.losses <= self._settings.max_restarts:
            _log.warning(f"{news} It goes on from its last checkpoint.")
            self.start(run)
            return None
        run.report = Report(None, [], [], True, Failure(f"{news} It is not replaced.", is_bad_input=False))
        return run

    def _claim(self, run: RemoteRun) -> None:
        if run not in self._claims:
            self._claims[run] = self._exit.enter_context(contextlib.ExitStack())
            self._claims[run].enter_context(run.folder.claimed())

    def _drop(self, link: Link) -> None:
        del self._runs[link]
        link.stop()
        self._exit.callback(link.join, time.monotonic() + 2)


def _for_one_cpu(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without the recipe's worker processes. Paths are absolute, for hosts that share a file system."""

    def absolute(path: Any) -> Any:
        return os.path.abspath(os.path.expanduser(path)) if isinstance(path, str) else path

    own = {
        key: absolute(value) if key in ("init_from", "dataset") else value for key, value in settings.items()
    }
    if isinstance(roles := own.get("fixed_agents"), dict):
        own["fixed_agents"] = {
            name: role | {"run": absolute(role["run"])} if isinstance(role, dict) and "run" in role else role
            for name, role in roles.items()
        }
    return own if own.get("data_parallel") not in (None, False) else {"actors": 0} | own


def _config(run: RemoteRun) -> Config:
    """So bad input is refused here. Warnings come from the job."""
    if run.folder.config.exists():
        config = Config.read(run.folder, trust=run.trust)
        unused = ["init_from"] * run.folder.checkpoints.exist()
        config.trust.without(*run.settings, *CLUSTER_SETTINGS, *unused).check_all()
        return config
    settings = _for_one_cpu(run.settings)
    with warnings.catch_warnings(), exit_as_error():
        warnings.simplefilter("ignore")
        return plan(settings["algorithm"], settings["env"], settings.get("model"), settings)[0]


def _import_named_modules(config: Config) -> None:
    used = {key: one for key, one in trust.named(config.flat()).items() if key not in config.trust.doubts}
    for name in trust.texts(list(used.values())):
        if match := re.fullmatch(r"([A-Za-z_][\w.]*):[A-Za-z_]\S*", name):
            with contextlib.suppress(ImportError):  # The job names it, if it is a module at all.
                importlib.import_module(match[1])
