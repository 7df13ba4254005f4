"""`parl-agents plot` and `draw_attention`: the learning curves of runs, the health of one, and heat maps."""

from __future__ import annotations

import math
import os
import pprint
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parl_agents.errors import InputError, unknown
from parl_agents.settings.base import PRIVATE
from parl_agents.storage.stored_run import StoredRun
from parl_agents.tools import checked_path, histories, require
from parl_agents.tools.aggregates import interquartile
from parl_agents.tools.figures import draw_band, figure, number, printable, tidy
from parl_agents.tools.histories import History
from parl_agents.tools.tables import Table

_ENDINGS = (".png", ".svg")
_X_AXES = {"steps": (0, "steps"), "time": (1, "seconds")}
"""Maps `--x` to a column of `History.points`, and to its unit."""
_HEALTH = (
    "mean_return",
    "pi_loss",
    "vf_loss",
    "entropy",
    "kl",
    "explained_variance",
    "clip_fraction",
    "clipped_rho",
    "grad_norm",
    "dormant_units",
    "policy_lag",
)
_LONGEST_LABEL, _OUTLIER_RANGES = 60, 5


def plot(dirs: Sequence[str], out: str, x: str, health: bool, y: Sequence[str] | None = None) -> None:
    """Plot the learning curves of the runs in `dirs`. The arguments are the flags of `parl-agents plot`."""
    path, runs = checked_path(out, *_ENDINGS), histories.find_runs(dirs)
    require("plot")
    if health and len(runs) > 1:
        raise InputError(f"--health shows one run, but {len(runs)} were found. Give the folder of one.")
    if health and y:
        raise InputError("Give --health or --y, not both.")
    if health:
        _draw_health(runs[0], path, _X_AXES[x][1])
    else:
        names = y or [name for run in runs for name in histories.default_metrics(run)]
        panels: dict[str, dict[str, list[History]]] = {}
        for name in dict.fromkeys(names):
            panels |= _panels(runs, name, name in (y or names[:1]))
        heights = [4.2 + 0.25 * (1 + len(groups)) for groups in panels.values()]
        with figure([path], 8, sum(heights)) as page:
            parts = page.subfigures(len(panels), squeeze=False, height_ratios=heights).flat
            for part, (name, groups) in zip(parts, panels.items(), strict=True):
                _draw_curves(part, name, groups, *_X_AXES[x])
    print(f"Wrote {printable(path)}")


def draw_attention(info: Mapping[Any, Any], out: str | os.PathLike[str]) -> None:
    """Draw the attention weights of one step as a heat map of heads by entities.

    Args:
        info: The `step.info` of `agent.act`, from a model with `encoder=attention`. The first observation
            of the batch is drawn.
        out: The `.png` or `.svg` file to write.
    """
    path = checked_path(out, *_ENDINGS)
    by_agent = {"": info} if "attention" in info and not isinstance(info["attention"], Mapping) else info
    maps = {
        agent: one["attention"][0]
        for agent, one in by_agent.items()
        if isinstance(one, Mapping) and "attention" in one
    }
    if not maps:
        raise InputError("This info has no attention weights. They come from encoder=attention.")
    with figure([path], 1 + 2.6 * len(maps), 3) as page:
        panels = page.subplots(1, len(maps), squeeze=False)[0]
        for axes, (agent, weights) in zip(panels, maps.items(), strict=True):
            image = axes.imshow(weights, vmin=0, vmax=1, aspect="auto")
            axes.set(title=printable(agent), xlabel="entity", ylabel="head")
            axes.locator_params(integer=True, min_n_ticks=1)
        page.colorbar(image, ax=panels, label="weight")


def grouped(runs: Sequence[History]) -> dict[str, list[History]]:
    """Group the runs that have the same settings, and return the groups by their labels."""
    groups: dict[str, list[History]] = {}
    for history in runs:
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


def _panels(runs: Sequence[StoredRun], name: str, is_needed: bool) -> dict[str, dict[str, list[History]]]:
    """Read and group the metric `name`, apart for each task of the runs that have several.

    If it `is_needed`, raise unless some run has it.
    """
    found = [histories.read(run, name) for run in runs]
    why = "no episode has ended yet" if name == "return" else f"there is no {printable(name)} yet"
    if is_needed and not any(found):
        if name not in (known := histories.known_metrics(runs)):
            raise unknown("metric", name, known, most_listed=100)
        raise InputError(f"{why[0].upper()}{why[1:]} in {printable(runs[0].folder.path)}.")
    by_task: dict[str, list[History]] = {}
    for run, own in zip(runs, found, strict=True):
        if not own:
            print(f"Left out, as {why}: {printable(run.folder.path)}", file=sys.stderr)
        for history in own:
            by_task.setdefault(history.task, []).append(history)
    return {f"{name} on {task}" if task else name: grouped(own) for task, own in by_task.items()}


def _draw_curves(page: Any, name: str, groups: Mapping[str, list[History]], column: int, unit: str) -> None:
    """Draw one metric above a table of its final values, and print the table too."""
    name = printable(name)
    rows = [["", "runs", "least steps", f"final {name}", "95% interval"]]
    rows += [_row(label, group) for label, group in groups.items()]
    print(Table("", rows).text())
    rows[0][3] = "final"

    axes, below = page.subplots(2, height_ratios=[4, 0.25 * len(rows)])
    tasks = {label: _task(group[0].settings) for label, group in groups.items()}
    is_one_task = len(set(tasks.values())) == 1
    axes.set_title(next(iter(tasks.values())) if is_one_task else "")
    colours = ["black"]
    for group in groups.values():
        points, each = histories.binned(group, column)
        colours.append(draw_band(axes, points, interquartile(each)).get_color())
    axes.set(xlabel=unit, ylabel=name)
    _leave_out_outliers(axes, keep_ends=True)
    tidy(axes)
    below.axis("off")
    for line, (row, colour, task) in enumerate(zip(rows, colours, ["", *tasks.values()], strict=True)):
        label = _shortened(row[0], "" if is_one_task else task)
        height = 1 - (line + 0.5) / len(rows)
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


def _row(label: str, group: Sequence[History]) -> list[str]:
    middle, low, high = interquartile(np.array([one.points[-1, 2] for one in group]))
    interval = f"{number(low)} to {number(high)}" if len(group) > 1 else "-"
    steps = min(one.points[-1, 0] for one in group)
    return [printable(label), str(len(group)), f"{steps:,.0f}", number(middle), interval]


def _draw_health(run: StoredRun, path: Path, unit: str) -> None:
    if not (lines := histories.read_metrics(run)):
        raise InputError(f"{printable(run.folder.path)} has no metrics yet.")

    def series(key: str) -> np.ndarray:
        return np.array([line.get(key) for line in lines], float)

    keys, x = dict.fromkeys(key for line in lines for key in line), series(unit)
    # With several policies, agents or tasks, each has a line.
    lines_of = {
        name: [key for key in keys if name in (key.rpartition("/")[2], key.partition("/")[0])]
        for name in _HEALTH
    }
    lines_of["mean_return"] += ["eval_return"] * ("eval_return" in keys)
    lines_of = {name: shown for name, shown in lines_of.items() if shown}
    rows = len(lines_of) // 3 + 1
    with figure([path], 12, 2.7 * rows) as page:
        page.suptitle(f"{_task(run.settings)}: {printable(run.folder.path)}")
        *panels, last = (page.add_subplot(rows, 3, place + 1) for place in range(len(lines_of) + 1))
        for (name, shown), axes in zip(lines_of.items(), panels, strict=True):
            for y in map(series, shown):
                axes.plot(x[np.isfinite(y)], y[np.isfinite(y)], ".-", ms=3)
            if len(shown) > 1:
                axes.legend(axes.lines, [f" {printable(key)}" for key in shown], fontsize=7)
            _leave_out_outliers(axes)
            axes.set(title=name.replace("_", " "), xlabel=unit)
            tidy(axes)
        saving = np.nan_to_num(series("saving_seconds")) / series("seconds")
        learning = series("learning_share") * (1 - saving)
        last.stackplot(
            x, learning, 1 - learning - saving, saving, labels=["learning", "waiting for actors", "saving"]
        )
        last.set(title="fraction of the learner's time", xlabel=unit, ylim=(0, 1))
        last.legend(fontsize=7)
        tidy(last)


def _leave_out_outliers(axes: Any, keep_ends: bool = False) -> None:
    """Fit the panel to the bulk of each line, and say what lies beyond it."""
    lines = [y for line in axes.lines if len(y := np.asarray(line.get_ydata(), float))]
    kept = [y[~_are_outliers(y, keep_ends)] for y in lines]
    if not lines or not (count := sum(map(len, lines)) - sum(map(len, kept))):
        return
    low, high = min(map(np.min, kept)), max(map(np.max, kept))
    margin = 0.1 * ((high - low) or abs(high) or 1)
    axes.set_ylim(low - margin, high + margin)
    note = f"{count} off the scale, to {number(max(np.concatenate(lines), key=lambda y: abs(y - low)))}"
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
