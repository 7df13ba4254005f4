"""`parl-agents study`: a run for each algorithm, variant, environment and seed of one file.

The runs' own folders say how far the study has come, so the same command goes on after any kind of end.
"""

from __future__ import annotations

import shlex
import sys
import time
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from parl_agents._files import locked
from parl_agents._runtime import cores
from parl_agents._signals import exit_as_error
from parl_agents.cluster.xparl import check_master
from parl_agents.config.config import Config
from parl_agents.config.study_file import Cell, StudyFile
from parl_agents.config.trust import references
from parl_agents.errors import InputError, TrainingError
from parl_agents.families import memory_check
from parl_agents.settings.base import PRIVATE
from parl_agents.settings.groups import CLUSTER_SETTINGS
from parl_agents.settings.tools import StudySettings
from parl_agents.storage.run_folder import RunFolder, working_directory
from parl_agents.storage.stored_run import StoredRun
from parl_agents.tools.figures import printable
from parl_agents.tools.histories import INCIDENTAL
from parl_agents.tools.study_index import FILE, StudyIndex
from parl_agents.tools.study_sources import digests
from parl_agents.training import executor, start
from parl_agents.training.executor import Result, Task
from parl_agents.training.progress import say
from parl_agents.training.spec import RunSpec

_BYTES_FOR_A_RUN = 1_000_000_000
"""What a process with Paddle needs beside the run's arrays, with some to spare."""


class _Plan(NamedTuple):
    """What is left to do in a cell."""

    tasks: dict[int, Task]
    """By seed."""
    side_by_side: int
    """How many such runs this machine has the cores and the memory for."""
    sources: dict[str, str]
    """The digest of each `module:name` of the user's that the cell names."""


def study(
    file: str, out: str, jobs: Any = None, trust: bool = False, set: Sequence[str] = (), **cluster: Any
) -> None:
    """Train the unfinished runs of the study in `file`. The arguments are the flags of `parl-agents
    study`."""
    jobs, design = StudySettings.parse({"jobs": jobs}).jobs, StudyFile.read(file, set)
    where = design.settings | {key: value for key, value in cluster.items() if value is not None}
    if not where.get("cluster") and any(where.get(key) is not None for key in CLUSTER_SETTINGS[1:]):
        raise InputError("--key, --no-key and --files have no effect without --cluster.")
    if where.get("cluster") and jobs is not None:
        raise InputError("--jobs is for this machine. On a cluster, as many runs go as there are free CPUs.")
    folder = RunFolder.for_new_run(out, "", "")
    if (s := executor.host_settings(where)).cluster:
        check_master(s.cluster, s.cluster_key)
    stored, index = vars(StudyIndex(folder.root)), StudyIndex(folder.root)
    plans = _checked(file, design, folder, index, trust, is_local=not where.get("cluster"))
    _record_sources(file, plans, folder, index)
    # Seed by seed, so that an early report has every cell.
    tasks = {one.tasks[seed]: one.sources for seed in design.seeds for one in plans if seed in one.tasks}
    jobs = min(plan.side_by_side for plan in plans) if jobs is None else jobs

    folder.make()
    with locked(folder.root):
        if vars(StudyIndex(folder.root)) != stored:
            raise InputError(f"Another study has written to {folder.path} meanwhile. Run this one again.")
        index.write()
        for algorithm in design.algorithms:
            if lacking := design.lacking(algorithm):
                say(f"{algorithm} has no setting {', '.join(lacking)}, and runs without it.")
        total = len(plans) * len(design.seeds)
        say(f"Runs in the study: {total}. Ended: {total - len(tasks)}. To train: {len(tasks)}.")
        _train(tasks, where, min(jobs, len(tasks)))
    quoted = shlex.quote(f"./{folder.path}" if str(folder.path).startswith("-") else str(folder.path))
    say(f"Every run has ended. For tables and figures: parl-agents report {quoted} --out {quoted}/report")


def _train(tasks: Mapping[Task, dict[str, str]], where: Mapping[str, Any], jobs: int) -> None:
    """Train each run, whether or not others fail. `tasks` has the digests of the source that each needs."""
    failed = []

    def on_end(task: Task, result: Result) -> None:
        if result.error:
            failed.append(f"\n  {task.folder.path}")
            is_ours = isinstance(result.error, (InputError, TrainingError))
            cause = result.error if is_ours else "".join(traceback.format_exception(result.error))
            print(f"error: {task.folder.path}: {cause}", file=sys.stderr, flush=True)

    def startable() -> Iterator[Task]:
        for task, sources in tasks.items():
            # A new process reads the source anew, while a cluster got it once, at the start.
            now = sources if where.get("cluster") else digests(sources)
            if edited := ", ".join(name for name in sources if now.get(name) != sources[name]):
                on_end(task, Result(error=InputError(f"The source of {edited} was edited during the study.")))
            else:
                yield _startable(task)

    try:
        executor.execute(startable(), on_end, where, processes=jobs, survives_errors=True)
    except KeyboardInterrupt:
        say("To continue the study, run the same command again.")
        raise
    if failed:
        raise TrainingError(
            f"{len(failed)} of {len(tasks)} runs failed. The same command tries them again:{''.join(failed)}"
        )


def _startable(task: Task) -> Task:
    """Set aside the best checkpoint of a run that was killed before it had one to resume from."""
    folder = task.folder
    if folder.checkpoints.exist("best") and not (folder.checkpoints.exist() or folder.read_summary()):
        with folder.claimed():
            (folder.root / "checkpoints").rename(
                folder.root / f"checkpoints-{time.strftime('%Y%m%d-%H%M%S')}"
            )
    return task


def _checked(
    file: str, design: StudyFile, out: RunFolder, index: StudyIndex, trust: bool, is_local: bool
) -> list[_Plan]:
    """Check every cell, and enter it in the `index`. One error names all the cells that cannot run."""
    for algorithm in design.algorithms:
        variants = design.variants_of(algorithm)
        # A study that gets its first variants keeps its runs, as those of the variant that changes nothing.
        if plain := [name for name, changes in variants.items() if not changes]:
            index.rename(algorithm, "", plain[0])
    plans, problems = [], dict[str, list[str]]()
    cwd = working_directory()  # An environment may change it.
    for cell in design.cells():
        entry = index.entry(cell.algorithm, cell.variant, cell.env)
        entry.seeds = design.seeds

        try:
            with warnings.catch_warnings(), exit_as_error():
                warnings.simplefilter("ignore")  # Each run gives its own.
                plans.append(_plan(cell, design.seeds, out.path / entry.folder, cwd, trust, is_local))
        except InputError as error:
            problems.setdefault(str(error), []).append(printable(f"{entry.method} on {cell.env}"))
    if problems:
        lines = [
            f"\n  {cells[0]}{f' (and {len(cells) - 1} more)' if cells[1:] else ''}: {problem}"
            for problem, cells in problems.items()
        ]
        raise InputError(f"{file}: no run was started.{''.join(lines)}")
    return plans


def _plan(cell: Cell, seeds: Sequence[int], group: Path, cwd: Path, trust: bool, is_local: bool) -> _Plan:
    """Check a cell against the runs that it has already, and return those that are left."""
    settings = executor.for_one_cpu(executor.without_cluster(cell.settings))
    given = {key: value for key, value in settings.items() if key != "model"} | {"seed": seeds[0]}
    spec = RunSpec.new(cell.algorithm, cell.env, settings.get("model"), None, trust, given)
    config, flat = spec.config, spec.config.flat()
    for stored in map(StoredRun, (cwd / group).glob("seed-*")):
        if stored.exists():
            _check_unchanged(stored, config)
    tasks, sources = {}, digests(references(flat))
    for seed in seeds:
        if not (run := StoredRun(RunFolder(group / f"seed-{seed}", cwd))).exists():
            names = {"algorithm": cell.algorithm, "env": cell.env, "seed": seed}
            tasks[seed] = Task(run.folder, settings | names, trust)
        elif not run.has_ended:
            changes = {key: flat[key] for key in INCIDENTAL if flat.get(key) != run.settings.get(key)}
            executor.checked_config(run.folder, changes, trust)
            tasks[seed] = Task(run.folder, changes, trust)
    if not tasks:
        return _Plan({}, cores(), sources)
    if is_local:
        memory_check.check_memory(config, spec.environment)
    executor.import_named_modules(config)
    start.rehearse(spec)
    footprint, processes = memory_check.Footprint(config, spec.environment), 1 + config.actors.actors
    needed = footprint.rollouts() + sum(config.recipe.family.memory_needs(footprint).values())
    fitting = memory_check.available() / (needed + processes * _BYTES_FOR_A_RUN)
    return _Plan(tasks, max(1, int(min(cores() / processes, fitting))), sources)


def _record_sources(file: str, plans: Sequence[_Plan], out: RunFolder, index: StudyIndex) -> None:
    """Enter the digests of the user's source in the `index`, unless a run has learned with another source."""
    sources = {name: digest for plan in plans for name, digest in plan.sources.items()}
    edited = [name for name, digest in sources.items() if index.sources.get(name, digest) != digest]
    folders = [path for entry in index.entries for path in (out.root / entry.folder).glob("seed-*")]
    for run in map(StoredRun, folders if edited else []):
        has_learned = run.exists() and (run.has_ended or run.folder.checkpoints.exist())
        if has_learned and (stale := [name for name in edited if name in references(run.settings)]):
            raise InputError(
                f"{file}: no run was started. The source of {', '.join(stale)} was edited after "
                f"{out.path / run.folder.root.relative_to(out.root)} was trained. Restore the old source, "
                "and add the new one under another name. Or choose another --out, or remove the runs of the "
                f"old source. If the edit changes no result, delete that name from `sources` in {FILE}."
            )
    index.sources |= sources


def _check_unchanged(run: StoredRun, config: Config) -> None:
    """Refuse a cell whose stored `run` has other settings than `config`."""
    now, then = config.flat(), run.settings
    if then.get("algorithm") == config.algorithm:
        then = Config.parse(then, config.recipe).flat()  # It gets the settings that its release lacked.
    changes = [
        f"another {key}" if key in PRIVATE else f"{key}={then.get(key)!r}, not {now.get(key)!r}"
        for key in now | then
        if key not in ("seed", *INCIDENTAL) and then.get(key) != now.get(key)
    ]
    if changes:
        raise InputError(
            f"Its runs have {'; '.join(changes)}. Restore the old value, and add the new one as a variant. "
            "Or choose another --out, or remove those runs."
        )
