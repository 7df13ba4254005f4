"""`parl-agents plot`: learning curves of groups of runs, or the health of one."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parl_agents.errors import InputError, unknown
from parl_agents.storage.run_folder import RunFolder
from parl_agents.storage.stored_run import StoredRun
from parl_agents.tools import curves, extras, output
from parl_agents.tools.figures import ENDINGS, figure, printable

_AXES = {"steps": (0, "steps"), "time": (1, "seconds")}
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
_LONGEST_LABEL, _OUTLIER_RANGES = 60, 5


def plot(dirs: Sequence[str], out: str, x: str, health: bool, y: Sequence[str] | None = None) -> None:
    path, folders = output.checked_path(out, *ENDINGS), curves.find_runs(dirs)
    extras.require("plot")
    if health and len(folders) > 1:
        raise InputError(f"--health shows one run, and these are {len(folders)}.")
    if health and y:
        raise InputError("Give --health or --y, not both.")
    if health:
        _health(folders[0], path, _AXES[x][1])
    else:
        names = y or [name for folder in folders for name in curves.figures_of(folder)]
        panels = {name: _groups(folders, name, name in (y or names[:1])) for name in dict.fromkeys(names)}
        panels = {name: groups for name, groups in panels.items() if groups}
        heights = [4.2 + 0.25 * (1 + len(groups)) for groups in panels.values()]
        with figure(path, 8, sum(heights)) as page:
            parts = page.subfigures(len(panels), squeeze=False, height_ratios=heights).flat
            for part, (name, groups) in zip(parts, panels.items(), strict=True):
                _curves(part, name, groups, *_AXES[x])
    print(f"Wrote {printable(path)}")


def _groups(folders: Sequence[RunFolder], name: str, is_needed: bool) -> dict[str, list[curves.History]]:
    histories = [curves.read_history(folder, name) for folder in folders]
    why = "no episode has ended yet" if name == "return" else f"there is no {printable(name)} yet"
    if is_needed and not any(histories):
        if name not in (known := ["return", *(key for one in folders for key in curves.known_figures(one))]):
            raise unknown("figure", name, known)
        raise InputError(f"{why[0].upper()}{why[1:]} in {printable(folders[0].path)}.")
    for folder, history in zip(folders, histories, strict=True):
        if not history:
            print(f"Left out, as {why}: {printable(folder.path)}", file=sys.stderr)
    return curves.grouped([one for one in histories if one])


def _curves(page: Any, name: str, groups: Mapping[str, list[curves.History]], column: int, unit: str) -> None:
    """One figure, above a table of its final values, which is printed too."""
    name = printable(name)
    rows = [["", "runs", "least steps", f"final {name}", "95% interval"], *map(_row, groups.items())]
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
        points, each = curves.curves(group, column)
        middle, low, high = curves.interquartile(each)
        colours.append(
            axes.plot(points, middle, marker="o" if points[0] == points[-1] else "")[0].get_color()
        )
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
    """The end of `label`, after the `task`, which is never cut."""
    label = label.removeprefix(task).strip()
    room = max(_LONGEST_LABEL // 4, _LONGEST_LABEL - len(task))
    return ": ".join(filter(None, [task, label if len(label) <= room else "…" + label[-room:]]))


def _number(value: Any) -> str:
    """With three significant digits, and at least one decimal."""
    return f"{value:,.1f}" if abs(value) >= 10 else str(float(f"{value:.3g}"))


def _row(labelled: tuple[str, list[curves.History]]) -> list[str]:
    label, group = labelled
    middle, low, high = curves.interquartile(np.array([one.points[-1, 2] for one in group]))
    interval = f"{_number(low)} to {_number(high)}" if len(group) > 1 else "-"
    steps = min(one.points[-1, 0] for one in group)
    return [printable(label), str(len(group)), f"{steps:,.0f}", _number(middle), interval]


def _health(folder: RunFolder, path: Path, unit: str) -> None:
    if not (lines := curves.read_metrics(folder)):
        raise InputError(f"{printable(folder.path)} has no metrics yet.")

    def series(key: str) -> np.ndarray:
        return np.array([line.get(key) for line in lines], float)

    keys, x = dict.fromkeys(key for line in lines for key in line), series(unit)
    with figure(path, 12, 8) as page:
        page.suptitle(f"{_task(StoredRun(folder).settings)}: {printable(folder.path)}")
        *panels, last = page.subplots(3, 3).flat
        for name, axes in zip(_HEALTH, panels, strict=True):
            # With several policies or agents, each has a line.
            shown = [key for key in keys if name in (key.rpartition("/")[2], key.partition("/")[0])]
            shown += ["eval_return"] * (name == "mean_return" and "eval_return" in keys)
            drawn = [
                axes.plot(x[known], y[known], ".-", ms=3)[0]
                for y in map(series, shown)
                for known in [np.isfinite(y)]
            ]
            if len(shown) > 1:
                axes.legend(drawn, [f" {printable(key)}" for key in shown], fontsize=7)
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
    """Far beyond the range that is left without the highest and lowest 3%, and at least one at each end."""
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
