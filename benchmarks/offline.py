"""Learning from stored data. Each command makes the data and the runs that it needs, and keeps them."""

import itertools
import math
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from common import SEEDS, Commands, option, print_header, print_row, read_summary, run_side

import parl_agents as pa

commands = Commands(__doc__)
HOPPER, LANDER = "Hopper-v5", "LunarLander-v3"
TEACHER = {"num_envs": 16, "rollout_steps": 256, "gamma": 0.993, "gae_lambda": 0.97, "entropy_coeff": 0.003}
"""With PPO's general recipe, some seeds settle on a gait that ends in a fall."""
AS_D3RLPY = {
    "hidden_sizes": [256, 256],
    "minibatch_size": 256,
    "learning_rate": 3e-4,
    "learning_rate_schedule": "constant",
    "tau": 0.005,
    "expectile": 0.7,
    "beta": 3.0,
    "max_weight": 100.0,
    "normalize_advantages": False,
    "scale_rewards": False,
    "precision": "float32",
}
FOLDER = option("--folder", "where the data and the runs stay", default=Path("runs/offline"))
UPDATES = option("--updates", "the length of each run (default: the recipe's)", type=int)
HALF_SCORE = option("--half-score", "the return at which SAC is stopped, about half its best", default=1500.0)
COLUMNS = "algorithm", "seed", "return", "updates", "updates/s", "CPU seconds"


def _train_once(out: Path, algorithm: str, env: Any, **settings: Any) -> Path:
    """Train a run unless it is there, and return its folder."""
    if not read_summary(out):
        pa.train(algorithm, env, out=out, quiet=True, actors=0, **settings)
    return out


def _print_score(
    out: Path, algorithm: str, data: Path, seed: int, updates: int | None, **settings: Any
) -> None:
    """Learn Hopper from the data, and print a row of `COLUMNS`."""
    settings |= {"steps": updates} if updates else {}
    started = time.process_time()
    _train_once(out, algorithm, HOPPER, dataset=data, seed=seed, eval_every=None, **settings)
    cpu_seconds, summary = time.process_time() - started, read_summary(out)
    figures = pa.evaluate(out).mean_return, summary["steps"], summary["steps_per_second"], cpu_seconds
    print_row(algorithm, seed, *(f"{figure:,.0f}" for figure in figures))


@commands.add(
    FOLDER,
    SEEDS,
    UPDATES,
    option("--teacher", "a run on Hopper-v5 (default: PPO is trained)"),
    option("--steps", "how many of the teacher's steps are recorded", default=100_000),
)
def cloning(folder: Path, seeds: list[int], updates: int | None, teacher: Any, steps: int) -> None:
    """Clone a good policy for Hopper from its recorded steps."""
    teacher, data = (
        teacher or _train_once(folder / "teacher", "ppo", HOPPER, seed=100, **TEACHER),
        folder / "good",
    )
    if not data.exists():
        pa.record(teacher, steps=steps, out=data)
    print(f"The teacher's return is {pa.evaluate(teacher).mean_return:,.0f}.")
    print_header(*COLUMNS)
    for seed in seeds:
        _print_score(folder / f"good-bc-{seed}", "bc", data, seed, updates)


def _replay_data(folder: Path, half_score: float) -> Path:
    """Return a file with D4RL's keys, of all steps that SAC took until its return reached `half_score`."""
    path = folder / "replay.npz"
    if path.exists():
        return path
    steps_by_env: list[list[tuple]] = []

    class Recorded(gymnasium.Wrapper):
        def __init__(self) -> None:
            super().__init__(gymnasium.make(HOPPER))
            self._steps: list[tuple] = []
            steps_by_env.append(self._steps)

        def reset(self, **keywords: Any) -> tuple:
            self._obs, info = self.env.reset(**keywords)
            return self._obs, info

        def step(self, action: np.ndarray) -> tuple:
            next_obs, reward, terminated, truncated, info = self.env.step(action)
            self._steps.append((self._obs, np.array(action), reward, terminated, truncated, next_obs))
            self._obs = next_obs
            return next_obs, reward, terminated, truncated, info

    with tempfile.TemporaryDirectory() as out:
        settings = {"seed": 100, "until_return": half_score, "save_buffer": False, "actors": 0}
        summary = pa.train("sac", lambda: Recorded(), out=out, quiet=True, **settings).summary
    print(f"SAC: {summary['status']} at {summary['steps']:,} steps")
    keys = "observations", "actions", "rewards", "terminals", "timeouts", "next_observations"
    columns = zip(*(step for steps in steps_by_env for step in steps), strict=True)
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(path, **{key: np.array(column, np.float32) for key, column in zip(keys, columns, strict=True)})
    return path


@commands.add(
    FOLDER, SEEDS, UPDATES, HALF_SCORE, option("--algorithms", "those to train", default=["bc", "iql", "cql"])
)
def replay(
    folder: Path, seeds: list[int], updates: int | None, half_score: float, algorithms: list[str]
) -> None:
    """Train BC, IQL and CQL on all the steps of a half-trained SAC on Hopper."""
    data = _replay_data(folder, half_score)
    print_header(*COLUMNS)
    for algorithm in algorithms:
        for seed in seeds:
            _print_score(folder / f"replay-{algorithm}-{seed}", algorithm, data, seed, updates)


@commands.add(
    FOLDER,
    SEEDS,
    HALF_SCORE,
    option("--updates", "the length of each run", default=100_000),
    option("--peer-python", "a Python that has d3rlpy and MuJoCo (default: this one)"),
)
def peer(folder: Path, seeds: list[int], half_score: float, updates: int, peer_python: str | None) -> None:
    """Compare our IQL with d3rlpy's on the data of `replay`, with equal settings."""
    data, python = _replay_data(folder, half_score).absolute(), peer_python or sys.executable
    print_header(*COLUMNS)
    for seed in seeds:
        _print_score(folder / f"peer-iql-{seed}", "iql", data, seed, updates, **AS_D3RLPY)
        theirs = run_side("d3rlpy_iql", python, path=str(data), env_id=HOPPER, updates=updates, seed=seed)
        figures = theirs["score"], updates, theirs["updates_per_second"], theirs["cpu_seconds"]
        print_row("d3rlpy's iql", seed, *(f"{figure:,.0f}" for figure in figures))


@commands.add(FOLDER, SEEDS, option("--steps", "the most that PPO may take", default=1_000_000))
def lander(folder: Path, seeds: list[int], steps: int) -> None:
    """Count PPO's steps to a return of 200 on LunarLander, from a cloned policy and from nothing.

    The demonstrations are 3,000 steps of Gymnasium's own heuristic, with a fifth of the actions random.
    """
    from gymnasium.envs.box2d.lunar_lander import heuristic

    env, random, data = gymnasium.make(LANDER), np.random.default_rng(0), folder / "pilot"

    def pilot(obs: np.ndarray) -> int:
        return random.integers(4) if random.random() < 0.2 else heuristic(env, obs)

    if not data.exists():
        pa.record(pilot, LANDER, steps=3000, out=data)
    print_header("start", "seed", "status", "steps")
    for seed in seeds:
        clone = folder / f"pilot-bc-{seed}"
        _train_once(clone, "bc", LANDER, dataset=data, steps=1000, eval_every=None, seed=seed)
        for name, start in {"cloned": clone, "new": None}.items():
            settings = {"init_from": start, "seed": seed, "steps": steps, "until_return": 200}
            summary = read_summary(_train_once(folder / f"{name}-ppo-{seed}", "ppo", LANDER, **settings))
            print_row(name, seed, summary["status"], f"{summary['steps']:,}")


def _pole_rule(noise: float, random: np.random.Generator) -> Any:
    """Return a rule for CartPole that acts at random in the share `noise` of its steps."""
    return lambda obs: random.integers(2) if random.random() < noise else int(obs @ [0.02, 0.05, 1, 0.3] > 0)


def _swing_rule(noise: float, random: np.random.Generator) -> Any:
    """Return such a rule for Pendulum, which pumps energy and then balances."""

    def rule(obs: np.ndarray) -> float:
        x, y, speed = obs.tolist()
        if random.random() < noise:
            return random.uniform(-2, 2)
        lacking = 15 * (1 - x) - speed**2 / 2
        return max(-2, min(2, -10 * math.atan2(y, x) - 2 * speed if x > 0.85 else lacking * np.sign(speed)))

    return rule


def _lake_rule(noise: float, random: np.random.Generator) -> Any:
    """Return such a rule for FrozenLake."""
    return lambda obs: random.integers(4) if random.random() < noise else LAKE_ACTIONS[obs]


def _exact_lake_value(noise: float, gamma: float) -> float:
    """Solve the Bellman equation of `_lake_rule`."""
    moves, rewards = np.zeros((16, 16)), np.zeros(16)
    for state, by_action in gymnasium.make("FrozenLake-v1").unwrapped.P.items():
        for action, outcomes in by_action.items():
            for chance, following, reward, terminated in outcomes:
                chance *= noise / 4 + (1 - noise) * (action == LAKE_ACTIONS[state])
                rewards[state] += chance * reward
                moves[state, following] += chance * (not terminated)
    return np.linalg.solve(np.eye(16) - gamma * moves, rewards)[0]


def _logged(env_id: str, rule: Any, steps: int, seed: int) -> dict[str, np.ndarray]:
    """Play a rule, and return D4RL's arrays."""
    env, rows = gymnasium.make(env_id, disable_env_checker=True), []
    obs, _ = env.reset(seed=seed)
    for _ in range(steps):
        action = np.reshape(rule(obs), env.action_space.shape)[()]
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else following
    keys = "observations", "actions", "rewards", "terminals", "timeouts"
    return {key: np.array(column) for key, column in zip(keys, zip(*rows, strict=True), strict=True)}


def _played_value(env_id: str, rule: Any, gamma: float, steps: int) -> float:
    """Return the mean discounted return of the whole episodes in so many steps."""
    log = _logged(env_id, rule, steps, seed=1000)
    episodes = np.split(log["rewards"], np.flatnonzero(log["terminals"] | log["timeouts"]) + 1)[:-1]
    return np.mean([one @ gamma ** np.arange(len(one)) for one in episodes])


LAKE_ACTIONS = 0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0
JUDGED = {
    "CartPole-v1": (_pole_rule, 0.6, (0, 0.4, 0.6, 0.8, 1), 20_000),
    "Pendulum-v1": (_swing_rule, 0.5, (0, 0.3, 0.5, 0.7, 1), 20_000),
    "FrozenLake-v1": (_lake_rule, 0.2, (0, 0.1, 0.3), 300_000),
}
"""For each task: its rule, the noise of the logged policy and of the judged ones, and the logged steps."""


@commands.add(SEEDS, option("--tasks", "those to run", default=list(JUDGED)))
def estimates(seeds: list[int], tasks: list[str]) -> None:
    """Estimate policies from the logs of a noisy rule, and compare with their true values.

    On FrozenLake those are exact. Elsewhere they are the mean returns of 40,000 steps of play.
    """
    gamma = 0.99
    print_header(
        "task", "seed", "estimates", "rank correlation", "largest error", "covered", "CPU seconds each"
    )
    for env_id in tasks:
        (rule, logged, noises, steps), is_exact = JUDGED[env_id], env_id == "FrozenLake-v1"
        random = np.random.default_rng(1000)
        true = np.array(
            [
                _exact_lake_value(one, gamma)
                if is_exact
                else _played_value(env_id, rule(one, random), gamma, 40_000)
                for one in noises
            ]
        )
        print_row(env_id, "true", ", ".join(f"{one:.3g}" for one in true), *[""] * 4)
        for seed in seeds:
            random = np.random.default_rng(seed)
            log, started = _logged(env_id, rule(logged, random), steps, seed), time.process_time()
            found = [pa.estimate(rule(one, random), log, gamma=gamma, seed=seed) for one in noises]
            pairs = [
                (e.value, e.interval) if is_exact else (e.episode_return, e.episode_interval) for e in found
            ]
            values, (low, high) = (np.transpose(part) for part in zip(*pairs, strict=True))
            print_row(
                env_id,
                seed,
                ", ".join(f"{x:.3g} ({a:.3g} to {b:.3g})" for x, a, b in zip(values, low, high, strict=True)),
                f"{np.corrcoef(values.argsort().argsort(), true.argsort().argsort())[0, 1]:.2f}",
                f"{np.abs(values / true - 1).max():.1%}",
                f"{((low <= true) & (true <= high)).sum()} of {len(noises)}",
                f"{(time.process_time() - started) / len(noises):.1f}",
            )


@commands.add(option("--rows", "the sizes of the files", default=[1_000_000, 10_000_000]))
def tables(rows: list[int]) -> None:
    """Measure the time and the memory that it takes to open a table, whose 100 episodes are interleaved.

    It has eight observations, an action and a reward. Each file is opened in a new process, and the peak is
    the growth of its resident memory, which includes DuckDB's.
    """
    import duckdb

    print_header("rows", "format", "CPU seconds", "peak over the arrays' size")
    numbers = ", ".join(f"((i * {7919 + k}) % 1000 / 8)::FLOAT AS x{k}" for k in range(10))
    for count, suffix in itertools.product(rows, ("csv", "parquet")):
        with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            for name, size in (("small", 1000), ("large", count)):
                table = duckdb.sql(f"SELECT i % 100 AS episode, {numbers} FROM range({size}) AS t(i)")
                getattr(table, f"write_{suffix}")(f"{scratch}/{name}.{suffix}")
                seconds, growth = pool.submit(_open_table, f"{scratch}/{name}.{suffix}").result()
            print_row(f"{count:,}", suffix, f"{seconds:.1f}", f"{growth / (40 * count):.2f}")


def _open_table(path: str) -> tuple[float, int]:
    """Open a table as `pa.train` does, and return the CPU seconds and the growth of the peak of memory."""
    from parl_agents.training.spec import RunSpec

    def kilobytes(key: str) -> int:
        return int(Path("/proc/self/status").read_text().partition(key)[2].split()[0])

    columns = {
        "observations": [f"x{k}" for k in range(8)],
        "actions": "x8",
        "rewards": "x9",
        "ends": "truncated",
    }
    started, before = time.process_time(), kilobytes("VmRSS:")
    RunSpec.new("iql", None, None, f"{path}-run", False, {"dataset": path, "columns": columns})
    return time.process_time() - started, 1024 * (kilobytes("VmHWM:") - before)


@commands.add(option("--rows", "the sizes of the files", default=[1_000_000, 10_000_000]))
def opening(rows: list[int]) -> None:
    """Measure the time and the memory that it takes to open and check a dataset.

    The data have Hopper's sizes, and no next_observations. The peak is of all that NumPy and Python allocate.
    """
    with tempfile.TemporaryDirectory() as scratch:
        paths = Path(scratch, "data.npz"), Path(scratch, "data.h5")
        _write_random_data(2000, *paths)
        for path in paths:  # This loads what opening imports.
            _open_dataset(path)
        print_header("transitions", "format", "CPU seconds", "peak over the data's size")
        for count in rows:
            size = _write_random_data(count, *paths)
            for path in paths:
                started = time.process_time()
                tracemalloc.start()
                _open_dataset(path)
                peak, seconds = tracemalloc.get_traced_memory()[1], time.process_time() - started
                tracemalloc.stop()
                print_row(f"{count:,}", path.suffix, f"{seconds:.2f}", f"{peak / size:.2f}")


def _open_dataset(path: Path) -> None:
    """Do what `pa.train` does with a dataset before it builds a model."""
    from parl_agents.training.spec import RunSpec

    with tempfile.TemporaryDirectory() as out:
        RunSpec.new("iql", HOPPER, None, out, trust=False, settings={"dataset": path, "held_out": 0.1})


def _write_random_data(rows: int, npz: Path, hdf5: Path) -> int:
    """Write the same transitions in both formats, and return their size in bytes."""
    import h5py

    random = np.random.default_rng(0)
    shapes = {"observations": (rows, 11), "actions": (rows, 3), "rewards": (rows,)}
    arrays = {key: random.random(shape, np.float32) for key, shape in shapes.items()}
    arrays |= {"terminals": np.arange(rows) % 1000 == 300, "timeouts": np.arange(rows) % 1000 == 999}
    np.savez(npz, **arrays)
    with h5py.File(hdf5, "w") as file:
        file.update(arrays)
    return sum(array.nbytes for array in arrays.values())


if __name__ == "__main__":
    commands.run()
