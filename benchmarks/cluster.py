"""Runs on an xparl cluster whose hosts are network namespaces of this machine. It needs root.

python benchmarks/cluster.py pong speed scaling faults closed
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from namespaces import CLI, Cluster, Network, Training, network, wait_for

from parl_agents.cluster import keys

PONG = ("impala", "PongNoFrameskip-v4", "--set", "rollout_steps=32")
WAITING = ("waiting:Waiting", "--set", "rollout_steps=16")


def finished(run: Training) -> dict[str, Any]:
    if run.end(3600):
        raise SystemExit(run.errors)
    return run.metrics()[-1]


def pong(net: Network) -> None:
    cluster = Cluster(net, 1, 1)
    run = cluster.train(*PONG, "--actors", 2, "--steps", "1M", "--until-return", 18)
    wait_for(lambda: any(line["steps"] > 100_000 for line in run.metrics()[-1:]), 1200)
    cluster.workers[0].actors()[0].kill()
    last = finished(run)
    print(f"Pong: {run.summary()['status']} at {last['steps']:,} steps, return {last['mean_return']:.1f},")
    print(f"{last['actor_restarts']} restarts, {last['dropped_rollouts']} dropped\n{run.errors}")


def speed(net: Network) -> None:
    cluster = Cluster(net, 1, 1)
    rates: dict[bool, list[float]] = {True: [], False: []}
    for local in (True, False) * 3:
        last = finished(run := cluster.train(*PONG, "--actors", 2, "--steps", "15k", local=local))
        rates[local].append(last["steps_per_second"])
        cluster.wait_until_free()
    for local, measured in rates.items():
        print("worker processes:" if local else "cluster:", "; ".join(f"{rate:,.0f}" for rate in measured))
    print(f"ratio of the medians: {statistics.median(rates[False]) / statistics.median(rates[True]):.2f}")
    print(f"bytes for each step, in: {last['bytes_received'] / last['steps']:,.0f}")
    print(f"bytes for each actor and update, out: {last['bytes_sent'] / last['updates'] / 2:,.0f}")
    share = statistics.median(line["learning_share"] for line in run.metrics())
    print(f"steps the learner could take in a second: {last['steps_per_second'] / share:,.0f}")


def scaling(net: Network) -> None:
    cluster, rates = Cluster(net, 8, 8), {}
    for actors in (16, 1):
        flags = ("--actors", actors, "--set", f"num_envs={actors}", "--minutes", 0.5)
        rates[actors] = finished(cluster.train("impala", *WAITING, *flags))["steps_per_second"]
        cluster.wait_until_free()
        time.sleep(20)  # The workers start new jobs for those that ended.
    print(f"1 actor: {rates[1]:.1f} steps/s; 16: {rates[16]:.1f}; ratio {rates[16] / rates[1]:.1f}")


def faults(net: Network) -> None:
    """With a synchronous algorithm and no spare CPU, which is the hardest case."""
    cluster = Cluster(net, 1, 1)
    first, second = cluster.workers
    arguments = ("a2c", *WAITING, "--actors", 2, "--set", "num_envs=2", "--steps", "1M")
    run = cluster.train(*arguments)
    run.wait_until(actors=2)
    print("| fault | until learning goes on, s | until all actors are back, s |\n|---|---|---|", flush=True)

    def recover(fault: str, restarts: int, mend: Any = None) -> None:
        started = time.monotonic()
        going_on = run.wait_until(actor_restarts=restarts)
        if mend:
            started = mend()
        run.wait_until(actors=2, actor_restarts=restarts)
        print(f"| {fault} | {going_on:.0f} | {time.monotonic() - started:.0f} |", flush=True)

    def heal() -> float:
        time.sleep(45 - (time.monotonic() - cut_at))
        net.plug(second)
        return time.monotonic()

    def add_host() -> float:
        started = time.monotonic()
        cluster.workers.append(cluster.join(net.add_host(), 1))
        return started

    first.actors()[0].kill()
    recover("an actor is killed", 1)
    first.actors()[0].suspend()
    recover("an actor is frozen", 2)
    net.cut(second)
    cut_at = time.monotonic()
    recover("a partition of 45 s; back from when it heals", 3, heal)
    net.cut(first)
    first.crash()
    recover("a host is lost; back from when another begins to join", 4, add_host)

    run.process.kill()
    print(f"The learner is killed: its CPUs are free after {cluster.wait_until_free():.0f} s.", flush=True)
    run = cluster.train(*arguments)
    run.wait_until(actors=2)
    cluster.learner.run(*CLI, "cluster", "stop")
    started, status = time.monotonic(), run.end()
    print(f"The master is gone: status {status} after {time.monotonic() - started:.0f} s.\n{run.errors}")


def closed(net: Network) -> None:
    """What listens during runs with default flags, and how soon a host without the key is turned away."""
    cluster = Cluster(net, 1, 1)
    hosts = [cluster.learner, *cluster.workers]
    for name, flags in {"a cluster run": (), "with data_parallel": ("--set", "data_parallel=true")}.items():
        run, seen = cluster.train("ppo", *WAITING, "--actors", 2, "--minutes", 0.1, *flags), set()
        while run.process.poll() is None:
            seen |= {(host.address, *place) for host in hosts for place in host.listening()}
            time.sleep(0.5)
        finished(run)
        everywhere = sum(address in ("0.0.0.0", "::") for _, address, _ in seen)
        announced = sum(address == own for own, address, _ in seen)
        print(
            f"{name}: {len(seen)} ports, {announced} on the host's address, {everywhere} on every interface"
        )
        cluster.wait_until_free()

    stranger = net.add_host()
    commands = {"join": ("cluster", "join", cluster.master), "train": ("train", *PONG, *cluster.flags)}
    for case in ("no key", "another key"):
        for name, command in commands.items():
            started = time.monotonic()
            is_named = str(stranger.key) in stranger.run(*CLI, *command, status=2)
            print(
                f"{name} with {case}: status 2 after {time.monotonic() - started:.1f} s; names it: {is_named}"
            )
        keys.make(stranger.key)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (pong, speed, scaling, faults, closed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder, network(Path(folder)) as net:
            parts[name](net)
