"""Data-parallel learning. All commands but `steps` run in network namespaces, and need root."""

import itertools
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from common import Commands, option, print_header, print_row, read_summary
from namespaces import CLI, OWN_MODULES, Cluster, Network, Training, on_new_network, wait_for

from parl_agents.algorithms import A2C

commands = Commands(__doc__)
PONG = ("ppo", "PongNoFrameskip-v4")
PARALLEL = ("--set", "data_parallel=true")
ALONE, TWO = ("--actors", 0), (*PARALLEL, "--actors", 2)


class Stalling(A2C):
    """An algorithm that can be caught within an update.

    Where it finds the file `BAIT` in its home, it removes that and holds its gradient back for a while.
    """

    BAIT = "bait"

    def loss(self, batch: Any) -> Any:
        if (bait := Path.home() / self.BAIT).exists():
            bait.unlink()
            time.sleep(5)
        return super().loss(batch)


def _pong_on_cores(net: Network, cores: list[int], *arguments: object) -> Training:
    host = net.add_host()
    pin = {"preexec_fn": lambda: os.sched_setaffinity(0, cores)}
    return Training(host, host.home / "run", *PONG, *arguments, **pin, **OWN_MODULES)


@commands.add(option("--steps", "the length of the run", default=10_000))
@on_new_network
def ports(net: Network, steps: int) -> None:
    """List the TCP ports on which a run with two workers on one machine ever listens."""
    host, found = net.add_host(), set()
    run = Training(host, host.home / "run", "ppo", "CartPole-v1", *TWO, "--steps", steps, **OWN_MODULES)
    while run.process.poll() is None:
        found.update(host.listening())
        time.sleep(0.1)
    print(f"{len(found)} listening ports in {run.finish()['updates']} updates: {sorted(found)}", flush=True)


@commands.add(
    option("--steps", "the length of a run, for each of its cores", default=30_000),
    option("--rounds", "how often each way runs", default=3),
)
@on_new_network
def speed(net: Network, steps: int, rounds: int) -> None:
    """Compare two workers on two cores with one learner on one, for PPO on Pong.

    Two separate runs show what the two cores allow.
    """
    first, second = sorted(os.sched_getaffinity(0))[:2]
    cases = {
        "one learner": [([first], ALONE)],
        "two workers": [([first, second], TWO)],
        "two separate runs": [([first], ALONE), ([second], ALONE)],
    }
    rates: dict[str, list[float]] = {name: [] for name in cases}
    for name in [*cases] * rounds:
        runs = [
            _pong_on_cores(net, cores, *flags, "--steps", len(cores) * steps) for cores, flags in cases[name]
        ]
        rates[name].append(sum(run.finish()["steps_per_second"] for run in runs))
        print(f"{name}: {rates[name][-1]:,.0f} steps/s", flush=True)
    for name, found in rates.items():
        ratio = statistics.median(found) / statistics.median(rates["one learner"])
        print(f"{name}: a median of {statistics.median(found):,.0f} steps/s, {ratio:.2f} times", flush=True)


@commands.add(
    option("--seeds", "one run for each", default=[0, 1]),
    option("--workers", "the counts to compare", default=[1, 8]),
    option("--out", "where the runs stay", default=Path("runs/data-parallel"), dest="runs"),
    option("--minutes", "a limit for each run, which the next call resumes", type=float),
)
def steps(seeds: list[int], workers: list[int], runs: Path, minutes: float | None) -> None:
    """Count the steps until PPO solves Pong, with one learner and with several workers.

    A run that is already in --out goes on where it stopped.
    """
    for seed, count in itertools.product(seeds, workers):
        out = runs.absolute() / f"workers-{count}-seed-{seed}"
        flags = (*PARALLEL, "--actors", count) if count > 1 else ALONE
        begin = ("train", *PONG, *flags, "--seed", seed, "--until-return", 18, "--out", out)
        if read_summary(out).get("status") not in ("reached_return", "finished"):
            command = ("resume", out) if (out / "config.yaml").exists() else begin
            command += ("--minutes", minutes) if minutes else ()
            if subprocess.Popen([*CLI, *map(str, command)], stdout=sys.stderr).wait():  # It saves on Ctrl-C.
                raise SystemExit(f"The run in {out} failed.")
        print("{}: {status} at {steps:,} steps".format(out.name, **read_summary(out)), flush=True)


@commands.add()
@on_new_network
def faults(net: Network) -> None:
    """Time the recovery from a worker that is lost while the other waits for its gradient."""
    cluster = Cluster(net, 1, 1)
    settings = ("num_envs=2", "rollout_steps=8", "env_kwargs.seconds=0.1", "log_seconds=0.1")
    flags = (*TWO, *(f"--set={one}" for one in settings))
    run, victim = cluster.train("data_parallel:Stalling", "waiting:Waiting", *flags), cluster.workers[0]
    strikes = {
        "killed": lambda: victim.actors()[0].kill(),
        "frozen": lambda: victim.actors()[0].suspend(),
        "cut off": lambda: net.cut(victim),
    }
    print_header("a worker is", "until learning goes on, s")
    for fault, strike in strikes.items():
        run.wait_until(actors=2)
        run.wait_until(actors=2)
        bait = victim.home / Stalling.BAIT
        bait.touch()
        wait_for(lambda bait=bait: not bait.exists())
        dropped, started = run.metrics()[-1]["dropped_rollouts"], time.monotonic()
        strike()
        wait_for(lambda dropped=dropped: run.metrics()[-1]["dropped_rollouts"] > dropped)
        print_row(fault, f"{time.monotonic() - started:.0f}")
    print(run.errors, file=sys.stderr)


if __name__ == "__main__":
    commands.run()
