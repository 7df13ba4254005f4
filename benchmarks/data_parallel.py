"""Data-parallel learning, in network namespaces of this machine. It needs root.

python benchmarks/data_parallel.py speed steps projection faults
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from cluster import finished
from namespaces import OWN_MODULES, Cluster, Network, Training, network, wait_for
from stalling import Stalling

import parl_agents as pa
from parl_agents.config.config import plan

PONG = ("ppo", "PongNoFrameskip-v4")
PARALLEL = ("--set", "data_parallel=true")


def on_one_host(net: Network, cores: int, *arguments: object) -> Training:
    allowed, host = sorted(os.sched_getaffinity(0))[:cores], net.add_host()
    pin = {"preexec_fn": lambda: os.sched_setaffinity(0, allowed)}
    return Training(host, host.home / "run", *PONG, *arguments, **pin, **OWN_MODULES)


def speed(net: Network, options: argparse.Namespace) -> None:
    """Two members on two cores, against one learner on one."""
    rates: dict[int, list[float]] = {1: [], 2: []}
    for cores in (1, 2) * options.rounds:
        flags = (*PARALLEL, "--actors", 2) if cores == 2 else ("--actors", 0)
        run = on_one_host(net, cores, *flags, "--steps", cores * options.steps)
        rates[cores].append(finished(run)["steps_per_second"])
        print(f"{cores} cores: {rates[cores][-1]:,.0f} steps/s", flush=True)
    print(f"ratio of the medians: {statistics.median(rates[2]) / statistics.median(rates[1]):.2f}")


def steps(net: Network, options: argparse.Namespace) -> None:
    """Until Pong is solved, by one learner and by eight members."""
    for members, flags in {1: ("--actors", 0), 8: (*PARALLEL, "--actors", 8)}.items():
        finished(run := on_one_host(net, 8, *flags, "--until-return", 18, "--minutes", options.minutes))
        print(f"{members} members: {run.summary()['status']} at {run.summary()['steps']:,} steps", flush=True)


def projection(net: Network, options: argparse.Namespace) -> None:
    """From one learner's CPU time and the bytes of a ring all-reduce, with no delay and no straggler."""
    marks = []
    with tempfile.TemporaryDirectory() as out:
        note = lambda update: marks.append((time.process_time(), update.steps))  # noqa: E731
        run = pa.train(*PONG, actors=0, steps=options.steps, callback=note, out=out, quiet=True)
    seconds = (marks[-1][0] - marks[1][0]) / (marks[-1][1] - marks[1][1])
    size = sum(array.nbytes for array in run.agent.alg.get_weights().values())
    print(f"One learner: {1 / seconds:,.0f} steps for each CPU second. A gradient has {size:,} bytes.")
    print("| hosts | Gbit/s | steps/s | times one learner's |\n|---|---|---|---|")
    for hosts in (8, 64):
        config = plan(*PONG, None, {"data_parallel": True, "actors": hosts})[0]
        batch = config.actors.num_envs * config.actors.rollout_steps
        gradients = config.learner.epochs * math.ceil(batch / config.learner.minibatch_size)
        sent = size * (gradients * 2 * (hosts - 1) / hosts + 3)  # And the weights with Adam's two moments.
        for gigabits in (1, 10):
            rate = batch / (seconds * batch / hosts + 8 * sent / (gigabits * 1e9))
            print(f"| {hosts} | {gigabits} | {rate:,.0f} | {rate * seconds:.1f} |")


def faults(net: Network, options: argparse.Namespace) -> None:
    """Each strikes within an update, while the other member waits for the gradient."""
    cluster = Cluster(net, 1, 1)
    settings = ("num_envs=2", "rollout_steps=8", "env_kwargs.seconds=0.1", "log_seconds=0.1")
    flags = (*PARALLEL, "--actors", 2, *(f"--set={one}" for one in settings))
    run, victim = cluster.train("stalling:Stalling", "waiting:Waiting", *flags), cluster.workers[0]
    strikes = {
        "killed": lambda: victim.actors()[0].kill(),
        "frozen": lambda: victim.actors()[0].suspend(),
        "cut off": lambda: net.cut(victim),
    }
    print("| a member is | until learning goes on, s |\n|---|---|", flush=True)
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
    parts = {part.__name__: part for part in (speed, steps, projection, faults)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--steps", type=int, default=30_000, help="for each core, in speed and projection")
    parser.add_argument("--rounds", type=int, default=3, help="of speed")
    parser.add_argument("--minutes", type=float, default=55, help="the most for each run of steps")
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder, network(Path(folder)) as net:
            parts[name](net, options)
