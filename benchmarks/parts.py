"""What single parts of the package cost: the start, environments, the replay buffer, saving and the tools."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import psutil
import yaml
from common import (
    CLI,
    SEEDS,
    Commands,
    listed,
    names_option,
    option,
    print_header,
    print_row,
    run_measured,
    time_shortest_run,
)

import parl_agents as pa
from parl_agents.actors import start_actors
from parl_agents.agents import PolicyAgent, ReplayAgent
from parl_agents.algorithms import DQN, PPO
from parl_agents.envs import Environment
from parl_agents.models import DefaultModel, QModel

commands = Commands(__doc__)


@commands.add(option("--rounds", "how often each command runs", default=5))
def start(rounds: int) -> None:
    """Time PPO's shortest run beside `import paddle` alone. Run nothing else meanwhile."""
    imports, runs = [], []
    for _ in range(rounds):
        bare = run_measured([sys.executable, "-c", "import paddle"], stderr=subprocess.DEVNULL)
        imports.append(bare.seconds)
        runs.append(time_shortest_run().seconds)
    print_header("command", "seconds in each round", "ratio of medians")
    for name, times in {"import paddle": imports, "a whole run": runs}.items():
        print_row(name, listed(times, ".2f"), f"{statistics.median(times) / statistics.median(imports):.2f}")


@commands.add(
    option("--envs", "how many run in parallel", default=256),
    option("--rollouts", "how many are timed, of 32 steps each; the median counts", default=12),
    SEEDS,
)
def vector(envs: int, rollouts: int, seeds: list[int]) -> None:
    """Compare collecting on Gymnasium's NumPy-vectorised CartPole with collecting on single environments.

    PPO's policy is untrained, so episodes are short and many end in each step. The times are CPU times.
    """

    def steps_per_second(source: Any, seed: int) -> float:
        env, rates = Environment(source), []
        spaces = env.observation_space, env.action_space
        algorithm = PPO(DefaultModel(*spaces))
        agent = PolicyAgent(algorithm, *spaces, normalize_observations=True, scale_rewards=True)
        with start_actors(agent, lambda: agent, env, seed=seed, num_envs=envs, rollout_steps=32) as actors:
            for _ in range(rollouts):
                started = time.process_time()
                steps = actors.next().steps
                rates.append(steps / (time.process_time() - started))
        return statistics.median(rates)

    print_header("seed", "single, steps/s", "vectorised, steps/s", "ratio")
    for seed in seeds:
        single = steps_per_second("CartPole-v1", seed)
        batched = steps_per_second(gymnasium.make_vec("CartPole-v1", envs), seed)
        print_row(seed, f"{single:,.0f}", f"{batched:,.0f}", f"{batched / single:.1f}")


@commands.add(
    option("names", "the environments (default: CartPole-v1 Taxi)", nargs="*", metavar="env"),
    option("--rounds", "how often 200 steps are timed; the fastest counts", default=15),
    option("--steps", "the length of PPO's run", default=20_480),
)
def checks(names: list[str], rounds: int, steps: int) -> None:
    """Compare the CPU time of a checked environment step with a bare step, and with a step of training."""
    print_header("environment", "bare, µs", "batched and checked, µs", "in PPO's training, µs")
    for name in names or ["CartPole-v1", "Taxi"]:
        seconds = *_time_env_steps(name, rounds), _time_training_step(name, steps)
        print_row(name, *(f"{1e6 * one:.1f}" for one in seconds))


def _time_env_steps(name: str, rounds: int, count: int = 8) -> tuple[float, float]:
    """Return the CPU seconds of one environment's step, without and with batching and checks."""
    environment = Environment(name)
    environment.action_space.seed(0)
    actions = np.array([environment.action_space.sample() for _ in range(count)])
    envs = [environment.make() for _ in range(count)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def step_bare() -> None:
        for env, action in zip(envs, actions, strict=True):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    def fastest(step: Callable[[], object]) -> float:
        return min(timeit.repeat(step, timer=time.process_time, repeat=rounds, number=200)) / 200 / count

    with contextlib.closing(environment.make_vector(range(count))) as batch:
        batch.reset()
        return fastest(step_bare), fastest(lambda: batch.step(actions))


def _time_training_step(name: str, steps: int) -> float:
    """Return the CPU seconds for one step of training, from the first update on."""
    marks = []
    with tempfile.TemporaryDirectory() as out:
        settings = {"steps": steps, "actors": 0, "out": out, "quiet": True}
        run = pa.train("ppo", name, callback=lambda _: marks.append(time.process_time()), **settings)
    return np.median(np.diff(marks)) * run.summary["updates"] / run.summary["steps"]


@commands.add(option("--steps", "the size of the buffer; each step takes 7 kB", default=1_000_000))
def buffer(steps: int) -> None:
    """Measure the memory of a process whose replay buffer is full of Atari frames of 84×84."""
    env = Environment("PongNoFrameskip-v4")
    spaces = env.observation_space, env.action_space
    algorithm = DQN(QModel(*spaces), buffer_size=steps, learning_starts=steps, prioritized=True)
    agent = ReplayAgent(algorithm, *spaces, frame_stack=4)
    with start_actors(agent, lambda: agent, env, num_envs=2, rollout_steps=500) as actors:
        experience = actors.next()
    repeats = steps // experience.steps
    for _ in range(repeats):  # The same steps take as much room as new ones would.
        agent.update(experience)
    print(f"{repeats * experience.steps:,} steps, {psutil.Process().memory_info().rss / 1e9:.2f} GB")


SAVING_CASES = {
    "cartpole": ("dqn", "CartPole-v1", {"prioritized": True}),
    "pong": ("dqn", "PongNoFrameskip-v4", {"frame_size": 84}),
}


@commands.add(
    names_option("cases", SAVING_CASES, "the runs (default: all)"),
    option("--minutes", "the length of each run", default=3.0),
    option("--folder", "a folder on the disk to measure (default: the temporary folder)"),
)
def saving(cases: list[str], minutes: float, folder: str | None) -> None:
    """Measure the share of an off-policy run's time that checkpoints take, with their replay files."""
    print_header("case", "steps", "replay files, MB", "saving, s", "share of the run")
    for name in cases or SAVING_CASES:
        algorithm, env, settings = SAVING_CASES[name]
        with tempfile.TemporaryDirectory(dir=folder) as out:
            run = pa.train(algorithm, env, steps="100M", minutes=minutes, out=out, quiet=True, **settings)
            size = sum(path.stat().st_size for path in run.dir.glob("replay/*/*"))
        steps, spent, seconds = (run.summary[key] for key in ("steps", "saving_seconds", "seconds"))
        print_row(name, f"{steps:,}", f"{size / 1e6:,.0f}", f"{spent:.2f}", f"{spent / seconds:.2%}")


@commands.add(
    option("--runs", "how many are plotted", default=20),
    option("--episodes", "how many each run has", default=100_000),
)
def plot(runs: int, episodes: int) -> None:
    """Measure the time and the memory of `parl-agents plot`, on two groups of made-up runs."""
    with tempfile.TemporaryDirectory() as out:
        pa.train("ppo", "CartPole-v1", steps=1, out=out, quiet=True)
        config = yaml.safe_load(Path(out, "config.yaml").read_text())
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(runs):
            run = Path(scratch, f"run-{seed}")
            run.mkdir()
            (run / "config.yaml").write_text(yaml.safe_dump(config | {"seed": seed, "epochs": 4 + seed % 2}))
            lengths, returns = (
                random.integers(10, 500, episodes),
                random.normal(np.arange(episodes) ** 0.5, 50),
            )
            rows = np.stack([lengths.cumsum(), lengths.cumsum() / 1e3, returns, lengths], 1)
            header = "steps,seconds,return,length"
            np.savetxt(run / "episodes.csv", rows, "%d,%.3f,%.15g,%d", header=header, comments="")
        usage = run_measured([*CLI, "plot", scratch, "--out", Path(scratch, "plot.png")])
    print(f"{usage.seconds:.1f} s, {usage.gigabytes:.2f} GB")


@commands.add(option("--calls", "how many make one of five rounds", default=1000))
def export(calls: int) -> None:
    """Time the action for one HalfCheetah observation, by the agent and by its ONNX export."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as out:
        agent = pa.train("ppo", "HalfCheetah-v5", steps=1, actors=0, out=out, quiet=True).agent
        path = Path(out, "policy.onnx")
        subprocess.run([*CLI, "export", out, "--out", path], check=True, stdout=sys.stderr)
        session = onnxruntime.InferenceSession(path)

    def microseconds(call: Callable[[], object]) -> float:
        return 1e6 * statistics.median(timeit.repeat(call, number=calls, repeat=5)) / calls

    obs = np.ones((1, 17), np.float32)
    ours = microseconds(lambda: agent.predict(obs))
    exported = microseconds(lambda: session.run(None, {"obs": obs}))
    print(f"agent {ours:.0f} µs, ONNX {exported:.1f} µs, ratio {ours / exported:.1f}")


if __name__ == "__main__":
    commands.run()
