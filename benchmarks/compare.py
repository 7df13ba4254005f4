"""Compare the working tree with a commit, or with another checkout, on this machine.

    python benchmarks/compare.py speed main
    python benchmarks/compare.py speed HEAD~3 ppo-lstm start --rounds 5 --one-core
    python benchmarks/compare.py weights ../another-checkout
    python benchmarks/compare.py games 3132ea5 --seeds 0

Both packages are copied first, so you can go on editing. Both run with the installed dependencies.
"""

import compileall
import contextlib
import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import (
    CLI,
    ROOT,
    SET,
    Commands,
    Settings,
    cached,
    geometric_mean,
    last_tenth,
    listed,
    names_option,
    option,
    print_header,
    print_row,
    read_summary,
    run_measured,
    run_side,
    time_shortest_run,
)
from speed import CASES as PEER_CASES

commands = Commands(__doc__)
BASE = option("base", "a commit, or the folder of another checkout")


def _run(algorithm: str, env: str, **settings: Any) -> Settings:
    return {"algorithm": algorithm, "env": env, **settings}


# Each tree uses its own recipes, as its users do. The replay algorithms only start to learn sooner.
SPEED_CASES = {
    "ppo-cartpole": _run("ppo", "CartPole-v1"),
    "ppo-halfcheetah": _run("ppo", "HalfCheetah-v5"),
    "ppo-pong": _run("ppo", "PongNoFrameskip-v4"),
    "ppo-lstm": _run("ppo", "CartPole-v1", memory="lstm"),
    "dqn-cartpole": _run("dqn", "CartPole-v1", learning_starts=512),
    "sac-pendulum": _run("sac", "Pendulum-v1", hidden_sizes=[128, 128], learning_starts=512),
    "sac-halfcheetah": _run("sac", "HalfCheetah-v5", learning_starts=512),
    "impala-pong": _run("impala", "PongNoFrameskip-v4"),
}
START = "start"
DEFAULT_CASES = [*SPEED_CASES, START]
SPEED_CASES["ppo-nature"] = PEER_CASES["ppo-pong"].settings | {"actors": 0, "overlap": False}
# The figures of a run: the title of each one's table, and its format.
FIGURES = {
    "steps_per_second": ("steps/s (more is better)", ",.0f"),
    "cpu_microseconds": ("CPU microseconds for each step", ",.0f"),
    "start_seconds": ("seconds of the start", ".2f"),
    "gigabytes": ("peak memory, GB", ".3f"),
}

SHORT = {"steps": 384, "num_envs": 4, "rollout_steps": 16, "actors": 0}
REPLAY = SHORT | {"steps": 192, "learning_starts": 128, "updates_per_step": 0.25}
SPREAD, SPEAKER = "mpe2.simple_spread_v4:parallel_env", "mpe2.simple_speaker_listener_v4:parallel_env"
SEEDED_RUNS = {
    **{
        f"{name}-{env}": _run(name, env, **SHORT)
        for name in ("ppo", "a2c", "a3c", "impala", "reinforce")
        for env in ("CartPole-v1", "Hopper-v5")
    },
    **{name: _run(name, "Hopper-v5", **REPLAY) for name in ("sac", "td3", "ddpg")},
    "dqn": _run("dqn", "CartPole-v1", **REPLAY),
    "dqn-prioritized": _run("dqn", "Taxi", **REPLAY, prioritized=True, target_update_every=3),
    "ppo-options": _run("ppo", "Pendulum-v1", **SHORT, value_clip_range=0.1, recompute_advantages=True),
    "ppo-target-kl": _run("ppo", "CartPole-v1", **SHORT, target_kl=1e-3, minibatch_size=16),
    "ppo-lagged": _run("ppo", "CartPole-v1", **SHORT | {"actors": 1}, overlap=True),
    "a3c-two-rates": _run("a3c", "Pendulum-v1", **SHORT, critic_learning_rate=3e-3),
    **{f"{name}-pong": _run(name, "ALE/Pong-v5", **SHORT | {"steps": 128}) for name in ("ppo", "impala")},
    "dqn-pong": _run("dqn", "ALE/Pong-v5", **REPLAY, buffer_size=1000),
    **{
        f"{name}-{memory}": _run(name, "CartPole-v1", **SHORT, memory=memory)
        for name in ("ppo", "a2c")
        for memory in ("lstm", "gru", "transformer", "latent")
    },
    "team-shared": _run("ppo", SPREAD, **SHORT),
    "team-separate": _run("a2c", SPREAD, **SHORT, policies="separate"),
    "team-central": _run("ppo", SPEAKER, **SHORT, central_critic=True),
    "team-attention": _run("ppo", SPREAD, **SHORT, encoder="attention", observe_others=True),
    "team-fixed": _run("ppo", SPREAD, **SHORT, fixed_agents={"agent_1": "inactive"}),
    "team-dqn": _run("dqn", SPEAKER, **REPLAY),
}


class Tree(NamedTuple):
    """A copy of one version of the package."""

    name: str
    folder: Path

    @property
    def env(self) -> dict[str, str]:
        """The environment variables with which a process imports this copy."""
        return os.environ | {"PYTHONPATH": str(self.folder)}

    def run(self, side: str, **arguments: Any) -> dict[str, Any]:
        """Call a function of sides.py with this copy of the package."""
        result = run_side(side, env=self.env, **arguments)
        if not Path(result["package"]).is_relative_to(self.folder):
            raise SystemExit(f"Python imported {result['package']}, and not the copy of {self.name}.")
        return result

    def has_setting(self, key: str) -> bool:
        """Say whether this version declares the setting."""
        return any(f"    {key}: " in path.read_text() for path in self.folder.glob("*/settings/*.py"))


@contextlib.contextmanager
def copied_trees(base: str) -> Iterator[tuple[Tree, Tree]]:
    """Copy the base and the working tree. Both are compiled, so that neither start has to do it."""
    with tempfile.TemporaryDirectory() as scratch:
        trees = Tree(base, Path(scratch, "old")), Tree("this tree", Path(scratch, "new"))
        for tree, source in zip(trees, (Path(base), ROOT), strict=True):
            tree.folder.mkdir()
            if (source / "parl_agents").is_dir():
                shutil.copytree(source / "parl_agents", tree.folder / "parl_agents")
            else:
                _extract(base, tree.folder)
            compileall.compile_dir(tree.folder, quiet=1)
        yield trees


def _extract(commit: str, folder: Path) -> None:
    command = ["git", "archive", commit, "parl_agents"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise SystemExit(f"{commit} is neither a checkout nor a commit. {archive.stderr.decode().strip()}")
    subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)


@commands.add(
    BASE,
    names_option("cases", [*SPEED_CASES, START], "the cases to time (default: all but ppo-nature)"),
    option("--rounds", "how often each case runs on each tree", default=3),
    option("--seconds", "how long the timed part of a run lasts", default=6.0),
    option("--one-core", "hold all processes to one core, which makes times steadier", action="store_true"),
    SET,
)
def speed(
    base: str, cases: list[str], rounds: int, seconds: float, one_core: bool, changes: Settings
) -> None:
    """Compare steps per second, CPU time, the start and peak memory.

    The two trees' runs of a case take turns of 0.4 s, so both meet the same machine. CPU time and memory
    include worker processes.
    A training case's start lasts until its first update has ended. The case `start` is the whole command of
    PPO's shortest run. Each ratio is this tree's figure over the base's. Ctrl-C prints what there is so far.
    """
    if one_core:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    results: dict[str, list[dict[Tree, dict[str, Any]]]] = {name: [] for name in cases or DEFAULT_CASES}

    def measure_both(name: str, order: Sequence[Tree]) -> dict[Tree, dict[str, Any]]:
        if name == START:
            usages = {tree: time_shortest_run(tree.env) for tree in order}
            return {tree: one._asdict() | {"start_seconds": one.seconds} for tree, one in usages.items()}
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as threads:
            pipes = [f"{scratch}/first", f"{scratch}/second"]
            for pipe in pipes:
                os.mkfifo(pipe)
            with open(pipes[0], "r+b", 0) as first, open(pipes[1], "r+b", 0):  # Open pipes keep their bytes.
                first.write(bytes(1))
                found = threads.map(measure, [name, name], order, [pipes, pipes[::-1]])
                return dict(zip(order, found, strict=True))

    def measure(name: str, tree: Tree, pipes: list[str]) -> dict[str, Any]:
        # The base gets no setting that is newer than it. The cases give those only to switch them off.
        settings = {
            key: value
            for key, value in SPEED_CASES[name].items()
            if tree.has_setting(key) or not trees[1].has_setting(key)
        }
        return tree.run("ours", settings=settings | changes, seconds=seconds, pipes=pipes)

    try:
        with copied_trees(base) as trees, contextlib.suppress(KeyboardInterrupt):
            time_shortest_run(trees[0].env)  # This brings the libraries into the disk cache.
            for number in range(rounds):
                for name, pairs in results.items():
                    order = trees[::-1] if number % 2 else trees
                    pairs.append(measure_both(name, order))
                    _print_progress(f"round {number + 1} of {rounds}, {name}", pairs[-1])
    finally:
        if any(results.values()):
            _print_tables(trees, results)


def _print_progress(title: str, pair: dict[Tree, dict[str, Any]]) -> None:
    cells = [
        f"{tree.name} {result['steps_per_second']:,.0f} steps/s"
        if "steps_per_second" in result
        else f"{tree.name} {result['seconds']:.2f} s"
        for tree, result in pair.items()
    ]
    print(f"{title}: {', '.join(cells)}", file=sys.stderr, flush=True)


def _print_tables(trees: tuple[Tree, Tree], results: dict[str, list[dict[Tree, dict[str, Any]]]]) -> None:
    for figure, (title, form) in FIGURES.items():
        rows = {name: pairs for name, pairs in results.items() if pairs and figure in pairs[0][trees[0]]}
        if rows:
            print_header(title, *(tree.name for tree in trees), "ratio of medians", "ratio in each round")
        for name, pairs in rows.items():
            old, new = (np.array([pair[tree][figure] for pair in pairs]) for tree in trees)
            medians = statistics.median(old), statistics.median(new)
            cells = [format(median, form) for median in medians]
            print_row(name, *cells, f"{medians[1] / medians[0]:.3f}", listed(new / old, ".2f"))


@commands.add(BASE, names_option("runs", SEEDED_RUNS, "the runs to compare (default: all)"))
def weights(base: str, runs: list[str]) -> None:
    """Compare the weights after short seeded runs, which a refactoring should leave the same."""
    chosen = {name: SEEDED_RUNS[name] for name in runs or SEEDED_RUNS}
    with copied_trees(base) as trees:
        for tree in trees:
            tree.run("our_weights", runs=chosen, folder=str(tree.folder))
        print_header("run", "largest difference of a weight")
        for name in chosen:
            old, new = (dict(np.load(tree.folder / f"{name}.npz")) for tree in trees)
            if any(key not in new or new[key].shape != old[key].shape for key in old):
                print_row(name, "the names or shapes differ")
            else:
                print_row(name, f"{max(np.abs(new[key] - old[key]).max() for key in old):.1e}")


HELD_OUT_GAMES = ["Assault", "Asterix", "Gopher", "KungFuMaster"]
"""No recipe was tuned on these. Keep it so."""
RANDOM_GAMES, SECONDS_TO_TIME_THE_BASE = 50, 20


@commands.add(
    BASE,
    option("--algorithm", "the algorithm to train", default="ppo"),
    option("--games", "the games to play", default=HELD_OUT_GAMES),
    option("--seeds", "one run for each", default=[0]),
    option("--steps", "of this tree's runs (default: the recipe's)", type=int),
    option("--results", "the file that keeps each run's figures", default=Path("runs/compare.jsonl")),
)
def games(
    base: str, algorithm: str, games: list[str], seeds: list[int], steps: int | None, results: Path
) -> None:
    """Compare the scores of the two trees' Atari recipes, after the same CPU time.

    This tree trains first, and the base gets as many steps as it can make in that time. A score is the mean
    of the training games that ended in the last tenth of a run. A ratio is this tree's gain above random
    play over the base's. A run that is in --results is not trained again.
    """
    ratios = []
    with copied_trees(base) as (old, new):
        titles = (title for tree in (old, new) for title in (tree.name, "steps", "CPU seconds"))
        print_header("game", "random play", *titles, "ratio")
        for game in games:
            runs: dict[Tree, list[dict[str, Any]]] = {old: [], new: []}
            for seed in seeds:
                run = {"algorithm": algorithm, "env": f"ALE/{game}-v5", "seed": seed}
                ours = cached(results, functools.partial(_train, new), **run, limit=steps, base=None)
                train_base = functools.partial(_train_for, old, ours["cpu_seconds"])
                runs[old].append(cached(results, train_base, **run, limit=steps, base=base))
                runs[new].append(ours)
            random = run_side("random_games", game=run["env"], count=RANDOM_GAMES)["score"]
            gains = {tree: statistics.fmean(row["score"] for row in runs[tree]) - random for tree in runs}
            ratios.append(gains[new] / gains[old] if gains[old] > 0 else np.nan)
            figures = ("score", "steps", "cpu_seconds")
            cells = (listed(row[figure] for row in rows) for rows in runs.values() for figure in figures)
            print_row(game, f"{random:,.0f}", *cells, f"{ratios[-1]:.2f}")
    print_row("geometric mean", *[""] * 7, f"{geometric_mean(ratios):.2f}")


def _train(tree: Tree, algorithm: str, env: str, seed: int, limit: int | None, **_: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        out, steps = Path(scratch, "run"), ["--steps", limit] if limit else []
        command = [*CLI, "train", algorithm, env, "--seed", seed, "--out", out, *steps]
        usage = run_measured(command, cwd=scratch, env=tree.env, stdout=subprocess.DEVNULL)
        return {
            "score": last_tenth(out),
            "steps": read_summary(out)["steps"],
            "cpu_seconds": usage.cpu_seconds,
        }


def _train_for(
    tree: Tree, cpu_seconds: float, algorithm: str, env: str, seed: int, **_: Any
) -> dict[str, Any]:
    """Train for about this much CPU time. The limit is in steps, because the schedules follow those."""
    timed = tree.run("ours", settings=_run(algorithm, env), seconds=SECONDS_TO_TIME_THE_BASE)
    return _train(tree, algorithm, env, seed, round(1e6 * cpu_seconds / timed["cpu_microseconds"]))


if __name__ == "__main__":
    commands.run()
