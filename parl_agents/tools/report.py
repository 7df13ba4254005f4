"""`parl-agents report`: tables and figures that compare methods over tasks and seeds."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parl_agents.config import config_file
from parl_agents.errors import InputError
from parl_agents.settings.tools import Range, ReportSettings
from parl_agents.tools import aggregates, checked_folder, histories, open_output, report_figures, require
from parl_agents.tools.aggregates import Estimate
from parl_agents.tools.figures import number, printable
from parl_agents.tools.report_scores import Comparison, Score
from parl_agents.tools.tables import Table, as_csv, as_markdown
from parl_agents.training.stats import WINDOW

_TITLE = "# Report by parl-agents\n"
_FIGURES = ("curves", "aggregates", "improvement", "profiles")
_SCALES = {
    "human": (
        "Human-normalised: 0 is random play and 1 a human tester, by the scores in DeepMind's DQN Zoo."
    ),
    "baseline": "Baseline-normalised: 0 and 1 are the scores that --baselines gives for the task.",
    "min-max": "Min-max-normalised: 0 is the worst and 1 the best run on the task in this report.",
}
_INTERVALS = "In brackets are 95% stratified bootstrap intervals."
_THRESHOLDS = 201


def report(
    dirs: Sequence[str],
    out: str,
    y: str | None = None,
    steps: Any = None,
    episodes: Any = None,
    baselines: str | None = None,
) -> None:
    """Write a report on the runs in `dirs`. The arguments are the flags of `parl-agents report`."""
    s = ReportSettings.parse({"steps": steps, "episodes": WINDOW if episodes is None else episodes})
    folder = checked_folder(out)
    require("plot")
    ends = _read_baselines(baselines) if baselines else {}
    found = Comparison(histories.find_runs(dirs), y, s.steps, s.episodes, ends)
    files = _Files(folder)
    for write in (_write_curves, _write_scores, _write_aggregates, _write_improvement, _write_profiles):
        write(found, files)
    meaning = (
        f"A run's return, like any metric of episodes, is the mean over its last {s.episodes} training "
        "episodes within the budget. Any other metric is its last value there."
    )
    files.finish(meaning, found.notes)
    for table in files.shown:  # Only now, since a reader such as `head` may end the command.
        print(f"{printable(table.caption)}\n{table.text()}\n")
    for note in found.notes:
        print(f"note: {printable(note)}", file=sys.stderr)
    print(f"Wrote {printable(folder / 'report.md')}, and the tables and figures beside it")


class _Files:
    """Writes a report's files, and gathers its tables and figures for `report.md`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._sections, self._page = folder, list[str](), folder / "report.md"
        self.shown: list[Table] = []
        """The tables that the command prints too."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            is_ours = self._page.exists() and self._page.read_bytes().startswith(_TITLE.encode())
        except OSError as error:
            raise InputError(f"Cannot write in {folder}: {error.strerror}.") from error
        if self._page.exists() and not is_ours:
            raise InputError(
                f"{self._page} exists, and was not written by this command. Choose another --out."
            )
        for name in _FIGURES if is_ours else ():  # This report may have nothing to draw in one of them.
            for path in self._paths(name):
                path.unlink(missing_ok=True)

    def csv(self, name: str, header: str, rows: Iterable[Sequence[Any]]) -> None:
        self._write(f"{name}.csv", as_csv(header, rows))

    def table(self, name: str, title: str, table: Table, is_printed: bool = True) -> None:
        self._write(f"{name}.md", table.markdown())
        self._write(f"{name}.tex", table.latex())
        if table.rows[1:]:
            self._sections.append(f"## {title}\n\n{table.markdown()}")
            self.shown += [table] if is_printed else []

    def figure(self, name: str, heading: str = "") -> list[Path]:
        """Show a figure in `report.md`, and return the paths to draw it in."""
        self._sections.append(f"{heading}![{name}]({name}.png)\n")
        return self._paths(name)

    def finish(self, meaning: str, notes: Sequence[str]) -> None:
        listed = "".join(f"- {as_markdown(note)}\n" for note in notes)
        self._write(
            self._page.name, "\n".join(filter(None, [_TITLE, f"{meaning}\n", listed, *self._sections]))
        )

    def _paths(self, name: str) -> list[Path]:
        return [self._folder / f"{name}.{ending}" for ending in ("png", "pdf")]

    def _write(self, name: str, text: str) -> None:
        with open_output(self._folder / name) as file:
            file.write(text.encode())


def _read_baselines(path: str) -> dict[str, tuple[float, float]]:
    baselines = {}
    for task, ends in config_file.read(path, has_names=True).items():
        try:
            if not (isinstance(ends, list) and len(ends) == 2):
                raise InputError("expected [LOW, HIGH].")
            low, high = baselines[task] = Range.parse({"low": ends[0], "high": ends[1]}).ends
            if low == high:
                raise InputError("the two scores must differ.")
        except InputError as error:
            raise InputError(f"{path}: {printable(task)}: {error}") from None
    return baselines


def _write_curves(found: Comparison, files: _Files) -> None:
    curves = {}
    for cell, runs in found.cells.items():
        steps, each = histories.binned([one.curve for one in found.scored(*cell) or runs])
        curves[cell] = steps, aggregates.interquartile(each)
    rows = ((*cell, *point) for cell, (x, y) in curves.items() for point in zip(x, *y, strict=True))
    files.csv("curves", "method task steps iqm low high", rows)
    heading = (
        "## Learning curves\n\nEach is the interquartile mean over runs, with its 95% bootstrap interval. "
        "A dotted vertical line marks the budget, if runs go beyond it.\n\n"
    )
    report_figures.draw_curves(files.figure("curves", heading), found, curves)


def _write_scores(found: Comparison, files: _Files) -> None:
    def of_run(one: Score) -> list[Any]:
        names = one.method, one.task, one.seed, one.metric
        normalized = one.normalized, found.scales.get(one.task, "")
        return [*names, one.value, *normalized, one.budget, one.steps, one.status, str(one.history.path)]

    header = "method task seed metric score normalized scale budget steps status folder"
    files.csv("runs", header, map(of_run, found.scores))
    cells = [runs for task in found.tasks for method in found.methods if (runs := found.scored(method, task))]
    spread = "The mean ± the standard deviation over runs, and the number of runs."
    scales = " ".join(_SCALES[suite.scale] for suite in found.suites)

    def write(
        name: str, title: str, caption: str, value: Callable[[Score], float], kind: Callable[[Score], str]
    ) -> None:
        """`kind` says what sort of number a run's `value` is."""
        rows, texts, labels = [], {}, dict[str, tuple[dict[str, None], dict[str, None]]]()
        for runs in cells:
            first, values = runs[0], np.array(list(map(value, runs)))
            if not math.isnan(mean := values.mean()):
                deviation = values.std(ddof=1) if len(runs) > 1 else math.nan
                rows.append([first.method, first.task, kind(first), first.budget, len(runs), mean, deviation])
                shown = f" ± {number(deviation)}" if len(runs) > 1 else ""
                texts[first.task, first.method] = f"{number(mean)}{shown} ({len(runs)})"
                kinds, budgets = labels.setdefault(first.task, ({}, {}))
                kinds[kind(first)] = budgets[f"{first.budget:,}"] = None
        column = "metric" if name == "scores" else "scale"
        files.csv(name, f"method task {column} steps runs mean std", rows)
        body = [
            [task, *map(" / ".join, own), *(texts.get((task, method), "-") for method in found.methods)]
            for task, own in labels.items()
        ]
        table = Table(caption, [["task", column, "steps", *found.methods], *body], names=2)
        files.table(name, title, table, is_printed=name == "scores")

    write("scores", "Final scores", spread, lambda one: one.value, lambda one: one.metric)
    write(
        "normalized",
        "Normalised scores",
        f"{spread} {scales}",
        lambda one: one.normalized,
        lambda one: found.scales[one.task],
    )


def _write_aggregates(found: Comparison, files: _Files) -> None:
    estimates = {
        suite.scale: {method: aggregates.aggregate(scores) for method, scores in suite.scores.items()}
        for suite in found.suites
    }
    rows, body = [], []
    for suite in found.suites:
        for method, own in estimates[suite.scale].items():
            names = method, suite.scale, len(suite.tasks), sum(map(len, suite.scores[method]))
            rows += [(*names, statistic, *estimate) for statistic, estimate in own.items()]
            body.append([*map(str, names), *map(_with_interval, own.values())])
    files.csv("aggregates", "method scale tasks runs statistic value low high", rows)
    caption = " ".join([*(_SCALES[scale] for scale in estimates), _INTERVALS])
    header = ["method", "scale", "tasks", "runs", *aggregates.STATISTICS]
    files.table("aggregates", "Aggregates", Table(caption, [header, *body], names=2))
    if estimates:
        report_figures.draw_aggregates(files.figure("aggregates"), found, estimates)


def _write_improvement(found: Comparison, files: _Files) -> None:
    """Ranks need no common scale, so each pair of methods is compared on all the tasks that both have."""
    pairs, rows = {}, []
    for pair in itertools.combinations(found.methods, 2):
        if tasks := [task for task in found.scales if all(found.scored(method, task) for method in pair)]:
            xs, ys = (
                [np.array([one.value for one in found.scored(method, task)]) for task in tasks]
                for method in pair
            )
            pairs[pair] = aggregates.improvement(xs, ys)
            rows.append((*pair, len(tasks), *pairs[pair]))
    files.csv("improvement", "x y tasks probability low high", rows)
    caption = f"The probability that a run of X beats a run of Y on a random task. {_INTERVALS}"
    body = [[x, y, str(tasks), _with_interval(pairs[x, y])] for x, y, tasks, *_ in rows]
    table = Table(caption, [["X", "Y", "tasks", "P(X > Y)"], *body], names=2)
    files.table("improvement", "Probability of improvement", table)
    if pairs:
        report_figures.draw_improvement(files.figure("improvement"), found, pairs)


def _write_profiles(found: Comparison, files: _Files) -> None:
    profiles = {}
    for suite in found.suites:
        pooled = np.concatenate([runs for scores in suite.scores.values() for runs in scores])
        low, high = np.percentile(pooled, [2, 90])  # On Atari, a few games score a hundred times a human.
        thresholds = np.linspace(min(0, low), max(1, high), _THRESHOLDS)
        profiles[suite.scale] = {
            method: (thresholds, aggregates.profile(scores, thresholds))
            for method, scores in suite.scores.items()
        }
    rows = (
        (method, scale, *point)
        for scale, by_method in profiles.items()
        for method, (thresholds, shares) in by_method.items()
        for point in zip(thresholds, *shares, strict=True)
    )
    files.csv("profiles", "method scale threshold share low high", rows)
    if profiles:
        report_figures.draw_profiles(files.figure("profiles", "## Performance profiles\n\n"), found, profiles)


def _with_interval(estimate: Estimate) -> str:
    value, low, high = (f"{one:.3f}" for one in estimate)
    return value if math.isnan(estimate.low) else f"{value} [{low}, {high}]"
