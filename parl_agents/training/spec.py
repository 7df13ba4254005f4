"""Everything that a run starts from, be it new or resumed."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from parl_agents._references import NOT_IMPORTABLE, comparable, name_of
from parl_agents._signals import exit_as_error
from parl_agents.config import edits, env_counts, policy_mapping, recipes
from parl_agents.config.config import Config, overridden_arguments, part_of
from parl_agents.config.trust import ENV_ARGUMENTS, Trust, names_code
from parl_agents.data.dataset import Dataset
from parl_agents.envs.adapters.tasks import FULL_ACTIONS, are_games
from parl_agents.envs.environment import Stream, env_seeds
from parl_agents.envs.lookup import joined, lent
from parl_agents.envs.spec import NO_ENV, EnvironmentSpec
from parl_agents.errors import InputError
from parl_agents.settings.groups import EnvSettings
from parl_agents.storage import dataset_files
from parl_agents.storage.checkpoints import Checkpoint
from parl_agents.storage.run_folder import RunFolder, working_directory
from parl_agents.storage.stored_run import Folder, StoredRun
from parl_agents.training.planning import check_effects, plan, replan
from parl_agents.training.stats import RunStats
from parl_agents.training.warm_start import WarmStart


class Given(NamedTuple):
    """What the user passed that a config may not be able to name."""

    env: Any = None
    model: Any = None
    scripts: policy_mapping.Scripts = None
    eval_opponent: Any = None


@dataclass(frozen=True)
class RunSpec:
    """A run that is ready to start. Its input has been checked, and nothing has been written yet."""

    config: Config
    environment: Any
    """An `Environment`, or only its spec if the run has none."""
    folder: RunFolder
    given: Given
    dataset: Dataset | None = None
    warm_start: WarmStart | None = None
    """The content of `init_from`, unless there is a checkpoint."""
    checkpoint: Checkpoint | None = None
    """The one from which a resumed run goes on."""

    @staticmethod
    def new(
        algorithm: Any, env: Any, model: Any, out: Folder | None, trust: bool, settings: Mapping[str, Any]
    ) -> RunSpec:
        """Plan a new run. The arguments are those of `train`."""
        cwd = working_directory()  # Planning makes an environment, which may change it.
        recipe, completed = recipes.of(algorithm), _storable(settings)
        data = dataset_files.described(settings.get("dataset"), settings)
        if data is None and (odd := [k for k in dataset_files.DESCRIPTION if settings.get(k) is not None]):
            raise InputError(f"{odd[0]} describes a dataset, and this run has none. Give dataset too.")
        warm_start, data_spaces = None, None
        if (source := settings.get("init_from")) and isinstance(source, (str, os.PathLike)):
            warm_start = WarmStart.read(Path(source).expanduser())
            completed = warm_start.inherited(recipe, model is not None, settings) | completed
            completed |= _inherited_actions(warm_start, env, settings)
        if env is None or (isinstance(env, str) and env == NO_ENV):
            data, data_spaces = recipe.family.read_spaces(recipe, data)
            if odd := [key for key in (*ENV_ARGUMENTS, "wrappers") if settings.get(key)]:
                raise InputError(f"{odd[0]} needs an environment, and this run has none.")
        with exit_as_error():
            config, environment = plan(
                algorithm, NO_ENV if data_spaces else env, model, completed, data_spaces
            )
        recipe.family.check(config, environment)
        dataset = recipe.family.open_dataset(data, config, environment, None)
        check_effects(config, environment, settings)
        folder = RunFolder.for_new_run(out, config.algorithm, config.env, cwd)
        config = dataclasses.replace(config, trust=Trust.of({}, folder.root, trust))
        given = Given(env, model, settings.get("fixed_agents"), settings.get("eval_opponent"))
        return RunSpec(config, environment, folder, given, dataset, warm_start)

    @staticmethod
    def resumed(
        run: StoredRun, algorithm: Any, given: Given, trust: bool, changes: Mapping[str, Any]
    ) -> RunSpec:
        """Plan the rest of a stored run, with `changes` to its settings. The caller holds its lock."""
        folder, config = run.folder, run.config(algorithm, trust)
        given = given._replace(env=joined(given.env))
        checkpoint = run.checkpoint() if folder.checkpoints.exist() else None
        stats, family = RunStats.of(checkpoint), config.recipe.family
        config = replan(config, _storable(changes), stats.steps, stats.seconds, stats.full_mean_return)
        policy_mapping.check_unchanged(config.team, given.scripts)
        config = _trusted(config, given, checkpoint is not None)
        data = config.run.dataset if changes.get("dataset") is None else changes["dataset"]
        data = dataset_files.described(data, dict(config.run))
        if given.env is None and config.env == NO_ENV:
            if checkpoint:
                data_spaces = checkpoint.spaces
            else:
                data, data_spaces = family.read_spaces(config.recipe, data)
            settings = config.environment.model_dump()
            environment = EnvironmentSpec.of_spaces(*data_spaces, critic_only=config.critic_only, **settings)
        else:
            seeds = env_seeds(source_seed(config, stats.steps), Stream.TRAINING, 1)
            config, environment = _with_env(config, lent(given.env, seeds))
        env_counts.check_sharing(environment, config.actors.actors, config.run.eval_every)
        family.check(config, environment)
        warm_start = None
        if checkpoint:
            edits.check_policy(config, checkpoint.state)
            family.check_edits(edits.edited(config, checkpoint.state), folder)
        else:
            folder.check_restart()
            warm_start = WarmStart.read(folder.locate(config.run.init_from)) if config.run.init_from else None
        dataset = family.open_dataset(data, config, environment, checkpoint)
        return RunSpec(config, environment, folder, given, dataset, warm_start, checkpoint)


def source_seed(config: Config, steps: int) -> int:
    """Return the seed of the episodes that begin after `steps`, which differ from a run's first ones."""
    return env_seeds([config.run.seed, steps], Stream.RENEWAL, 1)[0] if steps else config.run.seed


def _storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with the dataset's name in place of its arrays."""
    source = settings.get("dataset")
    return dict(settings) | ({} if source is None else {"dataset": dataset_files.name_of(source)})


def _inherited_actions(source: WarmStart, env: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `env_kwargs` with which Atari games keep the full action set, if the `source` had it."""
    stored = (source.run_settings or {}).get("env_kwargs")
    if not (
        isinstance(stored, dict) and stored.get(FULL_ACTIONS) and env not in (None, NO_ENV) and are_games(env)
    ):
        return {}
    return {"env_kwargs": {FULL_ACTIONS: True} | EnvSettings.parse(part_of(settings, EnvSettings)).env_kwargs}


def _trusted(config: Config, given: Given, has_checkpoint: bool) -> Config:
    """Refuse a resume that needs anything which the user neither trusts nor has passed again.

    The config keeps its doubts about a name that was only replaced, so that it is not sealed.
    """
    passed = {key: name_of(one) for key, one in _by_setting(*given[:3]).items() if one is not None}
    stored = _by_setting(config.env, config.model, config.team.fixed_agents if config.team else None)
    trust = config.trust.without(*ENV_ARGUMENTS) if names_code(given.env) else config.trust
    trust.without(*passed, *(["init_from"] if has_checkpoint else [])).check_all()
    if "model" in passed and comparable(config.model) == NOT_IMPORTABLE:  # The script may have been edited.
        config, stored["model"] = dataclasses.replace(config, model=passed["model"]), passed["model"]
    named_again = [key for key in passed if passed[key] == stored[key]]
    return dataclasses.replace(config, trust=trust.without(*named_again))


def _by_setting(env: Any, model: Any, roles: policy_mapping.Scripts) -> dict[str, Any]:
    scripts = {f"fixed_agents.{name}": role for name, role in (roles or {}).items()}
    return {"env": env, "model": model} | scripts


def _with_env(config: Config, env: Any) -> tuple[Config, EnvironmentSpec]:
    """Make the environment of a resumed run. If `env` has another name, the config takes that."""
    stored = config.environment.env_kwargs
    environment = config.find_env(env, overridden_arguments(env, stored))  # They win, as in `train`.
    if lost := sorted(stored.keys() - environment.settings.env_kwargs.keys()):
        raise InputError(
            f"The env that was passed sets or does not take {', '.join(lost)}, so the run's env_kwargs "
            "would not apply. Pass one that takes them as keywords. For another task, start a new run with "
            "init_from."
        )
    if (name := name_of(env)) in (None, NOT_IMPORTABLE, config.env) or config.env in (NOT_IMPORTABLE, NO_ENV):
        return config, environment
    trust = config.trust.without("env")
    return dataclasses.replace(config, env=name, environment=environment.settings, trust=trust), environment
