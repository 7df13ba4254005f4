"""Reads runs, finished or not, and sums up those that differ only in their seed."""

from __future__ import annotations

import csv
import io
import json
import pprint
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from parl_agents.envs.vector import SUCCESS
from parl_agents.errors import InputError
from parl_agents.settings.base import PRIVATE
from parl_agents.storage.run_folder import RunFolder
from parl_agents.storage.stored_run import StoredRun
from parl_agents.training.stats import WINDOW

_POINTS, _RESAMPLES = 100, 1000
_NO_DIFFERENCE = (
    "seed",
    "minutes",
    "until_return",
    "checkpoint_seconds",
    "keep_checkpoints",
    "device",
    "log_seconds",
    "log_info",
)
_SUCCESS = f"info/{SUCCESS}"


@dataclass(frozen=True)
class History:
    """How one figure of a run went."""

    folder: RunFolder
    settings: dict[str, Any]
    points: np.ndarray
    """[N, 3]: steps, seconds and the figure. That of episodes is a mean over the last ones, as in metrics."""


def find_runs(paths: Sequence[str]) -> list[RunFolder]:
    """A folder that is no run stands for the runs directly in it."""
    found: dict[Path, RunFolder] = {}
    for path in (Path(one).expanduser() for one in paths):
        configs = [*path.glob("config.yaml")] or sorted(path.glob("*/config.yaml"))
        if not configs:
            raise InputError(f"{path} is not a run folder, and holds none.")
        found |= {config.parent.resolve(): RunFolder(config.parent) for config in configs}
    return list(found.values())


def figures_of(folder: RunFolder) -> list[str]:
    """Those that are drawn unless others are asked for. Self-play's return says nothing of its strength."""
    episodes, metrics = _whole_lines(folder.episodes), _whole_lines(folder.metrics)
    further = [name for name in _columns(episodes) if name.startswith("info/")]
    instead = (
        ["rating"] if episodes.count(b"\n") > 1 else ["eval_return", "held_out_loss"]
    )  # As with a dataset.
    first = next((name for name in instead if f'"{name}"'.encode() in metrics), "return")
    return [first, *("success_rate" if name == _SUCCESS else name for name in further)]


def read_history(folder: RunFolder, figure: str = "return") -> History | None:
    """Of a column of `episodes.csv`, or else of a metric. None if the run has no value of it yet."""
    flat = StoredRun(folder).settings
    if ":" not in str(flat.get("algorithm")):  # Plotting imports none of the user's code.
        flat = StoredRun(folder).config().flat()
    settings = {key: value for key, value in flat.items() if key not in _NO_DIFFERENCE}
    if (points := _of_episodes(folder, figure)) is None:
        lines = [line for line in read_metrics(folder) if line.get(figure) is not None]
        points = np.array([[line["steps"], line["seconds"], line[figure]] for line in lines], float)
    return History(folder, settings, points) if len(points) else None


def known_figures(folder: RunFolder) -> list[str]:
    metrics = [key for line in read_metrics(folder) for key in line]
    return list(dict.fromkeys([*_columns(_whole_lines(folder.episodes))[2:], *metrics]))


def _of_episodes(folder: RunFolder, figure: str) -> np.ndarray | None:
    text, is_rate = _whole_lines(folder.episodes), figure == "success_rate"
    if (name := _SUCCESS if is_rate else figure) not in (columns := _columns(text)):
        return None
    # The header may hold line breaks, but only within quotes, and no row has those.
    if not (rows := text[max(0, text.rfind(b'"')) :].partition(b"\n")[2]):
        return np.zeros((0, 3))
    column = columns.index(name)
    blanks: Any = None if figure == "return" else {column: lambda cell: float(cell.strip() or "nan")}
    try:
        points = np.loadtxt(
            io.BytesIO(rows), delimiter=",", usecols=(0, 1, column), converters=blanks, ndmin=2
        )
    except ValueError as error:
        raise InputError(f"Cannot read {folder.episodes}: {error}") from None
    if is_rate:
        points[:, 2] = points[:, 2] > 0
    if count := len(points := points[~np.isnan(points[:, 2])]):
        sums = np.convolve(points[:, 2], np.ones(WINDOW))[:count]
        points[:, 2] = sums / np.arange(1, count + 1).clip(max=WINDOW)
    return points


def _columns(text: bytes) -> list[str]:
    return next(csv.reader(io.TextIOWrapper(io.BytesIO(text), "utf-8-sig", "replace", newline="")), [])


def read_metrics(folder: RunFolder) -> list[dict[str, Any]]:
    try:
        return [json.loads(line) for line in _whole_lines(folder.metrics).splitlines()]
    except ValueError as error:
        raise InputError(f"Cannot read {folder.metrics}: {error}") from None


def grouped(histories: Sequence[History]) -> dict[str, list[History]]:
    """By a label: a lone run's folder, or else the folder that a group has to itself, or its settings."""
    by_settings: dict[str, list[History]] = {}
    for history in histories:
        by_settings.setdefault(pprint.pformat(history.settings), []).append(history)
    groups, labelled = list(by_settings.values()), {}
    for group in groups:
        settings, parents = group[0].settings, {one.folder.path.parent for one in group}
        others = [one for other in groups if other is not group for one in other]
        kin = [
            one.settings
            for one in others
            if all(one.settings[key] == settings[key] for key in ("algorithm", "env"))
        ]
        odd = [
            f"{key} of {group[0].folder.path}" if key in PRIVATE else f"{key}={value}"
            for key, value in settings.items()
            if any(one.get(key) != value for one in kin)
        ]
        label = " ".join([f"{settings['algorithm']} on {settings['env']}", *odd])
        if len(group) == 1:
            label = str(group[0].folder.path)
        elif len(parents) == 1 and not parents & {Path(), *(one.folder.path.parent for one in others)}:
            label = str(parents.pop())
        labelled[label] = group
    return labelled


def curves(group: Sequence[History], column: int) -> tuple[np.ndarray, np.ndarray]:
    """Points along steps or seconds as far as all runs have come, and each run's figure near them."""
    end = min(one.points[-1, column] for one in group)
    points, rows = np.linspace(min(end, max(one.points[0, column] for one in group)), end, _POINTS), []
    for one in group:
        x, figures = one.points[:, column], one.points[:, 2]
        bins = (x * _POINTS / max(end, 1e-9)).clip(max=2 * _POINTS).astype(int)
        counts = np.bincount(bins)
        middles, means = (
            np.bincount(bins, values)[counts > 0] / counts[counts > 0] for values in (x, figures)
        )
        rows.append(np.interp(points, middles, means))
    return points, np.array(rows)


def interquartile(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Over the first axis: the mean of the middle half, and its 95% percentile bootstrap interval."""
    from scipy.stats import trim_mean

    resampled = scores[np.random.default_rng(0).integers(len(scores), size=(len(scores), _RESAMPLES))]
    low, high = np.percentile(trim_mean(resampled, 0.25), [2.5, 97.5], axis=0)
    return trim_mean(scores, 0.25), low, high


def _whole_lines(path: Path) -> bytes:
    return b"".join(path.read_bytes().rpartition(b"\n")[:2]) if path.exists() else b""
