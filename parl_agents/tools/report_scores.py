"""What a report compares: each run's score on each task, at equal budgets and on common scales."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from parl_agents._references import NOT_IMPORTABLE
from parl_agents.config.trust import texts
from parl_agents.envs.spec import NO_ENV
from parl_agents.errors import InputError, unknown
from parl_agents.storage.stored_run import StoredRun
from parl_agents.tools import histories
from parl_agents.tools.atari_scores import random_and_human
from parl_agents.tools.histories import History
from parl_agents.tools.methods import Member, name_methods
from parl_agents.tools.study_index import Entry, StudyIndex

_RETURNS = ("return", "eval_return")
_WITHOUT_SCALE = ("held_out_loss", "rating")
"""Each algorithm has its own loss, and each run of self-play its own ratings."""
_ROUNDING, _MOST_LISTED, _LONGEST_DIFFERENCE = 1.05, 12, 60


@dataclasses.dataclass
class Score:
    """The result of one run on one of its tasks."""

    history: History
    method: str
    task: str
    metric: str
    seed: int | None
    status: str
    steps: int
    """How far the run has come, over all its tasks."""
    limit: int | None
    """The budget that it has used up, if it has ended."""
    is_offline: bool
    budget: int = 0
    """The steps at which the runs on its task are compared."""
    value: float = math.nan
    """It is NaN if the run has no score at the budget."""
    normalized: float = math.nan

    @property
    def curve(self) -> History:
        """Its history, whose last value holds up to the run's last step."""
        points = self.history.points
        last = np.array([[self.steps, *points[-1, 1:]]])[: int(self.steps > points[-1, 0])]
        return dataclasses.replace(self.history, points=np.vstack([points, last]))


class Suite(NamedTuple):
    """The tasks that share a scale, and the methods that have scores on all of them."""

    scale: str
    tasks: list[str]
    scores: dict[str, list[np.ndarray]]
    """For each method, the normalised scores of its runs on each task."""


class Comparison:
    """The scores of `runs`. Whatever makes them less comparable than they look is stated in `notes`.

    Args:
        metric: By default, the best measure of strength that each run has.
        steps: The budget. By default it is, for each task, the least among the runs that have ended.
        window: The number of episodes in a score.
        baselines: For some tasks, the scores that count as 0 and as 1.
    """

    def __init__(
        self,
        runs: Sequence[StoredRun],
        metric: str | None,
        steps: int | None,
        window: int,
        baselines: Mapping[str, tuple[float, float]],
    ) -> None:
        self.notes: list[str] = []
        self._index = functools.cache(StudyIndex)
        self.scores = self._read(runs, metric, window)
        self.tasks = list(dict.fromkeys(one.task for one in self.scores))
        self.methods = list(dict.fromkeys(one.method for one in self.scores))
        self.cells: dict[tuple[str, str], list[Score]] = collections.defaultdict(list)
        """All runs of each method on each task, with or without a score."""
        for one in self.scores:
            self.cells[one.method, one.task].append(one)
        self._set_budgets(steps, window)
        self.scales = self._normalize({_alias(task): ends for task, ends in baselines.items()})
        """The scale of each task that has one."""
        self.suites = [self._suite(scale) for scale in dict.fromkeys(self.scales.values())]
        self._note_gaps(runs)

    def scored(self, method: str, task: str) -> list[Score]:
        """Return the runs of a cell that have a score at the budget."""
        return [one for one in self.cells.get((method, task), ()) if not math.isnan(one.value)]

    def on(self, task: str) -> list[Score]:
        """Return the runs of all methods that have a score on `task`."""
        return [one for method in self.methods for one in self.scored(method, task)]

    def _note(self, text: str, items: Iterable[str]) -> None:
        """Add a note about `items`, if there are any."""
        if listed := list(dict.fromkeys(items)):
            more = f"; and {len(listed) - _MOST_LISTED} more" if listed[_MOST_LISTED:] else ""
            self.notes.append(f"{text}: {'; '.join(listed[:_MOST_LISTED])}{more}.")

    def _read(self, runs: Sequence[StoredRun], metric: str | None, window: int) -> list[Score]:
        scores, left_out, seen = [], [], dict[object, StoredRun]()
        for run in sorted(runs, key=lambda run: self._entry(run)[0]):
            try:
                own = self._scores_of(run, metric, window)
            except InputError as error:
                left_out.append(f"{run.folder.path} ({str(error).rstrip('.')})")
                continue
            mark = repr(own[0].history.settings), own[0].seed, hash(own[0].history.points.tobytes())
            if (first := seen.setdefault(mark, run)) is run:
                scores += own
            else:
                left_out.append(f"{run.folder.path} (a copy of {first.folder.path})")
        if not scores:
            if metric and metric not in (known := histories.known_metrics(runs)):
                if metric.startswith("eval_") and "eval_return" not in known:
                    raise InputError(f"No run has {metric}, which is logged only if eval_every is set.")
                raise unknown("metric", metric, known)
            raise InputError(f"No run has a score: {left_out[0]}.")
        self._note("Left out", left_out)
        spellings: dict[str, str] = {}
        for one in scores:
            one.task = spellings.setdefault(_alias(one.task), one.task)
        members = [
            # Several tasks in one run are a part of the method, and one task is not.
            Member(one.method, one.task, one.history.settings | ({} if one.history.task else {"env": None}))
            for one in scores
        ]
        short: dict[str, str] = {}
        for one, method in zip(scores, name_methods(members), strict=True):
            if len(method) > len(one.method) + _LONGEST_DIFFERENCE:
                short.setdefault(method, f"{one.method} #{len(short) + 1}")
            one.method = short.get(method, method)
        self.notes += [f"{name} stands for {method}." for method, name in short.items()]
        return scores

    def _entry(self, run: StoredRun) -> tuple[float, Entry | None]:
        """Return the place and the entry that the run has in a study, if one has made it."""
        cell = run.folder.root.resolve().parent
        for place, entry in enumerate(self._index(cell.parent.parent).entries):
            if (entry.method_folder, entry.task_folder) == (cell.parent.name, cell.name):
                return place, entry
        return math.inf, None

    def _scores_of(self, run: StoredRun, metric: str | None, window: int) -> list[Score]:
        metric = metric or histories.default_metrics(run)[0]
        if not (found := histories.read(run, metric, window)):
            too_short = "no episode has ended, so resume it with more --steps"
            raise InputError(too_short if metric == "return" else f"it has no {metric}")
        settings, summary = found[0].settings, run.summary
        steps = summary.get("steps") or max(
            *(int(one.points[-1, 0]) for one in found),
            0,
            *(one["steps"] for one in histories.read_metrics(run)),
        )
        planned = settings.get("steps")
        limit = (min(steps, planned) if isinstance(planned, int) else steps) if run.has_ended else None
        _, entry = self._entry(run)
        # A preset stands for many settings, which would otherwise all be in the name.
        words = [entry.method] if entry else texts([settings.get("algorithm"), settings.get("preset")])
        method = " ".join(words + ["multi-task"] * bool(found[0].task))
        env, seed = str(settings.get("env")), run.settings.get("seed")
        task = Path(str(settings.get("dataset"))).name if env == NO_ENV else env
        status, is_offline = summary.get("status", "unfinished"), "held_out" in settings
        return [
            Score(one, method, one.task or task, metric, seed, status, steps, limit, is_offline)
            for one in found
        ]

    def _set_budgets(self, steps: int | None, window: int) -> None:
        """Score each task's runs at one number of steps. Offline runs count updates, and have their own."""
        peers = collections.defaultdict[tuple[str, bool], list[Score]](list)
        for one in self.scores:
            peers[one.task, one.is_offline].append(one)
        cut, early, short, rounded, few = [], [], [], [], []
        for (task, _), runs in peers.items():
            limits = [one.limit for one in runs if one.limit is not None]
            budget = steps or min(limits or [one.steps for one in runs])
            if not (steps or limits):
                early.append(f"{task} at {budget:,} steps")
            for one in runs:
                points, one.budget = one.history.points, budget
                if one.limit != budget:  # A run that ends here keeps its last, whole rollout.
                    points = points[points[:, 0] <= budget]
                elif one.steps > _ROUNDING * budget:
                    rounded.append(f"{one.method} on {task} has {one.steps:,} steps for {budget:,}")
                if one.steps < budget or not len(points):
                    why = f"{one.steps:,} of" if one.steps < budget else f"no {one.metric} in the first"
                    short.append(f"{one.history.path} ({one.status}, {why} {budget:,} steps)")
                    continue
                one.value = float(points[-1, 2])
                ends = one.history.first_ends
                if ends is not None and (count := np.sum(ends <= points[-1, 0])) < window:
                    few.append(f"{one.history.path} has {count} on {task}")
                if one.limit is not None and one.limit > budget:
                    cut.append(f"{one.method} on {task} at {budget:,} steps")
        if all(math.isnan(one.value) for one in self.scores):
            raise InputError(f"No run has a score at its task's budget: {short[0]}.")
        self._note("No run has ended, so runs are scored at the last step that all have reached", early)
        self._note("To give all runs the same budget (--steps), these are scored before their end", cut)
        self._note("These have no score at the budget, and are left out of all tables but runs.csv", short)
        self._note(f"These scores are means over fewer than {window} episodes, as no more had ended", few)
        self._note("These runs exceed the budget, because rollouts are not cut", rounded)
        both = (task for task, is_offline in peers if is_offline and (task, False) in peers)
        self._note("Offline runs count updates, so their budget is not that of the other runs", both)
        shared = (one.method for one in self.scores if one.history.task)
        self._note("The budget of these methods counts the steps on all their tasks together", shared)

    def _normalize(self, baselines: Mapping[str, tuple[float, float]]) -> dict[str, str]:
        """Normalise each task's scores, and return the name of its scale."""
        scales, without, mixed = {}, [], []
        for task in filter(self.on, self.tasks):
            runs = self.on(task)
            values, metrics = [one.value for one in runs], sorted({one.metric for one in runs})
            human = random_and_human(task) if {*metrics} <= {*_RETURNS} else None
            mixed += [f"{task} by {' and '.join(metrics)}"] * (len(metrics) > 1)
            if {*metrics} & {*_WITHOUT_SCALE}:
                without.append(f"{task} (the {metrics[0]} of one run says nothing about another)")
                continue
            if ends := baselines.get(_alias(task)):
                scales[task] = "baseline"
            elif ends := human:
                scales[task] = "human"
            elif len(runs) > 1:
                scales[task], ends = "min-max", (min(values), max(values))
            else:
                without.append(f"{task} (one run, and no baselines)")
                continue
            for one in runs:
                one.normalized = (one.value - ends[0]) / (ends[1] - ends[0]) if ends[0] != ends[1] else 0.5
        self._note("Runs on one task are scored by different metrics, unless --y names one", mixed)
        self._note("These tasks are not normalised, and are in no aggregate", without)
        known = set(map(_alias, self.tasks))
        self._note(
            "No run is on these tasks of --baselines", (task for task in baselines if task not in known)
        )
        return scales

    def _suite(self, scale: str) -> Suite:
        """Take the tasks that all methods have. If there is none, take those of the method with the most."""
        tasks = [task for task, own in self.scales.items() if own == scale]
        has = {method: {task for task in tasks if self.scored(method, task)} for method in self.methods}
        has = {method: own for method, own in has.items() if own}
        common = set.intersection(*has.values()) or max(has.values(), key=len)
        methods, kept = [one for one in has if common <= has[one]], [one for one in tasks if one in common]
        start = f"The {scale}-normalised aggregates leave out the"
        self._note(f"{start} tasks that a method lacks", (one for one in tasks if one not in common))
        self._note(f"{start} methods that lack a task", (one for one in has if one not in methods))
        scores = {
            method: [np.array([one.normalized for one in self.scored(method, task)]) for task in kept]
            for method in methods
        }
        return Suite(scale, kept, scores)

    def _note_gaps(self, runs: Sequence[StoredRun]) -> None:
        counts = {
            (method, task): len(self.scored(method, task)) for method in self.methods for task in self.tasks
        }
        usual = max(statistics.multimode(filter(None, counts.values())))
        self._note(
            "No score", (f"{method} on {task}" for (method, task), count in counts.items() if not count)
        )
        self._note(
            f"The usual number of runs is {usual}. Each task has the same weight, although",
            (f"{method} on {task} has {n}" for (method, task), n in counts.items() if n not in (0, usual)),
        )
        self._note(
            "The intervals leave out the variance between seeds in these cells, which have one run",
            (f"{method} on {task}" for (method, task), count in counts.items() if count == 1 < usual),
        )
        missing = []
        for study in dict.fromkeys(run.folder.root.resolve().parent.parent.parent for run in runs):
            for entry in self._index(study).entries:
                planned = (StoredRun(study / entry.folder / f"seed-{seed}") for seed in entry.seeds)
                if count := sum(not run.exists() for run in planned):
                    missing.append(f"{count} of {entry.method} on {entry.env}")
        self._note("The study has not started these runs", missing)
        self._note(
            "These runs do not name their environments, which are taken to be the same",
            (str(one.history.path) for one in self.scores if one.task == NOT_IMPORTABLE),
        )


def _alias(task: str) -> str:
    """Return a name that is the same for all ids of one environment."""
    if not random_and_human(task):
        return task
    return re.sub("^(.*:)?(ALE/)?", "", task).replace("Deterministic-", "NoFrameskip-")
