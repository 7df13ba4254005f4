"""`train --seeds`: one run for each seed, in `GROUP/seed-S`, and `resume` of them all.

With a cluster they run side by side, and otherwise one after the other.
Until its run has begun, a seed waits as `GROUP/seed-S.yaml`, a config file.
"""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from parl_agents._files import write_atomic
from parl_agents.config import config_file, seals
from parl_agents.config.trust import Trust
from parl_agents.errors import InputError, TrainingError
from parl_agents.settings.tools import GroupSettings
from parl_agents.storage.run_folder import RunFolder
from parl_agents.storage.stored_run import StoredRun
from parl_agents.training import progress
from parl_agents.training.executor import Result, Task, execute, without_cluster

_LIMITS = {"steps", "minutes", "until_return"}


def train(settings: Mapping[str, Any], seeds: Sequence[str], out: str | None, trust: bool = False) -> None:
    """Train a run with `settings` for each of `seeds`, in the folder `out`."""
    names = str(settings["algorithm"]), str(settings["env"])
    numbers, group = GroupSettings.parse({"seeds": seeds}).seeds, RunFolder.for_new_run(out, *names)
    own = without_cluster(settings) if settings.get("cluster") else settings
    new_folders = [path for path in group.root.parents if not path.exists()]
    is_new = out is None or not group.root.exists()
    group.make()
    runs = [RunFolder.for_new_run(group.path / f"seed-{seed}", *names) for seed in numbers]
    for seed, run in zip(numbers, runs, strict=True):
        try:
            write_atomic(_waiting(run), config_file.dumps({**own, "seed": seed}), private=True)
        except OSError as error:
            raise InputError(f"Cannot write in {group.path}: {error.strerror}.") from error
    try:
        Trust().seal(own, group.root)
        _finish(group, runs, {key: settings[key] for key in settings.keys() - own.keys()}, trust)
    except InputError:
        if not any(run.config.exists() for run in runs):  # Bad input leaves nothing behind.
            for run in runs:
                _waiting(run).unlink()
            _tidy(group)
            with contextlib.suppress(OSError):
                for folder in [group.root] * is_new + new_folders:
                    folder.rmdir()
        raise


def is_group(path: str) -> bool:
    """Tell whether `path` is the folder of a group of seeds, and not that of a run."""
    folder = RunFolder(path)
    return not folder.config.exists() and bool(_runs(folder))


def resume(path: str, changes: Mapping[str, Any], trust: bool = False) -> None:
    """Resume every seed with `changes`. One that has ended goes on only if they set a new limit."""
    group = RunFolder(path)
    runs = _runs(group)
    if not changes.keys() & _LIMITS:
        runs = [run for run in runs if not StoredRun(run).has_ended]
    if not runs:
        progress.say(f"Every run in {group.path} has ended.")
    _finish(group, runs, changes, trust)


def _finish(group: RunFolder, runs: Sequence[RunFolder], changes: Mapping[str, Any], trust: bool) -> None:
    """Train `runs` to their ends. On a cluster, one that fails does not end the others."""
    errors = []

    def task_of(run: RunFolder) -> Task:
        return Task(run, dict(changes) if run.config.exists() else _planned(run, changes, trust), trust)

    def on_end(task: Task, result: Result) -> None:
        if result.error and not changes.get("cluster"):
            raise result.error
        if result.error:
            errors.append(str(result.error))

    try:
        execute(map(task_of, runs), on_end, changes)
        if errors:
            raise TrainingError("\n".join(errors))
    except (KeyboardInterrupt, TrainingError):
        flags = [("--cluster", changes.get("cluster")), ("--key", changes.get("cluster_key"))]
        flags += [("--files", pattern) for pattern in changes.get("cluster_files", ())]
        where = "".join(f" {flag} {shlex.quote(value)}" for flag, value in flags if value)
        where += " --no-key" * (changes.get("cluster_key") is False)
        progress.say(f"To continue with every seed: {progress.resume_command(group.path)}{where}")
        raise
    finally:
        _tidy(group)


def _tidy(group: RunFolder) -> None:
    """Remove the file of each seed that has begun, and the group's seal once no seed waits."""
    for run in _runs(group):
        if run.config.exists():
            _waiting(run).unlink(missing_ok=True)
    if not any(_waiting(run).exists() for run in _runs(group)):
        (group.root / seals.FILE).unlink(missing_ok=True)


def _runs(group: RunFolder) -> list[RunFolder]:
    matches = (re.fullmatch(r"seed-(\d+)(\.yaml)?", path.name) for path in group.root.glob("seed-*"))
    seeds = sorted({int(match[1]) for match in matches if match})
    runs = (RunFolder(group.path / f"seed-{seed}") for seed in seeds)
    return [run for run in runs if run.config.exists() or _waiting(run).exists()]


def _planned(run: RunFolder, changes: Mapping[str, Any], trust: bool) -> dict[str, Any]:
    """Return the settings of a seed that has not begun. The group's seal vouches for its file."""
    stored = config_file.read(_waiting(run))
    Trust.of(stored, run.root.parent, trust).without(*changes).check_all()
    if misplaced := sorted(stored.keys() & {"out", "quiet", "callback", "trust"}):
        raise InputError(f"{_waiting(run)}: Unknown setting {misplaced[0]!r}.")
    return stored | dict(changes)


def _waiting(run: RunFolder) -> Path:
    return run.root.with_suffix(".yaml")
