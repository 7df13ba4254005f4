"""Training on an xparl cluster whose hosts are network namespaces of this machine. It needs root."""

import statistics
import time
from collections.abc import Callable

from common import Commands, listed, option, print_header, print_row
from namespaces import CLI, Cluster, Network, on_new_network, wait_for

commands = Commands(__doc__)
PONG = ("impala", "PongNoFrameskip-v4", "--set", "rollout_steps=32")
WAITING = ("waiting:Waiting", "--set", "rollout_steps=16")


@commands.add(
    option("--steps", "the most that the run may take", default=1_000_000),
    option("--kill-after", "the steps after which an actor is killed", default=100_000),
)
@on_new_network
def pong(net: Network, steps: int, kill_after: int) -> None:
    """Train IMPALA on Pong with an actor on each of two hosts, and kill one of them on the way."""
    cluster = Cluster(net, 1, 1)
    run = cluster.train(*PONG, "--actors", 2, "--steps", steps, "--until-return", 18)
    wait_for(lambda: any(line["steps"] > kill_after for line in run.metrics()[-1:]), 1200)
    cluster.workers[0].actors()[0].kill()
    last = run.finish()
    print(f"Pong: {run.summary()['status']} at {last['steps']:,} steps, return {last['mean_return']:.1f},")
    print(f"{last['actor_restarts']} restarts, {last['dropped_rollouts']} dropped\n{run.errors}")


@commands.add(
    option("--steps", "the length of each run", default=15_000),
    option("--rounds", "how often each way runs", default=3),
)
@on_new_network
def speed(net: Network, steps: int, rounds: int) -> None:
    """Compare two actors on the cluster with two worker processes, and count the bytes that they send."""
    cluster = Cluster(net, 1, 1)
    rates: dict[bool, list[float]] = {True: [], False: []}
    for local in (True, False) * rounds:
        run = cluster.train(*PONG, "--actors", 2, "--steps", steps, local=local)
        last = run.finish()
        rates[local].append(last["steps_per_second"])
        cluster.wait_until_free()
    for local, measured in rates.items():
        print("worker processes:" if local else "cluster:", listed(measured))
    print(f"ratio of the medians: {statistics.median(rates[False]) / statistics.median(rates[True]):.2f}")
    print(f"bytes for each step, in: {last['bytes_received'] / last['steps']:,.0f}")
    print(f"bytes for each actor and update, out: {last['bytes_sent'] / last['updates'] / 2:,.0f}")
    share = statistics.median(line["learning_share"] for line in run.metrics())
    print(f"steps the learner could take in a second: {last['steps_per_second'] / share:,.0f}")


@commands.add(
    option("--actors", "how many to compare with one; each takes about 0.5 GB", default=16),
    option("--minutes", "the length of each run", default=0.5),
)
@on_new_network
def scaling(net: Network, actors: int, minutes: float) -> None:
    """Compare many actors with one, on an environment that only waits."""
    cluster, rates = Cluster(net, actors // 2, actors - actors // 2), {}
    for count in (actors, 1):
        flags = ("--actors", count, "--set", f"num_envs={count}", "--minutes", minutes)
        rates[count] = cluster.train("impala", *WAITING, *flags).finish()["steps_per_second"]
        cluster.wait_until_free()
        time.sleep(20)  # The workers start new jobs for those that ended.
    print(f"1 actor: {rates[1]:.1f} steps/s; {actors} actors: {rates[actors]:.1f}")
    print(f"ratio: {rates[actors] / rates[1]:.1f}")


@commands.add()
@on_new_network
def faults(net: Network) -> None:
    """Time the recovery from lost actors, lost hosts, a lost learner and a lost master.

    The algorithm is synchronous and the cluster has no spare CPU, which is the hardest case.
    """
    cluster = Cluster(net, 1, 1)
    first, second = cluster.workers
    arguments = ("a2c", *WAITING, "--actors", 2, "--set", "num_envs=2", "--steps", "1M")
    run = cluster.train(*arguments)
    run.wait_until(actors=2)
    print_header("fault", "until learning goes on, s", "until all actors are back, s")

    def recover(fault: str, restarts: int, mend: Callable[[], float] | None = None) -> None:
        started = time.monotonic()
        going_on = run.wait_until(actor_restarts=restarts)
        if mend:
            started = mend()
        run.wait_until(actors=2, actor_restarts=restarts)
        print_row(fault, f"{going_on:.0f}", f"{time.monotonic() - started:.0f}")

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


@commands.add()
@on_new_network
def closed(net: Network) -> None:
    """List what listens during a run with default flags, and time the refusal of a host without the key."""
    cluster = Cluster(net, 1, 1)
    hosts = [cluster.learner, *cluster.workers]
    for name, flags in {"a cluster run": (), "with data_parallel": ("--set", "data_parallel=true")}.items():
        run, seen = cluster.train("ppo", *WAITING, "--actors", 2, "--minutes", 0.1, *flags), set()
        while run.process.poll() is None:
            seen |= {(host.address, *place) for host in hosts for place in host.listening()}
            time.sleep(0.5)
        run.finish()
        everywhere = sum(address in ("0.0.0.0", "::") for _, address, _ in seen)
        announced = sum(address == own for own, address, _ in seen)
        print(
            f"{name}: {len(seen)} ports, {announced} on the host's address, {everywhere} on every interface"
        )
        cluster.wait_until_free()

    keyless, stranger = net.add_host(), net.add_host()
    stranger.take_key(Cluster(net).learner)
    attempts = {"join": ("cluster", "join", cluster.master), "train": ("train", *PONG, *cluster.flags)}
    for case, host in {"no key": keyless, "another key": stranger}.items():
        for name, command in attempts.items():
            started = time.monotonic()
            names_key = str(host.key) in host.run(*CLI, *command, status=2)
            seconds = time.monotonic() - started
            print(f"{name} with {case}: status 2 after {seconds:.1f} s; it names the key's file: {names_key}")


if __name__ == "__main__":
    commands.run()
