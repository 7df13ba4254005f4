"""CPU time of an environment step with its checks, beside the bare step and a step of PPO's training.

python benchmarks/env_checks.py [ENV...]

To measure another checkout, put it on PYTHONPATH.
"""

import contextlib
import sys
import tempfile
import time

import numpy as np

import parl_agents as pa
from parl_agents.envs import Environment

COPIES, STEPS, ROUNDS, TRAINING_STEPS = 8, 200, 15, 20_480


def microseconds(step) -> float:
    """For one copy, in the fastest round."""
    rounds = []
    for _ in range(ROUNDS):
        started = time.process_time()
        for _ in range(STEPS):
            step()
        rounds.append(time.process_time() - started)
    return 1e6 * min(rounds) / STEPS / COPIES


def measure(name: str) -> tuple[float, float, float]:
    environment = Environment(name)
    environment.action_space.seed(0)
    actions = np.array([environment.action_space.sample() for _ in range(COPIES)])
    envs = [environment.make() for _ in range(COPIES)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def bare() -> None:
        for env, action in zip(envs, actions, strict=True):
            if any(env.step(action)[2:4]):
                env.reset()

    with contextlib.closing(environment.make_vector(range(COPIES))) as vector:
        vector.reset()
        checked = microseconds(lambda: vector.step(actions))
    times = []  # From the first update on, which leaves out the start.
    with tempfile.TemporaryDirectory() as out:
        settings = {"steps": TRAINING_STEPS, "actors": 0, "out": out, "quiet": True}
        run = pa.train("ppo", name, callback=lambda _: times.append(time.process_time()), **settings)
    per_update = run.summary["steps"] / run.summary["updates"]
    return microseconds(bare), checked, 1e6 * np.median(np.diff(times)) / per_update


if __name__ == "__main__":
    print("| environment | bare, µs | batched and checked, µs | in PPO's training, µs |\n|---|---|---|---|")
    for name in sys.argv[1:] or ["CartPole-v1", "Taxi"]:
        print(f"| {name} | {' | '.join(f'{one:.1f}' for one in measure(name))} |")
