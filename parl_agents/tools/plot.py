"""`parl-agents plot` and `draw_attention`: the learning curves of runs, the health of one, and heat maps."""

from __future__ import annotations

import contextlib
import csv
import io
import json
import math
import os
import pprint
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from parl_agents.envs.vector import SUCCESS
from parl_agents.errors import InputError, unknown
from parl_agents.settings.base import PRIVATE
from parl_agents.storage.stored_run import StoredRun
from parl_agents.tools import checked_path, open_output, require
from parl_agents.training.stats import WINDOW

_ENDINGS = (".png", ".svg")
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.3,
}
_X_AXES = {"steps": (0, "steps"), "time": (1, "seconds")}
"""Maps `--x` to a column of `History.points`, and to its unit."""
_HEALTH = (
    "mean_return",
    "pi_loss",
    "vf_loss",
    "entropy",
    "kl",
    "explained_variance",
    "grad_norm",
    "policy_lag",
)
_IGNORED_IN_GROUPS = (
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
_POINTS, _RESAMPLES = 100, 1000
_LONGEST_LABEL, _OUTLIER_RANGES = 60, 5


def plot(dirs: Sequence[str], out: str, x: str, health: bool, y: Sequence[str] | None = None) -> None:
    """Draw the runs in `dirs` into the file `out`. The arguments are the command's flags."""
    path, runs = checked_path(out, *_ENDINGS), find_runs(dirs)
    require("plot")
    if health and len(runs) > 1:
        raise InputError(f"--health shows one run, and these are {len(runs)}.")
    if health and y:
        raise InputError("Give --health or --y, not both.")
    if health:
        _draw_health(runs[0], path, _X_AXES[x][1])
    else:
        names = y or [name for run in runs for name in _default_metrics(run)]
        panels = {name: _groups(runs, name, name in (y or names[:1])) for name in dict.fromkeys(names)}
        panels = {name: groups for name, groups in panels.items() if groups}
        heights = [4.2 + 0.25 * (1 + len(groups)) for groups in panels.values()]
        with _figure(path, 8, sum(heights)) as page:
            parts = page.subfigures(len(panels), squeeze=False, height_ratios=heights).flat
            for part, (name, groups) in zip(parts, panels.items(), strict=True):
                _draw_curves(part, name, groups, *_X_AXES[x])
    print(f"Wrote {printable(path)}")


def draw_attention(info: Mapping[Any, Any], out: str | os.PathLike[str]) -> None:
    """Write a heat map of heads by entities, as PNG or SVG, for the first row of `step.info`."""
    path = checked_path(out, *_ENDINGS)
    by_agent = {"": info} if "attention" in info and not isinstance(info["attention"], Mapping) else info
    maps = {
        agent: one["attention"][0]
        for agent, one in by_agent.items()
        if isinstance(one, Mapping) and "attention" in one
    }
    if not maps:
        raise InputError("This info has no attention weights. They come from encoder=attention.")
    with _figure(path, 1 + 2.6 * len(maps), 3) as page:
        panels = page.subplots(1, len(maps), squeeze=False)[0]
        for axes, (agent, weights) in zip(panels, maps.items(), strict=True):
            image = axes.imshow(weights, vmin=0, vmax=1, aspect="auto")
            axes.set(title=printable(agent), xlabel="entity", ylabel="head")
            axes.locator_params(integer=True, min_n_ticks=1)
        page.colorbar(image, ax=panels, label="weight")


@dataclass(frozen=True)
class History:
    """The course of one metric in one run."""

    path: Path
    settings: dict[str, Any]
    """The run's settings, without those in which the runs of a group may differ."""
    points: np.ndarray
    """Rows of steps, seconds and the metric. A metric of episodes is a mean over the last ones."""


def find_runs(paths: Sequence[str]) -> list[StoredRun]:
    """Return the runs at `paths`, each once. A folder that is no run stands for the runs directly in it."""
    found: dict[Path, StoredRun] = {}
    for path in (Path(one).expanduser() for one in paths):
        folders = [path] if StoredRun(path).exists() else sorted(path.glob("*"))
        if not (runs := [run for run in map(StoredRun, folders) if run.exists()]):
            raise InputError(f"{path} is not a run folder, and holds none.")
        found |= {run.folder.root.resolve(): run for run in runs}
    return list(found.values())


def read_history(run: StoredRun, metric: str = "return") -> History | None:
    """Read a column of `episodes.csv`, or else a key of `metrics.jsonl`. Without a value, return None."""
    flat = run.settings
    if ":" not in str(flat.get("algorithm")):  # Plotting imports none of the user's code.
        flat = run.config().flat()
    settings = {key: value for key, value in flat.items() if key not in _IGNORED_IN_GROUPS}
    if (points := _read_episodes(run, metric)) is None:
        lines = [line for line in _read_metrics(run) if line.get(metric) is not None]
        points = np.array([[line["steps"], line["seconds"], line[metric]] for line in lines], float)
    return History(run.folder.path, settings, points) if len(points) else None


def _default_metrics(run: StoredRun) -> list[str]:
    """Return what is drawn without `--y`: the run's best measure of strength, and the metrics from `info`."""
    episodes, metrics = _whole_lines(run.folder.episodes), _whole_lines(run.folder.metrics)
    has_episodes = episodes.count(b"\n") > 1
    preferred = ["rating"] if has_episodes else ["eval_return", "held_out_loss"]
    first = next((name for name in preferred if f'"{name}"'.encode() in metrics), "return")
    from_info = [name for name in _columns(episodes) if name.startswith("info/")]
    return [first, *("success_rate" if name == _SUCCESS else name for name in from_info)]


def _known_metrics(run: StoredRun) -> list[str]:
    logged = [key for line in _read_metrics(run) for key in line]
    return list(dict.fromkeys([*_columns(_whole_lines(run.folder.episodes))[2:], *logged]))


def _read_episodes(run: StoredRun, metric: str) -> np.ndarray | None:
    """Return the `History.points` of a column of `episodes.csv`, or None if there is no such column."""
    text, is_rate = _whole_lines(run.folder.episodes), metric == "success_rate"
    if (name := _SUCCESS if is_rate else metric) not in (columns := _columns(text)):
        return None
    # The header may hold line breaks, but only within quotes, and no row has those.
    if not (rows := text[max(0, text.rfind(b'"')) :].partition(b"\n")[2]):
        return np.zeros((0, 3))
    column = columns.index(name)
    blanks: Any = None if metric == "return" else {column: lambda cell: float(cell.strip() or "nan")}
    try:
        points = np.loadtxt(
            io.BytesIO(rows), delimiter=",", usecols=(0, 1, column), converters=blanks, ndmin=2
        )
    except ValueError as error:
        raise InputError(f"Cannot read {run.folder.episodes}: {error}") from None
    if is_rate:
        points[:, 2] = points[:, 2] > 0
    if count := len(points := points[~np.isnan(points[:, 2])]):
        sums = np.convolve(points[:, 2], np.ones(WINDOW))[:count]
        points[:, 2] = sums / np.arange(1, count + 1).clip(max=WINDOW)
    return points


def _columns(text: bytes) -> list[str]:
    return next(csv.reader(io.TextIOWrapper(io.BytesIO(text), "utf-8-sig", "replace", newline="")), [])


def _read_metrics(run: StoredRun) -> list[dict[str, Any]]:
    try:
        return [json.loads(line) for line in _whole_lines(run.folder.metrics).splitlines()]
    except ValueError as error:
        raise InputError(f"Cannot read {run.folder.metrics}: {error}") from None


def grouped(histories: Sequence[History]) -> dict[str, list[History]]:
    """Group the runs that have the same settings, and return the groups by their labels."""
    groups: dict[str, list[History]] = {}
    for history in histories:
        groups.setdefault(pprint.pformat(history.settings), []).append(history)
    labelled = {}
    for group in groups.values():
        others = [one for other in groups.values() if other is not group for one in other]
        labelled[_label(group, others)] = group
    return labelled


def _label(group: Sequence[History], others: Sequence[History]) -> str:
    """Name a group by its one run, by a folder that it has to itself, or by the settings that differ."""
    first, parents = group[0], {one.path.parent for one in group}
    if len(group) == 1:
        return str(first.path)
    if len(parents) == 1 and not parents & {Path(), *(one.path.parent for one in others)}:
        return str(first.path.parent)
    same_task = [one.settings for one in others if _task(one.settings) == _task(first.settings)]
    differences = [
        f"{key} of {first.path}" if key in PRIVATE else f"{key}={value}"
        for key, value in first.settings.items()
        if any(settings.get(key) != value for settings in same_task)
    ]
    return " ".join([_task(first.settings), *differences])


def _binned(group: Sequence[History], column: int) -> tuple[np.ndarray, np.ndarray]:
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


def interquartile(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the interquartile mean over the first axis, and its 95% percentile bootstrap interval."""
    from scipy.stats import trim_mean

    resampled = scores[np.random.default_rng(0).integers(len(scores), size=(len(scores), _RESAMPLES))]
    low, high = np.percentile(trim_mean(resampled, 0.25), [2.5, 97.5], axis=0)
    return trim_mean(scores, 0.25), low, high


def _whole_lines(path: Path) -> bytes:
    """Read a log without its last line, if a run is still writing that."""
    return b"".join(path.read_bytes().rpartition(b"\n")[:2]) if path.exists() else b""


def _groups(runs: Sequence[StoredRun], name: str, is_needed: bool) -> dict[str, list[History]]:
    """Read and group the metric `name`. If it `is_needed`, raise unless some run has it."""
    histories = [read_history(run, name) for run in runs]
    why = "no episode has ended yet" if name == "return" else f"there is no {printable(name)} yet"
    if is_needed and not any(histories):
        if name not in (known := ["return", *(key for run in runs for key in _known_metrics(run))]):
            raise unknown("metric", name, known)
        raise InputError(f"{why[0].upper()}{why[1:]} in {printable(runs[0].folder.path)}.")
    for run, history in zip(runs, histories, strict=True):
        if not history:
            print(f"Left out, as {why}: {printable(run.folder.path)}", file=sys.stderr)
    return grouped([one for one in histories if one])


def _draw_curves(page: Any, name: str, groups: Mapping[str, list[History]], column: int, unit: str) -> None:
    """Draw one metric above a table of its final values, and print the table too."""
    name = printable(name)
    rows = [["", "runs", "least steps", f"final {name}", "95% interval"]]
    rows += [_row(label, group) for label, group in groups.items()]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]))
    rows[0][3] = "final"

    axes, below = page.subplots(2, height_ratios=[4, 0.25 * len(rows)])
    tasks = {label: _task(group[0].settings) for label, group in groups.items()}
    is_one_task = len(set(tasks.values())) == 1
    axes.set_title(next(iter(tasks.values())) if is_one_task else "")
    colours = ["black"]
    for group in groups.values():
        points, each = _binned(group, column)
        middle, low, high = interquartile(each)
        [line] = axes.plot(points, middle, marker="o" if points[0] == points[-1] else "")
        colours.append(line.get_color())
        axes.fill_between(points, low, high, color=colours[-1], alpha=0.2, linewidth=0)
    axes.set(xlabel=unit, ylabel=name)
    _leave_out_outliers(axes, keep_ends=True)
    _tidy(axes)
    below.axis("off")
    for number, (row, colour, task) in enumerate(zip(rows, colours, ["", *tasks.values()], strict=True)):
        label = _shortened(row[0], "" if is_one_task else task)
        height = 1 - (number + 0.5) / len(rows)
        below.text(0, height, label, color=colour, size=8, va="center")
        for place, cell in zip((0.56, 0.68, 0.81, 1), row[1:], strict=True):
            below.text(place, height, cell, size=8, va="center", ha="right")


def _task(settings: Mapping[str, Any]) -> str:
    return printable(f"{settings.get('algorithm')} on {settings.get('env')}")


def _shortened(label: str, task: str) -> str:
    """Return the `task`, which is never cut, and as much of the end of `label` as fits."""
    label = label.removeprefix(task).strip()
    room = max(_LONGEST_LABEL // 4, _LONGEST_LABEL - len(task))
    return ": ".join(filter(None, [task, label if len(label) <= room else "…" + label[-room:]]))


def _number(value: Any) -> str:
    """Format a number with three significant digits, and at least one decimal."""
    return f"{value:,.1f}" if abs(value) >= 10 else str(float(f"{value:.3g}"))


def _row(label: str, group: Sequence[History]) -> list[str]:
    middle, low, high = interquartile(np.array([one.points[-1, 2] for one in group]))
    interval = f"{_number(low)} to {_number(high)}" if len(group) > 1 else "-"
    steps = min(one.points[-1, 0] for one in group)
    return [printable(label), str(len(group)), f"{steps:,.0f}", _number(middle), interval]


def _draw_health(run: StoredRun, path: Path, unit: str) -> None:
    if not (lines := _read_metrics(run)):
        raise InputError(f"{printable(run.folder.path)} has no metrics yet.")

    def series(key: str) -> np.ndarray:
        return np.array([line.get(key) for line in lines], float)

    keys, x = dict.fromkeys(key for line in lines for key in line), series(unit)
    with _figure(path, 12, 8) as page:
        page.suptitle(f"{_task(run.settings)}: {printable(run.folder.path)}")
        *panels, last = page.subplots(3, 3).flat
        for name, axes in zip(_HEALTH, panels, strict=True):
            # With several policies or agents, each has a line.
            shown = [key for key in keys if name in (key.rpartition("/")[2], key.partition("/")[0])]
            if name == "mean_return" and "eval_return" in keys:
                shown.append("eval_return")
            for y in map(series, shown):
                axes.plot(x[np.isfinite(y)], y[np.isfinite(y)], ".-", ms=3)
            if len(shown) > 1:
                axes.legend(axes.lines, [f" {printable(key)}" for key in shown], fontsize=7)
            if not shown:
                axes.text(0.5, 0.5, "not of this algorithm", ha="center", transform=axes.transAxes)
            _leave_out_outliers(axes)
            axes.set(title=name.replace("_", " "), xlabel=unit)
            _tidy(axes)
        saving = np.nan_to_num(series("saving_seconds")) / series("seconds")
        learning = series("learning_share") * (1 - saving)
        last.stackplot(
            x, learning, 1 - learning - saving, saving, labels=["learning", "waiting for actors", "saving"]
        )
        last.set(title="share of the learner's time", xlabel=unit, ylim=(0, 1))
        last.legend(fontsize=7)
        _tidy(last)


def _leave_out_outliers(axes: Any, keep_ends: bool = False) -> None:
    """Fit the panel to the bulk of each line, and say what lies beyond it."""
    lines = [y for line in axes.lines if len(y := np.asarray(line.get_ydata(), float))]
    kept = [y[~_are_outliers(y, keep_ends)] for y in lines]
    if not lines or not (count := sum(map(len, lines)) - sum(map(len, kept))):
        return
    low, high = min(map(np.min, kept)), max(map(np.max, kept))
    margin = 0.1 * ((high - low) or abs(high) or 1)
    axes.set_ylim(low - margin, high + margin)
    note = f"{count} off the scale, to {_number(max(np.concatenate(lines), key=lambda y: abs(y - low)))}"
    axes.text(1, 1, note, ha="right", va="top", size=7, transform=axes.transAxes)


def _are_outliers(y: np.ndarray, keep_end: bool) -> np.ndarray:
    """Mark what is far beyond the range without the highest and lowest 3%, or one at each end."""
    if len(y) < 5:
        return np.zeros(len(y), bool)
    trimmed = math.ceil(0.03 * len(y))
    low, high = np.sort(y)[[trimmed, -1 - trimmed]]
    if keep_end:  # A late rise of the return is what the reader looks for.
        low, high = min(low, y[-1]), max(high, y[-1])
    reach = _OUTLIER_RANGES * ((high - low) or abs(high) or np.inf)
    return (y < low - reach) | (y > high + reach)


def _tidy(axes: Any) -> None:
    from matplotlib.ticker import EngFormatter

    axes.grid()
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


@contextlib.contextmanager
def _figure(path: Path, width: float, height: float) -> Iterator[Any]:
    """Yield a Matplotlib figure in which users' text stays text, and then write it to `path`."""
    require("plot")
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(), open_output(path) as file:
        warnings.filterwarnings("ignore", "Glyph .* missing")
        page = Figure((width, height), dpi=110, layout="constrained")
        yield page
        page.savefig(file, format=path.suffix[1:].lower())


def printable(text: object) -> str:
    """Spell out control characters, which would break an SVG file or steer a terminal."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in str(text))
