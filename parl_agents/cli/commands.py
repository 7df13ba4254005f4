"""What each command does with its arguments. Each imports what it needs, so `--help` is instant."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import parl_agents
from parl_agents.errors import InputError

NOT_SETTINGS = {"out", "quiet", "callback", "trust"}
"""These are arguments of `train`, but not settings."""
_NAMING_FLAGS = ("algorithm", "env", "model", "init_from", "dataset")
SETTING_FLAGS = ("steps", "minutes", "until_return", "preset", "seed", "actors")
_CLUSTER_FLAGS = ("cluster", "cluster_key", "cluster_files")


def tool(module: str, function: str) -> Callable[[argparse.Namespace], None]:
    """Return a command that passes its arguments as keywords to `function` of `parl_agents.module`."""

    def call(arguments: argparse.Namespace) -> None:
        given = {key: value for key, value in vars(arguments).items() if key != "command"}
        getattr(importlib.import_module(f"parl_agents.{module}"), function)(**given)

    return call


def train(arguments: argparse.Namespace) -> None:
    """Run `parl-agents train`."""
    with _new_settings(arguments) as settings:
        if arguments.seeds is None:
            parl_agents.train(**settings, out=arguments.out, trust=arguments.trust)
            return
        from parl_agents.tools import seed_group

        if arguments.seed is not None:
            raise InputError("Give --seed for one run or --seeds for several, not both.")
        seed_group.train(settings, arguments.seeds.split(","), arguments.out, arguments.trust)


@contextlib.contextmanager
def _new_settings(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield the settings of a new run. An error about one from the config file then names the file."""
    from parl_agents.config import config_file
    from parl_agents.storage import migrations
    from parl_agents.storage.run_folder import RunFolder
    from parl_agents.storage.stored_run import StoredRun

    from_file, is_of_run = {}, False
    if arguments.config:
        file = Path(arguments.config).absolute()
        folder = RunFolder(file.parent)
        is_of_run = file == folder.config and (folder.checkpoints.exist() or folder.metrics.exists())
        from_file = (
            StoredRun(folder).settings
            if is_of_run
            else migrations.settings(config_file.read(arguments.config))
        )
    settings = merged_settings(arguments, from_file, *_NAMING_FLAGS)
    if is_of_run:
        _check_trust(arguments, folder.root, from_file, settings)
    if settings.get("dataset"):
        settings["env"] = settings.get("env") or "none"
    if not (settings.get("algorithm") and settings.get("env")):
        lacking = "environment" if settings.get("algorithm") else "algorithm"
        raise InputError(
            f"No {lacking} was given. A run needs ALGO and ENV, on the command line or in the config, "
            "as in `parl-agents train ppo CartPole-v1`."
        )
    try:
        yield settings
    except InputError as error:
        words = set(re.findall(r"\w+", str(error)))
        if any(key in words and settings.get(key) == value for key, value in from_file.items()):
            raise InputError(f"{arguments.config}: {error}") from None
        raise


def _check_trust(
    arguments: argparse.Namespace, folder: Path, from_file: dict[str, Any], settings: dict[str, Any]
) -> None:
    """A config in a run's `folder` is as trusted as that run. Any other is the user's own, like a script."""
    from parl_agents.config.trust import ENV_ARGUMENTS, Trust, names_code

    given = merged_settings(arguments, {}, *_NAMING_FLAGS)
    # `--set env_kwargs.KEY=VALUE` gives one entry anew, and the others still come from the file.
    anew = [key for key in given if given[key] == settings[key]]
    anew += [f"{key}.{entry}" for key in given if isinstance(given[key], dict) for entry in given[key]]
    anew += ENV_ARGUMENTS * names_code(given.get("env"))
    Trust.of(from_file, folder, arguments.trust).without(*anew).check_all()


def resume(arguments: argparse.Namespace) -> None:
    """Run `parl-agents resume`."""
    from parl_agents.storage.stored_run import StoredRun
    from parl_agents.tools import seed_group, study_index

    settings, run = merged_settings(arguments, {}, "dataset"), StoredRun(arguments.dir)
    if (run.folder.root / study_index.FILE).exists():
        raise InputError(
            f"{arguments.dir} holds a study. To continue it, run its `parl-agents study` command again."
        )
    for key in sorted(settings.keys() & {"algorithm", "env", "model", "fixed_agents", "run"}):
        if not run.exists() or settings[key] != run.settings.get(key, ...):
            raise InputError(f"{key} cannot change within a run. Start a new one with `train --init-from`.")
    if seed_group.is_group(arguments.dir):
        seed_group.resume(arguments.dir, settings, arguments.trust)
    else:
        parl_agents.resume(arguments.dir, trust=arguments.trust, **settings)


def merged_settings(arguments: argparse.Namespace, from_file: dict[str, Any], *flags: str) -> dict[str, Any]:
    """Merge the settings: flags override `--set`, which overrides the file."""
    from parl_agents.config import config_file

    settings = config_file.with_assignments(from_file, arguments.set)
    if misplaced := sorted(settings.keys() & NOT_SETTINGS):
        raise InputError(f"Unknown setting {misplaced[0]!r}.")
    given = {name: getattr(arguments, name, None) for name in (*flags, *SETTING_FLAGS, *_CLUSTER_FLAGS)}
    return settings | {name: value for name, value in given.items() if value is not None}


def recipes(arguments: argparse.Namespace) -> None:
    """Run `parl-agents recipes`."""
    from parl_agents.config import config_file, recipes

    if arguments.env:
        from parl_agents.training.planning import plan

        preset = {"preset": arguments.preset} if arguments.preset else {}
        print(config_file.dumps(plan(arguments.algorithm, arguments.env, None, preset)[0].flat()), end="")
    elif arguments.preset:
        raise InputError("--preset needs ALGO and ENV, as a preset's settings depend on both.")
    elif arguments.algorithm:
        print(config_file.dumps(recipes.of(arguments.algorithm).sections), end="")
    else:
        for algorithm in recipes.algorithms():
            print(f"{algorithm:<10} {', '.join(recipes.of(algorithm).sections)}")


def tune(arguments: argparse.Namespace) -> None:
    """Run `parl-agents tune`."""
    from parl_agents.tools.tune import tune as search

    with _new_settings(arguments) as settings:
        if settings["env"] == "none":
            raise InputError(
                "tune scores each trial by playing episodes, so it needs ENV as well as a dataset."
            )
        settings.pop("seed", None)
        counts = {"trials": arguments.trials, "seeds": arguments.runs}
        search(settings, arguments.out, arguments.space, arguments.trust, **counts)
