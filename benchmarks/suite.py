"""Trains the general recipe on tasks whose names are hidden, and prints each one's share of its reference.

    python benchmarks/suite.py ppo small --seeds 0 1 2
    python benchmarks/suite.py sac mujoco --seeds 0 1 --set steps=300000
    python benchmarks/suite.py td3 Pendulum --set steps=20000 --units own shifted large small
    python benchmarks/suite.py ppo small --seeds 0 --sb3 benchmarks/.peer/bin/python

A share is how far the final greedy policy gets on the way from random play to the reference. Tune on seeds
from 100. Each --set is one variant. A run that is in --results is not trained again, so after a change to
the code name another file. --sb3 gives Stable-Baselines3's PPO the CPU time that each of our runs took.
"""

import argparse
import functools
import itertools
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from suite_tasks import GROUPS, TASKS, UNITS, Anonymous, random_play

import parl_agents as pa


def peer(python: str, task: str, seed: int, seconds: float) -> dict[str, Any]:
    command = [python, Path(__file__).with_name("peer_sb3_suite.py"), task, str(seed), str(seconds)]
    steps, score = subprocess.check_output(command, text=True).split()[-2:]
    return {"steps": int(steps), "score": float(score)}


def measure(algorithm: str, task: str, units: str, settings: dict[str, Any], seed: int) -> dict[str, Any]:
    """`curve` has the mean training return of each fifth of the run."""
    env, factor = functools.partial(Anonymous, task, units), UNITS[units][2]
    settings = {"steps": TASKS[task].steps, "actors": 0} | settings
    with tempfile.TemporaryDirectory() as out:
        started = time.process_time()
        pa.train(algorithm, env, seed=seed, out=out, quiet=True, **settings)
        seconds = time.process_time() - started
        score = pa.evaluate(out, TASKS[task].episodes, env=env).mean_return / factor
        episodes = np.loadtxt(Path(out, "episodes.csv"), delimiter=",", skiprows=1, usecols=(0, 2), ndmin=2)
    fifths = np.minimum(5 * episodes[:, 0] // settings["steps"], 4)
    curve = [round(episodes[fifths == k, 1].mean() / factor, 2) for k in np.unique(fifths)]
    return {"score": score, "random": random_play(task), "cpu_seconds": round(seconds, 1), "curve": curve}


def result(results: Path, measure: Callable[..., dict[str, Any]], **run: Any) -> dict[str, Any]:
    """From the file, or else measured and added to it."""
    rows = map(json.loads, results.read_text().splitlines() if results.exists() else [])
    if row := next((row for row in rows if run.items() <= row.items()), None):
        return row
    row = run | measure(**run)
    with results.open("a") as file:
        print(json.dumps(row), file=file)
    return row


def report(
    results: Path, algorithm: str, tasks: list[str], seeds: list[int], sb3: str | None, **variant: Any
) -> None:
    print(f"\n{algorithm}, {variant}\n")
    print("| task | each seed | mean | share | CPU seconds | SB3 |\n|---|---|---|---|---|---|")
    shares = []
    for task in tasks:
        rows = [result(results, measure, algorithm=algorithm, task=task, **variant, seed=s) for s in seeds]
        peers = [
            result(
                results, functools.partial(peer, sb3), task=task, seed=one["seed"], seconds=one["cpu_seconds"]
            )
            for one in rows
            if sb3
        ]
        mean, seconds = (statistics.fmean(row[key] for row in rows) for key in ("score", "cpu_seconds"))
        shares.append((mean - rows[0]["random"]) / (TASKS[task].reference - rows[0]["random"]))
        each, theirs = ("; ".join(f"{row['score']:.4g}" for row in side) for side in (rows, peers))
        print(f"| {task} | {each} | {mean:.4g} | {shares[-1]:.2f} | {seconds:.0f} | {theirs} |", flush=True)
    print(f"| mean | | | {statistics.fmean(shares):.2f} | | |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("algorithm")
    parser.add_argument("tasks", nargs="+", choices=[*GROUPS, *TASKS], metavar="task")
    parser.add_argument("--seeds", nargs="+", type=int, default=[100])
    parser.add_argument("--set", nargs="*", action="append", metavar="KEY=VALUE")
    parser.add_argument("--units", nargs="+", choices=UNITS, default=["own"])
    parser.add_argument("--results", type=Path, default=Path("runs/suite.jsonl"))
    parser.add_argument("--sb3", metavar="PYTHON", help="one that has Stable-Baselines3 and the tasks")
    given = parser.parse_args()
    given.results.parent.mkdir(parents=True, exist_ok=True)
    chosen = [task for name in given.tasks for task in GROUPS.get(name, [name])]
    for pairs, units in itertools.product(given.set or [[]], given.units):
        settings = {key: yaml.safe_load(value) for key, value in (pair.split("=", 1) for pair in pairs)}
        report(given.results, given.algorithm, chosen, given.seeds, given.sb3, units=units, settings=settings)
