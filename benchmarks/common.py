"""What the benchmarks share: subcommands, Markdown tables, and measured child processes.

This module does not import parl_agents, because that import sets variables which a peer would inherit.
"""

import argparse
import contextlib
import csv
import inspect
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import yaml

HERE = Path(__file__).absolute().parent
ROOT = HERE.parent
CLI = [sys.executable, "-m", "parl_agents"]
Settings = dict[str, Any]
Option = tuple[str, dict[str, Any]]


def option(name: str, help: str, **keywords: Any) -> Option:
    """Describe an argument for argparse. Its default gives its type, and a list takes several values."""
    default = keywords.get("default")
    if default:
        is_list = isinstance(default, list)
        help += f" (default: {' '.join(map(str, default)) if is_list else default})"
        inferred = {"nargs": "+", "type": type(default[0])} if is_list else {"type": type(default)}
        keywords = inferred | keywords
    return name, {"help": help, **keywords}


def names_option(name: str, known: Iterable[str], help: str) -> Option:
    """Describe a positional argument that takes any number of the `known` names."""
    names = list(known)

    def checked(given: str) -> str:
        if given not in names:
            raise argparse.ArgumentTypeError(f"{given!r} is unknown. Choose from: {', '.join(names)}.")
        return given

    return option(name, f"{help}. Choose from: {', '.join(names)}", nargs="*", type=checked)


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} has no value. Write KEY=VALUE.")
    return key, yaml.safe_load(value)


class _AddSettings(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, getattr(namespace, self.dest) | dict(values))


SET = option(
    "--set",
    "settings to change in every run",
    dest="changes",
    nargs="+",
    type=_assignment,
    action=_AddSettings,
    default={},
    metavar="KEY=VALUE",
)
SEEDS = option("--seeds", "one run for each", default=[0, 1, 2])


class Commands:
    """A script's subcommands. Each is a function, whose docstring is its help."""

    def __init__(self, description: str | None) -> None:
        self._parser = argparse.ArgumentParser(
            description=description, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        self._commands = self._parser.add_subparsers(metavar="COMMAND", required=True)

    def add(self, *options: Option) -> Callable[[Callable], Callable]:
        """Make the decorated function a subcommand, which is called with these options as keywords."""

        def decorate(function: Callable) -> Callable:
            description = inspect.getdoc(function)
            parser = self._commands.add_parser(
                function.__name__,
                help=description.splitlines()[0],
                description=description,
                formatter_class=argparse.RawDescriptionHelpFormatter,
            )
            for name, keywords in options:
                parser.add_argument(name, **keywords)
            parser.set_defaults(function=function)
            return function

        return decorate

    def run(self) -> None:
        """Run the subcommand that the command line names."""
        arguments = vars(self._parser.parse_args())
        arguments.pop("function")(**arguments)


def print_row(*cells: object) -> None:
    """Print a row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    """Begin a Markdown table."""
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|", flush=True)


def listed(values: Iterable[float], form: str = ",.0f") -> str:
    """Format several figures for one cell of a table."""
    return "; ".join(format(value, form) for value in values)


def read_summary(run: Path) -> dict[str, Any]:
    """Return a run's summary.json, or an empty dict if it has none yet."""
    path = run / "summary.json"
    return json.loads(path.read_text()) if path.exists() else {}


def last_tenth(run: Path, task: str | None = None) -> float:
    """Return the mean of the training episodes that ended in the last tenth of a run, or NaN if none did."""
    start = 0.9 * read_summary(run)["steps"]
    with (run / "episodes.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if int(row["steps"]) >= start and row.get("task") == task]
    return statistics.fmean([float(row["return"]) for row in rows] or [math.nan])


def geometric_mean(ratios: Sequence[float]) -> float:
    """Return the geometric mean, or 0 unless all ratios are positive."""
    return statistics.geometric_mean(ratios) if all(ratio > 0 for ratio in ratios) else 0


def cached(results: Path, measure: Callable[..., dict[str, Any]], **run: Any) -> dict[str, Any]:
    """Return the run's row of the results. If there is none, measure it and add it to the file."""
    for line in results.read_text().splitlines() if results.exists() else []:
        if run.items() <= (row := json.loads(line)).items():
            return row
    row = run | measure(**run)
    results.parent.mkdir(parents=True, exist_ok=True)
    with results.open("a") as file:
        print(json.dumps(row), file=file)
    return row


class Usage(NamedTuple):
    """What a command took, with all the processes that it started."""

    seconds: float
    cpu_seconds: float
    gigabytes: float
    """The peak of the sum of resident sets. Shared libraries count once for each process."""


def run_measured(command: Sequence[Any], **options: Any) -> Usage:
    """Run a command to its end, and raise if it fails. The options are those of `subprocess.Popen`."""
    ended, sizes = threading.Event(), [0]

    def watch_memory(root: psutil.Process) -> None:
        earlier = {root}
        while not ended.wait(0.2):
            with contextlib.suppress(psutil.Error):
                # A new child seems to hold its parent's memory until it execs, so it counts a sample later.
                present = {root, *root.children(recursive=True)}
                lasting, earlier = present & earlier, present
                sizes.append(sum(one.memory_info().rss for one in lasting))

    before, started = os.times(), time.perf_counter()
    with subprocess.Popen(list(map(str, command)), **options) as process:
        threading.Thread(target=watch_memory, args=[psutil.Process(process.pid)], daemon=True).start()
        try:
            status = process.wait()
        finally:
            ended.set()
    seconds, after = time.perf_counter() - started, os.times()
    if status:
        raise subprocess.CalledProcessError(status, process.args)
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return Usage(seconds, cpu_seconds, max(sizes) / 1e9)


def run_side(side: str, python: Any = sys.executable, env: Any = None, **arguments: Any) -> dict[str, Any]:
    """Call a function of sides.py in a new interpreter, and return its result with the peak `gigabytes`.

    `env` holds the environment variables of that process.
    """
    python = Path(shutil.which(python) or python).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        result, log = Path(scratch, "result.json"), Path(scratch, "log")
        command = [python, HERE / "sides.py", side, json.dumps(arguments), result]
        try:
            with log.open("w") as output:
                usage = run_measured(command, stdout=output, stderr=output, cwd=scratch, env=env)
        except subprocess.CalledProcessError:
            raise SystemExit(f"{log.read_text()}\nThe side {side} failed with {arguments}.") from None
        return json.loads(result.read_text()) | {"gigabytes": usage.gigabytes}


def time_shortest_run(env: Any = None) -> Usage:
    """Measure the whole command that trains PPO on CartPole for one update."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [*CLI, "train", "ppo", "CartPole-v1", "--steps", 512]
        return run_measured(command, cwd=scratch, env=env, stdout=subprocess.DEVNULL)
