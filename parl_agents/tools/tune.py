"""`parl-agents tune`: a hyperparameter search with Optuna, which prunes poor trials."""

from __future__ import annotations

import contextlib
import json
import shutil
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from parl_agents import tools
from parl_agents._files import locked, write_atomic
from parl_agents.config import config_file
from parl_agents.config.config import Config
from parl_agents.errors import InputError, TrainingError
from parl_agents.settings.base import PRIVATE, without_private
from parl_agents.settings.tools import Range, TuneSettings
from parl_agents.storage.run_folder import RunFolder
from parl_agents.training.evaluation import format_return
from parl_agents.training.executor import Result, Task, execute, without_cluster
from parl_agents.training.planning import plan

_REPORTS = 10
_FIRST_SEED = 1000
"""Far from those that people try, so that the result can be judged on seeds that it was not tuned on."""
_EVALUATION: dict[str, Any] = {"episodes": 10, "seed": _FIRST_SEED}


def tune(
    settings: dict[str, Any], out: str, space_file: str | None, trust: bool = False, **given: Any
) -> None:
    """Search for good settings, or continue the search in `out`, and write the best to `out/best.yaml`.

    Args:
        settings: The settings of `train` that stay fixed, including the algorithm and the environment.
        out: The folder of the search.
        space_file: A file with the search space. By default, the space is the recipe's.
        trust: As in `train`.
        **given: `trials` is the total number of trials, and `seeds` the number of runs in each.
    """
    s = TuneSettings.parse(given)
    tools.require("tune")
    folder = Path(out).expanduser().absolute()  # Before the environment can change the working directory.
    where, on_cluster = settings, bool(settings.get("cluster"))
    settings = without_cluster(settings) if on_cluster else settings
    config, _ = plan(settings["algorithm"], settings["env"], settings.get("model"), settings)
    settings = {key: value for key, value in config.flat().items() if key in settings}  # As parsed.
    space = _space(config, settings, space_file)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {folder}: {error.strerror}.") from error
    # The runs of a search on this machine are not kept.
    keeping = contextlib.nullcontext(folder) if on_cluster else tempfile.TemporaryDirectory()
    with locked(folder), keeping as runs_folder:
        study = _open_study(folder, settings, {"space": space, "seeds": s.seeds}, on_cluster)
        search = _Search(study, settings, space, folder, Path(runs_folder))
        left = s.trials - sum(trial.state.name in ("COMPLETE", "PRUNED") for trial in study.trials)
        execute(search.tasks(left, s.seeds, config.run.steps, trust), search.on_end, where, quiet=True)
        search.write_best()
    if not (folder / "best.yaml").exists():
        raise TrainingError(
            "No trial ran to its end. Look at the trials' errors above, or narrow the search space."
        )
    best = format_return(study.best_value)
    print(f"Best: trial {study.best_trial.number}, return {best}, in {folder / 'best.yaml'}")


class _Trial:
    """The runs of one trial, a run for each seed. The learning curve of the first decides on pruning."""

    def __init__(self, trial: Any, seeds: int, steps: int) -> None:
        self.optuna, self._steps, self._reported = trial, steps, 0
        self.seeds, self.under_way = seeds, 0
        self.scores: list[float] = []
        self.why_given_up = ""

    def prune_if_poor(self, steps: int, mean_return: float | None) -> bool:
        """Report the first run's return at each tenth of its steps, and tell whether to stop it."""
        mark = _REPORTS * steps // self._steps
        if self._reported < mark < _REPORTS and mean_return is not None and not self.why_given_up:
            self._reported = mark
            self.optuna.report(mean_return, mark)
            if self.optuna.should_prune():
                self.why_given_up = "pruned"
        return self.is_given_up()

    def is_given_up(self, *_: Any) -> bool:
        """Tell whether the trial was pruned, or one of its runs has failed."""
        return bool(self.why_given_up)


class _Search:
    """Turns Optuna's trials into the executor's tasks, and tells Optuna their results.

    `best.yaml` goes into `folder`, and the runs into `runs_folder`. They are kept if that is the same.
    """

    def __init__(
        self, study: Any, settings: dict[str, Any], space: dict[str, Any], folder: Path, runs_folder: Path
    ) -> None:
        self._study, self._settings, self._space = study, settings, space
        self._folder, self._runs_folder = folder, runs_folder
        self._trial_of: dict[Task, _Trial] = {}

    def tasks(self, trials: int, seeds: int, steps: int, trust: bool) -> Iterator[Task]:
        """Yield the runs of so many new trials. Each trial's settings are chosen as late as possible."""
        for _ in range(trials):
            trial = _Trial(self._study.ask(), seeds, steps)
            number, chosen = trial.optuna.number, self._choose(trial.optuna)
            shown = {
                key: f"choice {self._space[key].index(one) + 1}" if key in PRIVATE else one
                for key, one in chosen.items()
            }
            print(f"Trial {number}: {json.dumps(shown)}", flush=True)
            first = _FIRST_SEED + number * seeds
            for seed in range(first, first + seeds):
                if trial.is_given_up():
                    break
                settings: dict[str, Any] = self._settings | chosen | {"seed": seed}
                out = self._runs_folder / f"trial-{number}" / f"seed-{seed}"
                folder = RunFolder.for_new_run(out, settings["algorithm"], settings["env"])
                should_stop = trial.prune_if_poor if seed == first else trial.is_given_up
                task = Task(folder, settings, trust, _EVALUATION, should_stop)
                self._trial_of[task] = trial
                trial.under_way += 1
                yield task

    def on_end(self, task: Task, result: Result) -> None:
        """Take a run's result. After a trial's last one, its score is the mean over its final policies."""
        from optuna.trial import TrialState

        if self._runs_folder != self._folder:
            shutil.rmtree(task.folder.root, ignore_errors=True)
        trial = self._trial_of.pop(task)
        trial.under_way -= 1
        if result.error:
            trial.why_given_up = f"failed: {result.error}"
        elif result.score is not None:
            trial.scores.append(result.score)
        if trial.is_given_up() and not trial.under_way:
            self._study.tell(trial.optuna, state=TrialState.PRUNED)
            print(f"  trial {trial.optuna.number}: {trial.why_given_up}", flush=True)
        elif len(trial.scores) == trial.seeds:
            score = statistics.fmean(trial.scores)
            self._study.tell(trial.optuna, score)
            print(f"  trial {trial.optuna.number}: return {format_return(score)}", flush=True)
            self.write_best()

    def write_best(self) -> None:
        """Write the best trial's settings as a config, if a trial has run to its end."""
        if any(trial.value is not None and trial.state.name == "COMPLETE" for trial in self._study.trials):
            best = config_file.dumps(self._settings | self._choose(self._study.best_trial))
            write_atomic(self._folder / "best.yaml", best, private=True)

    def _choose(self, trial: Any) -> dict[str, Any]:
        """Draw a trial's settings. A finished trial gives its own again."""
        return {key: _suggest(trial, key, one) for key, one in self._space.items()}


def _space(config: Config, fixed: Mapping[str, Any], file: str | None) -> dict[str, Any]:
    """Return the search space, after checking each end of each range and each value of each list."""
    default = {key: one for key, one in config.recipe.search.items() if key not in fixed}
    if not (space := default if file is None else config_file.read(file)):
        raise InputError(
            "The search space is empty. Give --space a file with settings to search, or fix fewer settings "
            "with --set."
        )
    for key, one in space.items():
        try:
            if key in fixed or key in ("seed", "steps"):
                raise InputError("it is fixed for this search.")
            if not one or not isinstance(one, (list, dict)):
                raise InputError("expected a list of choices, or {low: ..., high: ..., log: true}.")
            for value in one if isinstance(one, list) else Range.parse(one).ends:
                Config.parse(config.flat() | {key: value}, config.recipe)
        except InputError as error:
            raise InputError(f"{file or 'The search space'}: {key}: {error}") from None
    return space


def _open_study(folder: Path, settings: dict[str, Any], question: dict[str, Any], is_parallel: bool) -> Any:
    import sqlite3  # Some builds of Python lack it, and need it only for this.

    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    # The URL only names the kind of database: SQLAlchemy 2.0 would end a path in it at a question mark.
    path = folder.absolute() / "study.db"
    path.touch(0o600)  # A search over env_kwargs has their values in it.
    connection = {"creator": lambda: sqlite3.connect(path, check_same_thread=False)}
    study = optuna.create_study(
        storage=optuna.storages.RDBStorage("sqlite:///study.db", connection),
        study_name="tune",
        direction="maximize",
        pruner=optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=_REPORTS // 3),
        load_if_exists=True,
    )
    question = question | {"settings": without_private(settings)}
    question = json.loads(json.dumps(question), parse_constant=str)  # As the database gives it back.
    earlier, now = (
        one | {"settings": without_cluster(without_private(one["settings"]))}
        for one in (study.user_attrs.get("question", question), question)
    )
    # Fixed settings that may hold a secret are not in the database, so the best trial's config tells them.
    best = config_file.read(folder / "best.yaml") if (folder / "best.yaml").exists() else settings
    fixed = [key for key in PRIVATE if key not in question["space"]]
    if earlier != now or any(best.get(key) != settings.get(key) for key in fixed):
        raise InputError(
            f"{folder} holds a search with other settings, seeds or space. Choose another folder."
        )
    study.set_user_attr("question", question)
    for trial in study.get_trials(states=[optuna.trial.TrialState.RUNNING]):  # An interruption left them.
        study.tell(trial.number, state=optuna.trial.TrialState.FAIL)
    study.sampler = optuna.samplers.TPESampler(
        n_startup_trials=8, seed=len(study.trials), constant_liar=is_parallel
    )
    return study


def _suggest(trial: Any, key: str, one: Any) -> Any:
    if isinstance(one, list):  # Optuna stores only scalars.
        labels = [json.dumps(choice) for choice in one]
        return one[labels.index(trial.suggest_categorical(key, labels))]
    low, high = (span := Range.parse(one)).ends
    is_whole = all(isinstance(one[end], int) for end in ("low", "high")) and (low, high) != (0, 1)
    return (trial.suggest_int if is_whole else trial.suggest_float)(key, low, high, log=span.log)
