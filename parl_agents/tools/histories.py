"""Finds runs on disk, and reads the course of a metric from their logs. Nothing that a run names is used."""

from __future__ import annotations

import collections
import contextlib
import csv
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from parl_agents.envs.vector import SUCCESS
from parl_agents.errors import InputError
from parl_agents.settings.groups import CLUSTER_SETTINGS
from parl_agents.storage.stored_run import StoredRun
from parl_agents.training.stats import WINDOW

INCIDENTAL = (
    *("checkpoint_seconds", "keep_checkpoints", "log_seconds", "log_info", "track", "device", "compile"),
    *(*CLUSTER_SETTINGS, "cluster_timeout", "actor_timeout", "max_restarts"),
)
"""The settings that say where a run computes and what it records, and not what it learns."""
_IGNORED_IN_GROUPS = ("seed", "minutes", "until_return", *INCIDENTAL)
_SUCCESS = f"info/{SUCCESS}"
_POINTS = 100


@dataclass(frozen=True)
class History:
    """The course of one metric in one run."""

    path: Path
    settings: dict[str, Any]
    """The run's settings, without those in which the runs of a group may differ."""
    points: np.ndarray
    """Rows of steps, seconds and the metric. A metric of episodes is a mean over the last ones."""
    task: str = ""
    """Which of the run's tasks it is about, if the run has several."""
    first_ends: np.ndarray | None = None
    """For a metric of episodes, the steps at which the episodes of the first window ended."""


def find_runs(paths: Sequence[str]) -> list[StoredRun]:
    """Return the runs at `paths`, each once. A folder that is no run stands for all the runs below it."""

    def below(path: Path, seen: set[Path]) -> Iterator[StoredRun]:
        seen.add(path.resolve())
        if (run := StoredRun(path)).exists() and _is_run(run):
            yield run
            return
        for child in sorted(path.glob("[!.]*")):
            if child.is_dir() and child.resolve() not in seen:
                yield from below(child, seen)

    found: dict[Path, StoredRun] = {}
    for path in (Path(one).expanduser() for one in paths):
        if not (runs := list(below(path, set()))):
            raise InputError(
                f"{path} is not a run folder, and holds none. Give the --out folder of a run or a study, or "
                "a folder above it."
            )
        found |= {run.folder.root.resolve(): run for run in runs}
    return list(found.values())


def _is_run(run: StoredRun) -> bool:
    """Tell a run from a folder that has some other `config.yaml`, as a project or a tracker may."""
    with contextlib.suppress(InputError):
        return run.folder.metrics.exists() or {"algorithm", "env"} <= run.settings.keys()
    return False


def read(run: StoredRun, metric: str = "return", window: int = WINDOW) -> list[History]:
    """Read a column of `episodes.csv`, or else a key of `metrics.jsonl`, for each task that has a value."""
    flat = run.settings
    if ":" not in str(flat.get("algorithm")):
        with contextlib.suppress(InputError):  # The run may be of a later release.
            flat = run.config().flat()  # It has the settings that an earlier release lacked.
    settings = {key: value for key, value in flat.items() if key not in _IGNORED_IN_GROUPS}
    if (episodes := _read_episodes(run, metric)) is not None:
        return [
            History(run.folder.path, settings, _running_means(one, window), task, one[:window, 0])
            for task, one in episodes.items()
            if len(one)
        ]
    lines, tasks = read_metrics(run), [name.strip() for name in str(flat.get("env")).split(",")]
    by_task = {task: _series(lines, f"{metric}/{task}") for task in tasks if len(tasks) > 1}
    if not any(map(len, by_task.values())):
        by_task = {"": _series(lines, metric)}
    return [History(run.folder.path, settings, one, task) for task, one in by_task.items() if len(one)]


def read_metrics(run: StoredRun) -> list[dict[str, Any]]:
    """Return the lines of `metrics.jsonl`."""
    try:
        return [json.loads(line) for line in _whole_lines(run.folder.metrics).splitlines() if line.strip()]
    except ValueError as error:
        raise InputError(f"Cannot read {run.folder.metrics}: {error}") from None


def default_metrics(run: StoredRun) -> list[str]:
    """Return the run's best measure of strength, and then its metrics from `info`."""
    rows, metrics = _rows(run), _whole_lines(run.folder.metrics)
    columns, has_episodes = next(rows, []), any(rows)
    preferred = ["rating"] if has_episodes else ["eval_return", "held_out_loss"]
    first = next((name for name in preferred if f'"{name}"'.encode() in metrics), "return")
    from_info = [name for name in columns if name.startswith("info/")]
    return [first, *("success_rate" if name == _SUCCESS else name for name in from_info)]


def known_metrics(runs: Sequence[StoredRun]) -> list[str]:
    """Return the name of every metric that one of the runs has logged."""
    columns = [name for run in runs for name in next(_rows(run), [])[2:] if name != "task"]
    logged = (key for run in runs for line in read_metrics(run) for key in line)
    return list(dict.fromkeys(["return", *columns, *logged]))


def binned(group: Sequence[History], column: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return points along steps or seconds as far as all runs have come, and each run's mean near them."""
    end = min(one.points[-1, column] for one in group)
    points, rows = np.linspace(min(end, max(one.points[0, column] for one in group)), end, _POINTS), []
    for one in group:
        x, y = one.points[:, column], one.points[:, 2]
        bins = (x * _POINTS / max(end, 1e-9)).clip(max=2 * _POINTS).astype(int)
        counts = np.bincount(bins)
        middles, means = (np.bincount(bins, values)[counts > 0] / counts[counts > 0] for values in (x, y))
        rows.append(np.interp(points, middles, means))
    return points, np.array(rows)


def _series(lines: Sequence[dict[str, Any]], key: str) -> np.ndarray:
    rows = [[line["steps"], line["seconds"], line[key]] for line in lines if line.get(key) is not None]
    return np.array(rows, float)


def _read_episodes(run: StoredRun, metric: str) -> dict[str, np.ndarray] | None:
    """Return each task's rows of steps, seconds and a column of `episodes.csv`, or None if it has none."""
    rows, is_rate = _rows(run), metric == "success_rate"
    if (name := _SUCCESS if is_rate else metric) == "task" or name not in (columns := next(rows, [])):
        return None
    column, task = columns.index(name), columns.index("task") if "task" in columns else None
    cells = collections.defaultdict[str, list[float]](list)
    line = 1
    try:
        for row in rows:
            line += 1
            if row and (row[column].strip() or is_rate):  # An environment may report only its successes.
                point = float(row[0]), float(row[1]), float(row[column].strip() or 0)
                cells["" if task is None else row[task]] += point
    except (ValueError, IndexError, csv.Error) as error:
        raise InputError(f"Cannot read line {line} of {run.folder.episodes}: {error}.") from None
    by_task = {}
    for key, values in cells.items():
        points = np.reshape(values, (-1, 3))
        by_task[key] = points = points[np.isfinite(points[:, 2])]
        if is_rate:
            points[:, 2] = points[:, 2] > 0
    return by_task


def _running_means(episodes: np.ndarray, window: int) -> np.ndarray:
    """Return a row for each update, with the mean over the last `window` episodes."""
    points, count = episodes.copy(), len(episodes)
    sums = np.convolve(points[:, 2], np.ones(min(window, count)))
    points[:, 2] = sums[:count] / np.arange(1, count + 1).clip(max=window)
    return points[np.diff(points[:, 0], append=np.inf) != 0]


def _rows(run: StoredRun) -> Iterator[list[str]]:
    data = io.BytesIO(_whole_lines(run.folder.episodes))
    return csv.reader(io.TextIOWrapper(data, "utf-8-sig", "replace", newline=""))


def _whole_lines(path: Path) -> bytes:
    """Read a log without its last line, if a run is still writing that."""
    return b"".join(path.read_bytes().rpartition(b"\n")[:2]) if path.exists() else b""
