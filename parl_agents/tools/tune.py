"""`parl-agents tune`: a search over settings with Optuna, which gives up poor trials early."""

from __future__ import annotations

import json
import statistics
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from parl_agents import _text
from parl_agents.config import config_file
from parl_agents.config.config import Config, plan
from parl_agents.errors import InputError, TrainingError
from parl_agents.settings.base import PRIVATE, without_private
from parl_agents.settings.tools import Range, TuneSettings
from parl_agents.storage.files import locked, write_atomic
from parl_agents.storage.run_folder import RunFolder
from parl_agents.tools import cluster_runs, extras
from parl_agents.training import api
from parl_agents.training.callbacks import Update

_REPORTS = 10
_FIRST_SEED = 1000
"""Far from those that people try, so that the result can be judged on seeds that it was not tuned on."""
_EVALUATION: dict[str, Any] = {"episodes": 10, "seed": _FIRST_SEED}


def tune(
    settings: dict[str, Any], out: str, space_file: str | None, trust: bool = False, **given: Any
) -> None:
    """`settings` are those of `train` that stay fixed, with the algorithm and the environment."""
    s = TuneSettings.parse(given)
    extras.require("tune")
    folder = Path(out).expanduser().absolute()  # Before the environment can change the working directory.
    where = settings if settings.get("cluster") else None
    settings = cluster_runs.own_settings(settings) if where else settings
    config, _ = plan(settings["algorithm"], settings["env"], settings.get("model"), settings)
    settings = {key: value for key, value in config.flat().items() if key in settings}  # As parsed.
    space = _space(config, settings, space_file)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {folder}: {error.strerror}.") from error
    with locked(folder):
        study = _open_study(folder, settings, {"space": space, "seeds": s.seeds}, bool(where))

        def choose(trial: Any) -> dict[str, Any]:
            """A finished trial gives its own choices again."""
            return {key: _suggest(trial, key, one) for key, one in space.items()}

        def record(*_: Any) -> None:
            if any(trial.value is not None and trial.state.name == "COMPLETE" for trial in study.trials):
                best = config_file.dumps(settings | choose(study.best_trial))
                write_atomic(folder / "best.yaml", best, private=True)

        def begin(trial: Any) -> list[dict[str, Any]]:
            """The settings of each of its runs."""
            chosen = choose(trial)
            shown = {
                key: f"choice {space[key].index(one) + 1}" if key in PRIVATE else one
                for key, one in chosen.items()
            }
            print(f"Trial {trial.number}: {json.dumps(shown)}", flush=True)
            first = _FIRST_SEED + trial.number * s.seeds
            return [settings | chosen | {"seed": first + number} for number in range(s.seeds)]

        def objective(trial: Any) -> float:
            print(f"  return {_text.score(score := _score(trial, begin(trial), config.run.steps, trust))}")
            return score

        left = max(0, s.trials - sum(trial.state.name in ("COMPLETE", "PRUNED") for trial in study.trials))
        if where and left:
            example = cluster_runs.RemoteRun(RunFolder(folder / "trial"), settings)
            with cluster_runs.ClusterRuns(where, example) as cluster:
                _side_by_side(cluster, study, left, begin, record, folder, config.run.steps, trust)
        else:
            study.optimize(objective, left, callbacks=[record])
        record()
    if not (folder / "best.yaml").exists():
        raise TrainingError("No trial ran to its end.")
    best = _text.score(study.best_value)
    print(f"Best: trial {study.best_trial.number}, return {best}, in {folder / 'best.yaml'}")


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
        one | {"settings": cluster_runs.own_settings(without_private(one["settings"]))}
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


def _pruner(trial: Any, total: int) -> Callable[[int, float | None], bool]:
    """Takes the steps and the mean return after each update, and says whether to give the trial up."""
    reported = 0

    def is_poor(steps: int, mean_return: float | None) -> bool:
        nonlocal reported
        if reported < (mark := _REPORTS * steps // total) < _REPORTS and mean_return is not None:
            trial.report(mean_return, reported := mark)
            return trial.should_prune()
        return False

    return is_poor


def _score(trial: Any, runs: list[dict[str, Any]], steps: int, trust: bool) -> float:
    """The mean return of the final policies. The first seed's learning curve decides on pruning."""
    import optuna

    is_poor, scores = _pruner(trial, steps), list[float]()

    def watch(update: Update) -> bool:
        return not scores and is_poor(update.steps, update.metrics["mean_return"])

    for settings in runs:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                run = api.train(**settings, out=scratch, quiet=True, callback=watch, trust=trust)
            except TrainingError as error:
                print(f"  failed: {error}")
                raise optuna.TrialPruned from error
            if run.summary["status"] == "stopped":
                print("  pruned")
                raise optuna.TrialPruned
            scores.append(api.evaluate(scratch, trust=trust, **_EVALUATION).mean_learner_return)
    return statistics.fmean(scores)


def _side_by_side(
    cluster: cluster_runs.ClusterRuns,
    study: Any,
    count: int,
    begin: Callable[[Any], list[dict[str, Any]]],
    record: Callable[[], None],
    folder: Path,
    steps: int,
    trust: bool,
) -> None:
    """As `_score`, for `count` trials. A new one begins whenever no run waits for a CPU."""
    from optuna.trial import TrialState

    trials: dict[cluster_runs.RemoteRun, tuple[Any, list[cluster_runs.RemoteRun], Callable[..., bool]]] = {}

    def add() -> None:
        trial = study.ask()
        runs = []
        for one in begin(trial):
            out = folder / f"trial-{trial.number}" / f"seed-{one['seed']}"
            own = RunFolder.for_new_run(out, one["algorithm"], one["env"])
            runs.append(cluster_runs.RemoteRun(own, one, _EVALUATION, trust))
        trials.update(dict.fromkeys(runs, (trial, runs, _pruner(trial, steps))))
        for run in runs:
            cluster.start(run)

    add()
    count -= 1
    for run in cluster.news():
        trial, runs, is_poor = trials[run]
        if isinstance(run.error, InputError):
            raise run.error
        if run.error or (run is runs[0] and any(is_poor(*point) for point in run.report.curve)):
            for one in runs:
                one.order = "stop"
        if all(one.report.has_ended for one in runs):
            if run.order == "go":
                study.tell(trial, score := statistics.fmean(one.report.score or 0.0 for one in runs))
                print(f"Trial {trial.number}: return {_text.score(score)}", flush=True)
            else:
                study.tell(trial, state=TrialState.PRUNED)
                why = next((f"failed: {one.error}" for one in runs if one.error), "pruned")
                print(f"Trial {trial.number}: {why}", flush=True)
            record()
        if count and not cluster.is_full:
            add()
            count -= 1
