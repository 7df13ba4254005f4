"""The figures of `report` and `compare`. A method or a policy has the same colour throughout."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parl_agents.tools.aggregates import Estimate
from parl_agents.tools.figures import draw_band, figure, printable, tidy
from parl_agents.tools.report_scores import Comparison

Curve = tuple[np.ndarray, Estimate]
"""The points along the x axis, and the estimate at each."""

_PANEL_WIDTH, _PANEL_HEIGHT, _LINE_HEIGHT, _DPI = 3.6, 2.8, 0.19, 150
_LETTERS_IN_A_PANEL, _MOST_PAIRS = 40, 45
_DASHES = ("-", "--", ":", "-.")


def draw_curves(paths: Sequence[Path], found: Comparison, curves: Mapping[tuple[str, str], Curve]) -> None:
    """Draw a panel for each task. `curves` has the methods and tasks as its keys."""
    count = len(found.tasks)
    columns = count if count <= 3 else math.ceil(math.sqrt(count))
    rows, width = math.ceil(count / columns), max(6, _PANEL_WIDTH * columns)
    height = max(3.4, _PANEL_HEIGHT * rows) + _legend_shape(found.methods, width)[1]
    with figure(paths, width, height, _DPI if count <= 16 else 100) as page:
        lines = {}
        for place, task in enumerate(found.tasks, 1):
            axes = page.add_subplot(rows, columns, place)
            methods = [method for method in found.methods if (method, task) in curves]
            for method in methods:
                lines[method] = draw_band(axes, *curves[method, task], **_style(found, method))
            runs = [one for method in methods for one in found.cells[method, task]]
            for budget in {one.budget for one in runs if one.steps > 1.05 * one.budget}:
                axes.axvline(budget, color="grey", linestyle=":")
            units = {
                "updates" if one.is_offline else "steps" + " of all tasks" * bool(one.history.task)
                for one in runs
            }
            axes.set(
                xlabel=" or ".join(sorted(units)),
                ylabel=_wrapped(" or ".join(sorted({one.metric for one in runs}))),
            )
            axes.set_title(_wrapped(task), size=10)
            axes.set_xlim(left=0)
            axes.locator_params(axis="x", nbins=5)
            tidy(axes)
        _add_legend(page, {method: lines[method] for method in found.methods})


def draw_aggregates(
    paths: Sequence[Path], found: Comparison, estimates: Mapping[str, Mapping[str, Mapping[str, Estimate]]]
) -> None:
    """Draw a row of panels for each scale. `estimates` are by scale, method and statistic."""
    heights = [1.1 + _rows_height(list(by_method)) for by_method in estimates.values()]
    with figure(paths, 12, sum(heights), _DPI) as page:
        parts = page.subfigures(len(heights), squeeze=False, height_ratios=heights).flat
        for part, suite in zip(parts, found.suites, strict=True):
            by_method = estimates[suite.scale]
            names = list(next(iter(by_method.values())))
            colours = [_style(found, method)["color"] for method in by_method]
            for axes, name in zip(part.subplots(1, len(names), sharey=True), names, strict=True):
                _draw_intervals(axes, {method: own[name] for method, own in by_method.items()}, colours)
                axes.set_title(name, size=10)
            part.supxlabel(_scale_label(suite.scale, suite.tasks), size=10)


def draw_improvement(
    paths: Sequence[Path], found: Comparison, pairs: Mapping[tuple[str, str], Estimate]
) -> None:
    """Draw the probability of improvement for each pair of methods, or for the first of very many."""
    shown = list(pairs)[:_MOST_PAIRS]
    rows = {f"P({x} > {y})": pairs[x, y] for x, y in shown}
    with figure(paths, 7, 1.1 + _rows_height(list(rows)), _DPI) as page:
        _draw_intervals(axes := page.subplots(), rows, [_style(found, x)["color"] for x, _ in shown])
        axes.axvline(0.5, color="grey", linestyle=":")
        part = f" ({len(shown)} of {len(pairs)} pairs)" if len(shown) < len(pairs) else ""
        axes.set(xlim=(-0.02, 1.02), xlabel=f"probability of improvement{part}")


def draw_profiles(
    paths: Sequence[Path], found: Comparison, profiles: Mapping[str, Mapping[str, Curve]]
) -> None:
    """Draw a panel for each scale. `profiles` are by scale and method."""
    width = 6 * len(profiles)
    with figure(paths, width, 3.8 + _legend_shape(found.methods, width)[1], _DPI) as page:
        lines = {}
        for axes, suite in zip(page.subplots(1, len(profiles), squeeze=False)[0], found.suites, strict=True):
            for method, curve in profiles[suite.scale].items():
                lines[method] = draw_band(axes, *curve, **_style(found, method))
            axes.set(xlabel=f"τ: {_scale_label(suite.scale, suite.tasks)}", ylim=(-0.02, 1.02))
            axes.set_ylabel("fraction of runs with a score above τ")
            axes.grid()
        _add_legend(page, lines)


def draw_policies(
    path: Path,
    title: str,
    means: Mapping[str, Mapping[str, Estimate]],
    differences: Mapping[str, Mapping[tuple[str, str], Estimate]],
) -> None:
    """Draw a row for each metric, with the policies' means on the left and their differences on the right."""
    colours = {name: f"C{k % 10}" for k, name in enumerate(next(iter(means.values())))}
    pairs = {metric: list(found.items())[:_MOST_PAIRS] for metric, found in differences.items()}
    gaps = {metric: {f"{x} - {y}": one for (x, y), one in found} for metric, found in pairs.items()}
    heights = [0.7 + max(_rows_height(list(means[one])), _rows_height(list(gaps[one]))) for one in means]
    with figure([path], 10, 0.4 + sum(heights), _DPI) as page:
        page.suptitle(title, size=10)
        panels = page.subplots(len(means), 2, squeeze=False, height_ratios=heights)
        for (left, right), metric in zip(panels, means, strict=True):
            _draw_intervals(left, means[metric], [colours[name] for name in means[metric]])
            _draw_intervals(right, gaps[metric], ["dimgrey"] * len(gaps[metric]))
            right.axvline(0, color="black", linestyle=":")
            left.set_xlabel(_wrapped(metric))
            right.set_xlabel(_wrapped(f"difference in {metric}"))


def _draw_intervals(axes: Any, rows: Mapping[str, Estimate], colours: Sequence[str]) -> None:
    values, lows, highs = np.array(list(rows.values())).T
    places = np.arange(len(rows))
    axes.hlines(places, lows, highs, colors=colours, linewidth=11, alpha=0.5)
    axes.scatter(values, places, s=170, c=colours, marker="|", linewidths=2.5, zorder=3)
    axes.set_yticks(places, list(map(_wrapped, rows)), size=9)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.locator_params(axis="x", nbins=5)
    axes.grid(axis="x")


def _rows_height(labels: Sequence[str]) -> float:
    return len(labels) * (0.15 + _LINE_HEIGHT * max(_wrapped(one).count("\n") + 1 for one in labels))


def _scale_label(scale: str, tasks: Sequence[str]) -> str:
    return f"{scale}-normalised score on {len(tasks)} task{'s' * (len(tasks) > 1)}"


def _style(found: Comparison, method: str) -> dict[str, Any]:
    round_, colour = divmod(found.methods.index(method), 10)
    return {"color": f"C{colour}", "linestyle": _DASHES[round_ % len(_DASHES)]}


def _legend_shape(methods: Sequence[str], width: float) -> tuple[int, float]:
    """Return the number of columns that fit in `width`, and the height in inches that the legend then has."""
    labels = [_wrapped(method).splitlines() for method in methods]
    widest = max(len(line) for lines in labels for line in lines)
    columns = max(1, min(len(methods), int(width / (0.8 + 0.075 * widest))))
    return columns, 0.1 + math.ceil(len(methods) / columns) * _LINE_HEIGHT * max(map(len, labels))


def _add_legend(page: Any, lines: Mapping[str, Any]) -> None:
    labels = [f" {_wrapped(method)}" for method in lines]  # Matplotlib hides one that begins with `_`.
    columns, _ = _legend_shape(list(lines), page.get_figwidth())
    page.legend(lines.values(), labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=9)


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), _LETTERS_IN_A_PANEL, break_on_hyphens=False)
