"""`parl-agents tune`: a search over settings with Optuna, which gives up poor trials early."""

from __future__ import annotations

import json
import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from parl_agents.config import config_file
from parl_agents.config.config import Config, plan
from parl_agents.errors import InputError, TrainingError
from parl_agents.settings.tools import Range, TuneSettings
from parl_agents.storage.files import locked, write_atomic
from parl_agents.tools import extras
from parl_agents.training import api
from parl_agents.training.callbacks import Update

_REPORTS, _EPISODES = 10, 10
_FIRST_SEED = 1000
"""Far from those that people try, so that the result can be judged on seeds that it was not tuned on."""


def tune(settings: dict[str, Any], out: str, space_file: str | None, **given: Any) -> None:
    """`settings` are those of `train` that stay fixed, with the algorithm and the environment."""
    s = TuneSettings.parse(given)
    extras.require("tune")
    folder = Path(out).expanduser().absolute()  # Before the environment can change the working directory.
    config, _ = plan(settings["algorithm"], settings["env"], settings.get("model"), settings)
    settings = {key: value for key, value in config.flat().items() if key in settings}  # As parsed.
    space = _space(config, settings, space_file)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {folder}: {error.strerror}.") from error
    with locked(folder):
        study = _open_study(folder, {"settings": settings, "space": space, "seeds": s.seeds})

        def choose(trial: Any) -> dict[str, Any]:
            """A finished trial gives its own choices again."""
            return {key: _suggest(trial, key, one) for key, one in space.items()}

        def record(*_: Any) -> None:
            if any(trial.value is not None and trial.state.name == "COMPLETE" for trial in study.trials):
                write_atomic(folder / "best.yaml", config_file.dumps(settings | choose(study.best_trial)))

        def objective(trial: Any) -> float:
            print(f"Trial {trial.number}: {json.dumps(chosen := choose(trial))}", flush=True)
            print(f"  return {(score := _score(trial, settings | chosen, config.run.steps, s.seeds)):.2f}")
            return score

        done = sum(trial.state.name in ("COMPLETE", "PRUNED") for trial in study.trials)
        study.optimize(objective, max(0, s.trials - done), callbacks=[record])
        record()
    if not (folder / "best.yaml").exists():
        raise TrainingError("No trial ran to its end.")
    print(f"Best: trial {study.best_trial.number}, return {study.best_value:.2f}, in {folder / 'best.yaml'}")


def _space(config: Config, fixed: Mapping[str, Any], file: str | None) -> dict[str, Any]:
    """Each end of each range, and each choice, is checked before any trial."""
    default = {key: one for key, one in config.recipe.search.items() if key not in fixed}
    if not (space := default if file is None else config_file.read(file)):
        raise InputError("The search space is empty.")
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


def _open_study(folder: Path, question: dict[str, Any]) -> Any:
    import sqlite3  # Some builds of Python lack it, and need it only for this.

    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    # The URL only names the kind of database: SQLAlchemy 2.0 would end a path in it at a question mark.
    path = folder.absolute() / "study.db"
    connection = {"creator": lambda: sqlite3.connect(path, check_same_thread=False)}
    study = optuna.create_study(
        storage=optuna.storages.RDBStorage("sqlite:///study.db", connection),
        study_name="tune",
        direction="maximize",
        pruner=optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=_REPORTS // 3),
        load_if_exists=True,
    )
    question = json.loads(json.dumps(question), parse_constant=str)  # As the database gives it back.
    if study.user_attrs.get("question", question) != question:
        raise InputError(
            f"{folder} holds a search with other settings, seeds or space. Choose another folder."
        )
    study.set_user_attr("question", question)
    study.sampler = optuna.samplers.TPESampler(n_startup_trials=8, seed=len(study.trials))
    return study


def _suggest(trial: Any, key: str, one: Any) -> Any:
    if isinstance(one, list):  # Optuna stores only scalars.
        labels = [json.dumps(choice) for choice in one]
        return one[labels.index(trial.suggest_categorical(key, labels))]
    low, high = (span := Range.parse(one)).ends
    is_whole = all(isinstance(one[end], int) for end in ("low", "high")) and (low, high) != (0, 1)
    return (trial.suggest_int if is_whole else trial.suggest_float)(key, low, high, log=span.log)


def _score(trial: Any, settings: dict[str, Any], steps: int, seeds: int) -> float:
    """The mean return of the final policies. The first seed's learning curve decides on pruning."""
    import optuna

    reported = 0

    def watch(update: Update) -> bool:
        nonlocal reported
        if (
            reported < (mark := _REPORTS * update.steps // steps) < _REPORTS
            and update.metrics["mean_return"] is not None
        ):
            trial.report(update.metrics["mean_return"], reported := mark)
            return trial.should_prune()
        return False

    scores = []
    for number in range(seeds):
        with tempfile.TemporaryDirectory() as scratch:
            own = {"seed": _FIRST_SEED + trial.number * seeds + number, "out": scratch, "quiet": True}
            try:
                run = api.train(**settings | own, callback=None if number else watch)
            except TrainingError as error:
                print(f"  failed: {error}")
                raise optuna.TrialPruned from error
            if run.summary["status"] == "stopped":
                print("  pruned")
                raise optuna.TrialPruned
            scores.append(api.evaluate(scratch, _EPISODES, seed=_FIRST_SEED).mean_learner_return)
    return statistics.fmean(scores)
