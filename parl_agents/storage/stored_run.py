"""The one reader of a run that is on disk."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from parl_agents.config import config_file, edits, recipes
from parl_agents.config.config import Config
from parl_agents.config.trust import Trust
from parl_agents.errors import InputError
from parl_agents.storage import checkpoints, migrations
from parl_agents.storage.checkpoints import Checkpoint
from parl_agents.storage.run_folder import RunFolder

Folder = str | os.PathLike[str]


class StoredRun:
    """A run of any release, whose settings and checkpoints it gives in today's format."""

    def __init__(self, folder: Folder | RunFolder) -> None:
        self.folder = folder if isinstance(folder, RunFolder) else RunFolder(folder)

    @staticmethod
    def around(path: Path) -> StoredRun | None:
        """Return the run whose folder is `path`, or among whose checkpoints `path` lies."""
        roots = path, *(one.parent for one in list(path.parents)[:2] if one.name == "checkpoints")
        return next((run for run in map(StoredRun, roots) if run.exists()), None)

    def exists(self) -> bool:
        """Return whether the folder holds a run."""
        return self.folder.config.is_file()

    @property
    def settings(self) -> dict[str, Any]:
        """The settings in its config, not validated. Reading them imports nothing that they name."""
        return migrations.settings(self._as_written)

    @property
    def summary(self) -> dict[str, Any]:
        """The content of `summary.json`. It is empty for a run that is under way, or was killed."""
        return self.folder.read_summary()

    @property
    def has_ended(self) -> bool:
        """Whether it has reached one of its limits: `steps`, `until_return` or `minutes`."""
        return self.summary.get("status") in ("finished", "reached_return", "out_of_time")

    def config(self, algorithm: Any = None, trust: bool = False) -> Config:
        """Return its config. `algorithm` stands in for a class that cannot be imported by name."""
        config = stored_config(self._as_written, self.folder.root, trust, algorithm)
        if migrations.ignored_critic_only(config.flat(), self.folder):
            return dataclasses.replace(config, network=config.network.model_copy(update={"critic_only": []}))
        return config

    def checkpoint(self, best: bool = False) -> Checkpoint:
        """Return the newest whole checkpoint, or the `best` one if the run was long enough to have one."""
        return self._migrated(self.folder.checkpoints.read(best))

    def best_checkpoint(self) -> Checkpoint | None:
        """Return the best checkpoint, or None unless there is a whole one."""
        best = self.folder.checkpoints.best()
        return best and self._migrated(best)

    def checkpoint_in(self, path: Path) -> Checkpoint:
        """Return the checkpoint in the folder `path`, or the latest if that is the run's own folder."""
        return self._migrated(checkpoints.read_from(path))

    def policy(
        self, best: bool = False, algorithm: Any = None, trust: bool = False
    ) -> tuple[Config, Checkpoint]:
        """Return the config and a checkpoint, unless an edit has made them describe different policies."""
        config, checkpoint = self.config(algorithm, trust), self.checkpoint(best)
        edits.check_policy(config, checkpoint.state)
        return config, checkpoint

    def prepare_rewrite(self) -> None:
        """Keep what the stored checkpoints need of the config, before a resumed run writes that anew."""
        migrations.keep_retired(self.folder, self._as_written)

    @functools.cached_property
    def _as_written(self) -> dict[str, Any]:
        if not self.exists():
            raise InputError(f"{self.folder.path} is not a run folder: {self._why_no_run()}")
        return config_file.read(self.folder.config, stored=True)

    def _why_no_run(self) -> str:
        root, path = self.folder.root, Path(self.folder.path)
        if root.is_file():
            return "it is a file. Give the folder that holds the run's config.yaml."
        place, reason = (
            (path, "it has no config.yaml.") if root.exists() else (path.parent, "it does not exist.")
        )
        names = [config.parent.name for config in place.glob("*/config.yaml")]
        nearest = difflib.get_close_matches(path.name, names, n=1, cutoff=0 if root.exists() else 0.6)
        return reason + "".join(f" Did you mean {place / one}?" for one in nearest)

    def _migrated(self, checkpoint: Checkpoint) -> Checkpoint:
        return migrations.checkpoint(checkpoint, self.folder, self._as_written)


def stored_config(stored: Mapping[str, Any], folder: Path, trust: bool, algorithm: Any = None) -> Config:
    """Validate settings that were read in a run's `folder`, and so may be a stranger's."""
    flat = migrations.settings(stored)
    trusted = Trust.of(flat, folder, trust)
    if algorithm is None:
        trusted.check("algorithm")
    try:
        config = Config.parse(flat, _recipe(flat.get("algorithm"), algorithm))
    except InputError as error:
        raise InputError(f"{RunFolder(folder).config}: {error}") from None
    return dataclasses.replace(config, trust=trusted.without("algorithm"))


def _recipe(name: Any, given: Any) -> recipes.Recipe:
    if ":" not in str(name):
        recipe = recipes.of(name)
        if given is not None and recipes.of(given).algorithm is not recipe.algorithm:
            raise InputError(f"this run's algorithm is {name}, and it cannot be replaced by another.")
        return recipe
    if given is not None:
        return recipes.of(given)
    try:
        return recipes.of(name)
    except InputError as error:
        raise InputError(
            f"this run's algorithm, {name}, cannot be imported. {error} In Python, pass the class as "
            "algorithm=. For the command line, put it in a module, and name that in this file."
        ) from None
