"""`train --seeds`: one run for each seed, in `GROUP/seed-S`, and `resume` of them all.

Until its run has begun, a seed waits as `GROUP/seed-S.yaml`, a config file.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from parl_agents.config import config_file
from parl_agents.errors import InputError, TrainingError
from parl_agents.settings.tools import GroupSettings
from parl_agents.storage.files import write_atomic
from parl_agents.storage.run_folder import RunFolder
from parl_agents.training import api, progress

_ENDED = ("finished", "reached_return", "out_of_time")
_LIMITS = {"steps", "minutes", "until_return"}


def train(settings: Mapping[str, Any], seeds: Sequence[str], out: str | None) -> None:
    names = str(settings["algorithm"]), str(settings["env"])
    numbers, group = GroupSettings.parse({"seeds": seeds}).seeds, RunFolder.for_new_run(out, *names)
    new_folders = [path for path in group.root.parents if not path.exists()]
    is_new = out is None or not group.root.exists()
    group.make()
    runs = [RunFolder.for_new_run(group.path / f"seed-{seed}", *names) for seed in numbers]
    for seed, run in zip(numbers, runs, strict=True):
        try:
            write_atomic(_waiting(run), config_file.dumps({**settings, "seed": seed}))
        except OSError as error:
            raise InputError(f"Cannot write in {group.path}: {error.strerror}.") from error
    try:
        _finish(group, runs, {})
    except InputError:
        if not runs[0].config.exists():  # Bad input leaves nothing behind.
            for run in runs:
                _waiting(run).unlink()
            with contextlib.suppress(OSError):
                for folder in [group.root] * is_new + new_folders:
                    folder.rmdir()
        raise


def is_group(path: str) -> bool:
    folder = RunFolder(path)
    return not folder.config.exists() and bool(_runs(folder))


def resume(path: str, changes: Mapping[str, Any]) -> None:
    """`changes` are for every seed. One that has ended goes on only if they set a new limit."""
    group = RunFolder(path)
    runs = _runs(group)
    if not changes.keys() & _LIMITS:
        runs = [run for run in runs if run.read_summary().get("status") not in _ENDED]
    if not runs:
        progress.say(f"Every run in {group.path} has ended.")
    _finish(group, runs, changes)


def _finish(group: RunFolder, runs: Sequence[RunFolder], changes: Mapping[str, Any]) -> None:
    try:
        for run in runs:
            try:
                if run.config.exists():
                    api.resume(run.root, **changes)
                else:
                    api.train(**{**config_file.read(_waiting(run)), **changes}, out=run.root)
            finally:
                if run.config.exists():
                    _waiting(run).unlink(missing_ok=True)
    except (KeyboardInterrupt, TrainingError):
        progress.say(f"To go on with every seed: {progress.resume_command(group.path)}")
        raise


def _runs(group: RunFolder) -> list[RunFolder]:
    matches = (re.fullmatch(r"seed-(\d+)(\.yaml)?", path.name) for path in group.root.glob("seed-*"))
    seeds = sorted({int(match[1]) for match in matches if match})
    runs = (RunFolder(group.path / f"seed-{seed}") for seed in seeds)
    return [run for run in runs if run.config.exists() or _waiting(run).exists()]


def _waiting(run: RunFolder) -> Path:
    return run.root.with_suffix(".yaml")
