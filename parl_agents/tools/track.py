"""Copies a run's settings, metrics and a video to Weights & Biases or to MLflow, while the run goes on.

This is a process of its own, which only reads what the run writes. Its standard input ends with the run,
and then holds the run's status.
"""

from __future__ import annotations

import abc
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parl_agents._files import write_atomic
from parl_agents.settings.base import without_private
from parl_agents.storage.stored_run import StoredRun

_PROJECT = "parl-agents"
_SECONDS_BETWEEN_COPIES, _SECONDS_OF_VIDEO = 5.0, 20
_DEFAULTS = {
    # Neither client reports to its makers, and this process repeats failed requests itself.
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


class Record(abc.ABC):
    """A run's record in a tracker. The constructor opens the one with `id`, or without it a new one."""

    id: str

    @abc.abstractmethod
    def __init__(self, folder: Path, settings: dict[str, Any], id: str | None) -> None: ...

    @abc.abstractmethod
    def add_metrics(self, metrics: dict[str, float], steps: int) -> None:
        """Add one line of metrics."""

    @abc.abstractmethod
    def add_video(self, file: Path) -> None:
        """Add an MP4 file."""

    @abc.abstractmethod
    def close(self, status: str) -> None:
        """End the record with the run's status, which is empty if the run was killed."""


class Wandb(Record):
    """A run in Weights & Biases."""

    def __init__(self, folder: Path, settings: dict[str, Any], id: str | None) -> None:
        import wandb

        self.id, home = id or uuid.uuid4().hex[:12], Path(os.environ.get("WANDB_DIR", folder))
        (home / "wandb").mkdir(
            parents=True, exist_ok=True
        )  # The client would fall back to a temporary folder.
        # The client would also describe this process, its host and the git repository.
        less = wandb.Settings(x_disable_meta=True, disable_git=True, save_code=False, console="off")
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", _title(folder)),
            dir=home,
            id=self.id,
            resume="allow",
            config=settings,
            allow_val_change=True,
            settings=less,
        )
        self._run.define_metric("*", step_metric="steps")

    def add_metrics(self, metrics: dict[str, float], steps: int) -> None:
        self._run.log(metrics, step=max(steps, self._run.step), commit=True)  # Its own step cannot go back.

    def add_video(self, file: Path) -> None:
        import wandb

        self._run.log({"video": wandb.Video(str(file), format="mp4")})

    def close(self, status: str) -> None:
        self._run.summary["status"] = status or "killed"
        self._run.finish(int(status in ("failed", "")))


class Mlflow(Record):
    """A run in MLflow. Its parameters cannot change, so a setting that a resume has changed is a tag."""

    def __init__(self, folder: Path, settings: dict[str, Any], id: str | None) -> None:
        import mlflow
        from mlflow.entities import Param, RunTag

        self._client = mlflow.MlflowClient()
        self.id = id or self._client.create_run(self._experiment(), run_name=_title(folder)).info.run_id
        self._client.update_run(self.id, "RUNNING")
        known, texts = self._client.get_run(self.id).data.params, {k: str(v) for k, v in settings.items()}
        self._client.log_batch(
            self.id,
            params=[Param(key, text) for key, text in texts.items() if key not in known],
            tags=[RunTag(key, text) for key, text in texts.items() if known.get(key, text) != text],
        )

    def add_metrics(self, metrics: dict[str, float], steps: int) -> None:
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        self._client.log_batch(
            self.id, [Metric(_mlflow_name(name), value, now, steps) for name, value in metrics.items()]
        )

    def add_video(self, file: Path) -> None:
        self._client.log_artifact(self.id, str(file))

    def close(self, status: str) -> None:
        ends = {"failed": "FAILED", "interrupted": "KILLED", "": "KILLED"}
        self._client.set_terminated(self.id, ends.get(status, "FINISHED"))

    def _experiment(self) -> str:
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return chosen
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)


class Copier:
    """Keeps the record of a run up to date, whose logs are whole up to `steps`.

    `NAME.json` in the run's folder has the record's id, its last step, and the directory in which it began.
    """

    def __init__(self, name: str, run: StoredRun, steps: int) -> None:
        self._kind, self._run, self._cwd = {"wandb": Wandb, "mlflow": Mlflow}[name], run, os.getcwd()
        self._file = run.folder.root / f"{name}.json"
        self._sent: dict[str, Any] = {"id": None, "steps": 0, "directory": self._cwd}
        self._sent |= json.loads(self._file.read_bytes()) if self._file.exists() else {}
        self._sent["steps"] = min(self._sent["steps"], steps)  # A killed run takes the later ones anew.
        if Path(self._sent["directory"], "mlflow.db").exists():  # That is MLflow's default store.
            os.chdir(self._sent["directory"])
        self._record: Record | None = None
        self._position = 0

    def copy(self) -> Record:
        """Send the lines of metrics that the tracker lacks. After an error, call this again."""
        if not self._record:
            settings = without_private(self._run.settings)
            self._record = self._kind(self._run.folder.root, settings, self._sent["id"])
            self._sent["id"] = self._record.id
        try:
            for line in self._new_lines():
                if line["steps"] > self._sent["steps"]:
                    known = {name: value for name, value in line.items() if value is not None}
                    self._record.add_metrics(known, line["steps"])
                    self._sent["steps"] = line["steps"]
        finally:
            write_atomic(self._file, json.dumps(self._sent))
        return self._record

    def finish(self, status: str) -> None:
        """Send the rest, and a video unless the run was cut short."""
        record = self.copy()
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, f"video-{self._sent['steps']}.mp4")
            if status not in ("failed", "interrupted", "") and _film(self._run, file, self._cwd):
                record.add_video(file)
            record.close(status)

    def _new_lines(self) -> Iterator[dict[str, Any]]:
        with self._run.folder.metrics.open("rb") as file:
            file.seek(self._position)
            for line in file:
                if line.endswith(b"\n"):
                    yield json.loads(line)
                    self._position += len(line)


def _film(run: StoredRun, file: Path, cwd: str) -> bool:
    """Write a video of the latest policy, and return whether the environment allowed that."""
    command = ["video", str(run.folder.root), f"--out={file}", f"--seconds={_SECONDS_OF_VIDEO}", "--trust"]
    return not subprocess.run([sys.executable, "-m", "parl_agents", *command], cwd=cwd).returncode


def _title(folder: Path) -> str:
    """Name a run by its folder, and by the group's folder too if it is one seed of several."""
    return f"{folder.parent.name}/{folder.name}" if folder.name.startswith("seed-") else folder.name


def _mlflow_name(name: str) -> str:
    """Replace the characters that MLflow refuses in a metric's name."""
    return re.sub(r"[^\w\-/ ]|(?<![^/])/|/$", "_", name)[:250]


def main(name: str, folder: str, steps: str) -> None:
    """Copy the run in `folder`, which is at `steps`, to the tracker `name` until standard input ends."""
    os.environ.update(_DEFAULTS | os.environ)
    copier, status = Copier(name, StoredRun(folder), int(steps)), list[str]()
    reader = threading.Thread(target=lambda: status.append(sys.stdin.read()), daemon=True)
    reader.start()
    copier.copy()  # If the tracker cannot be reached at all, the run says so at once.
    while reader.is_alive():
        reader.join(_SECONDS_BETWEEN_COPIES)
        try:
            copier.copy()
        except Exception:
            traceback.print_exc()
    copier.finish(status[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
