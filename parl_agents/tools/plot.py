"""`parl-agents plot`: learning curves of groups of runs, or the health of one."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parl_agents.errors import InputError
from parl_agents.storage.run_folder import RunFolder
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
_LONGEST_LABEL = 60


def plot(dirs: Sequence[str], out: str, x: str, health: bool) -> None:
    path, folders = output.checked_path(out, *ENDINGS), curves.find_runs(dirs)
    extras.require("plot")
    if health and len(folders) > 1:
        raise InputError(f"--health shows one run, and these are {len(folders)}.")
    if health:
        _health(folders[0], path, _AXES[x][1])
    else:
        _returns(folders, path, *_AXES[x])
    print(f"Wrote {printable(path)}")


def _returns(folders: Sequence[RunFolder], path: Path, column: int, unit: str) -> None:
    histories = [curves.read_history(folder) for folder in folders]
    if not (groups := curves.grouped([one for one in histories if one])):
        raise InputError(f"No episode has ended yet in {printable(folders[0].path)}.")
    for folder, history in zip(folders, histories, strict=True):
        if not history:
            print(f"Left out, as no episode has ended yet: {printable(folder.path)}", file=sys.stderr)
    rows = [["", "runs", "least steps", "final return", "95% interval"], *map(_row, groups.items())]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]))

    with figure(path, 8, 4.2 + 0.25 * len(rows)) as page:
        axes, below = page.subplots(2, height_ratios=[4, 0.25 * len(rows)])
        colours = ["black"]
        for group in groups.values():
            points, each = curves.curves(group, column)
            middle, low, high = curves.interquartile(each)
            colours.append(
                axes.plot(points, middle, marker="o" if points[0] == points[-1] else "")[0].get_color()
            )
            axes.fill_between(points, low, high, color=colours[-1], alpha=0.2, linewidth=0)
        axes.set(xlabel=unit, ylabel="return")
        _tidy(axes)
        below.axis("off")
        for number, (row, colour) in enumerate(zip(rows, colours, strict=True)):
            label = row[0] if len(row[0]) <= _LONGEST_LABEL else "…" + row[0][-_LONGEST_LABEL:]
            height = 1 - (number + 0.5) / len(rows)
            below.text(0, height, label, color=colour, size=8, va="center")
            for place, cell in zip((0.56, 0.68, 0.81, 1), row[1:], strict=True):
                below.text(place, height, cell, size=8, va="center", ha="right")


def _row(labelled: tuple[str, list[curves.History]]) -> list[str]:
    label, group = labelled
    middle, low, high = curves.interquartile(np.array([one.mean_returns[-1] for one in group]))
    interval = f"{low:,.1f} to {high:,.1f}" if len(group) > 1 else "-"
    steps = min(one.episodes[-1, 0] for one in group)
    return [printable(label), str(len(group)), f"{steps:,.0f}", f"{middle:,.1f}", interval]


def _health(folder: RunFolder, path: Path, unit: str) -> None:
    if not (lines := curves.read_metrics(folder)):
        raise InputError(f"{printable(folder.path)} has no metrics yet.")

    def series(key: str) -> np.ndarray:
        return np.array([line.get(key) for line in lines], float)

    keys, x = dict.fromkeys(key for line in lines for key in line), series(unit)
    with figure(path, 12, 8) as page:
        page.suptitle(printable(folder.path))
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


def _tidy(axes: Any) -> None:
    from matplotlib.ticker import EngFormatter

    axes.grid()
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
