"""Data-parallel learning, in network namespaces of this machine. It needs root.

python benchmarks/data_parallel.py ports speed steps faults
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from cluster import finished
from namespaces import CLI, OWN_MODULES, Cluster, Network, Training, network, wait_for
from stalling import Stalling

PONG = ("ppo", "PongNoFrameskip-v4")
PARALLEL = ("--set", "data_parallel=true")
ALONE, TWO = ("--actors", 0), (*PARALLEL, "--actors", 2)


def on_cores(net: Network, cores: list[int], *arguments: object) -> Training:
    host = net.add_host()
    pin = {"preexec_fn": lambda: os.sched_setaffinity(0, cores)}
    return Training(host, host.home / "run", *PONG, *arguments, **pin, **OWN_MODULES)


def ports(net: Network, options: argparse.Namespace) -> None:
    """The TCP ports on which a run with two workers on one machine ever listens."""
    host, found = net.add_host(), set()
    run = Training(host, host.home / "run", "ppo", "CartPole-v1", *TWO, "--steps", 10_000, **OWN_MODULES)
    while run.process.poll() is None:
        found.update(host.listening())
        time.sleep(0.1)
    print(f"{len(found)} listening ports in {finished(run)['updates']} updates: {sorted(found)}", flush=True)


def speed(net: Network, options: argparse.Namespace) -> None:
    """Two workers on two cores, against one learner on one. Two separate runs show what the cores allow."""
    first, second = sorted(os.sched_getaffinity(0))[:2]
    cases = {
        "one learner": [([first], ALONE)],
        "two workers": [([first, second], TWO)],
        "two separate runs": [([first], ALONE), ([second], ALONE)],
    }
    rates: dict[str, list[float]] = {name: [] for name in cases}
    for name in [*cases] * options.rounds:
        runs = [
            on_cores(net, cores, *flags, "--steps", len(cores) * options.steps)
            for cores, flags in cases[name]
        ]
        rates[name].append(sum(finished(run)["steps_per_second"] for run in runs))
        print(f"{name}: {rates[name][-1]:,.0f} steps/s", flush=True)
    for name, found in rates.items():
        ratio = statistics.median(found) / statistics.median(rates["one learner"])
        print(f"{name}: a median of {statistics.median(found):,.0f} steps/s, {ratio:.2f} times", flush=True)


def steps(net: Network, options: argparse.Namespace) -> None:
    """Until Pong is solved. The runs stay in `--out`, and go on from there if this is called again."""
    for seed, workers in itertools.product(options.seeds, options.workers):
        out = options.out.absolute() / f"workers-{workers}-seed-{seed}"
        flags = (*PARALLEL, "--actors", workers) if workers > 1 else ALONE
        begin = ("train", *PONG, *flags, "--seed", seed, "--until-return", 18, "--out", out)
        if summary(out).get("status") not in ("reached_return", "finished"):
            command = ("resume", out) if (out / "config.yaml").exists() else begin
            if subprocess.Popen([*CLI, *map(str, command)], stdout=sys.stderr).wait():  # It saves on Ctrl-C.
                raise SystemExit(f"The run in {out} failed.")
        print("{}: {status} at {steps:,} steps".format(out.name, **summary(out)), flush=True)


def summary(out: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if (path := out / "summary.json").exists() else {}


def faults(net: Network, options: argparse.Namespace) -> None:
    """Each strikes within an update, while the other worker waits for the gradient."""
    cluster = Cluster(net, 1, 1)
    settings = ("num_envs=2", "rollout_steps=8", "env_kwargs.seconds=0.1", "log_seconds=0.1")
    flags = (*TWO, *(f"--set={one}" for one in settings))
    run, victim = cluster.train("stalling:Stalling", "waiting:Waiting", *flags), cluster.workers[0]
    strikes = {
        "killed": lambda: victim.actors()[0].kill(),
        "frozen": lambda: victim.actors()[0].suspend(),
        "cut off": lambda: net.cut(victim),
    }
    print("| a worker is | until learning goes on, s |\n|---|---|", flush=True)
    for fault, strike in strikes.items():
        run.wait_until(actors=2)
        run.wait_until(actors=2)
        (bait := victim.home / Stalling.BAIT).touch()
        wait_for(lambda bait=bait: not bait.exists())
        dropped, started = run.metrics()[-1]["dropped_rollouts"], time.monotonic()
        strike()
        wait_for(lambda dropped=dropped: run.metrics()[-1]["dropped_rollouts"] > dropped)
        print(f"| {fault} | {time.monotonic() - started:.0f} |", flush=True)
    print(run.errors, file=sys.stderr)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (ports, speed, steps, faults)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--steps", type=int, default=30_000, help="for each core, in speed")
    parser.add_argument("--rounds", type=int, default=3, help="of speed")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1], help="of steps")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 8], help="of steps")
    parser.add_argument("--out", type=Path, default=Path("runs/data-parallel"), help="for the runs of steps")
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder, network(Path(folder)) as net:
            parts[name](net, options)
