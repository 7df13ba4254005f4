"""Hindsight replay with default settings: the share of 100 greedy episodes that reach their goal.

python benchmarks/goals.py bits --seeds 0 1 2 [--set hindsight=false]
python benchmarks/goals.py maze --seeds 0 1 2       # needs gymnasium-robotics
"""

import argparse
import tempfile
import time

import gymnasium
import numpy as np
import yaml

import parl_agents as pa


class BitFlipping(gymnasium.Env):
    """Andrychowicz et al. (2017): turn random bits into other random bits, in as many flips as there are."""

    def __init__(self, bits: int = 15) -> None:
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = gymnasium.spaces.Dict(
            {key: gymnasium.spaces.MultiBinary(bits) for key in keys}
        )
        self.action_space, self._bits = gymnasium.spaces.Discrete(bits), bits

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state, self._goal = self.np_random.integers(2, size=(2, self._bits), dtype=np.int8)
        self._flips = 0
        return self._observed(), {}

    def step(self, action):
        self._state[action] ^= 1
        self._flips += 1
        reward = float(self.compute_reward(self._state, self._goal, {}))
        return self._observed(), reward, reward == 0, self._flips == self._bits, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(achieved_goal != desired_goal).any(-1).astype(np.float32)

    def _observed(self):
        return {
            "observation": self._state.copy(),
            "achieved_goal": self._state.copy(),
            "desired_goal": self._goal,
        }


TASKS = {
    "bits": ("dqn", BitFlipping, "is_success"),
    "maze": ("sac", "gymnasium_robotics:PointMaze_UMaze-v3", "success"),
}


def success_rates(agent, env, key: str, episodes: int = 100) -> tuple[float, float]:
    """At the goal at some step, and at the last."""
    outcomes = []
    for seed in range(episodes):
        (obs, _), reached, over = env.reset(seed=10_000 + seed), [], False
        while not over:
            action = agent.predict({name: part[None] for name, part in obs.items()})[0]
            obs, _, terminated, truncated, info = env.step(action)
            reached.append(info[key])
            over = terminated or truncated
        outcomes.append((any(reached), reached[-1]))
    return tuple(np.mean(outcomes, 0).tolist())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    changes = {key: yaml.safe_load(value) for key, value in (one.split("=", 1) for one in arguments.set)}
    algorithm, env, key = TASKS[arguments.task]
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as out:
            started, settings = time.process_time(), {"hindsight": True, "steps": 100_000} | changes
            run = pa.train(algorithm, env, seed=seed, out=out, quiet=True, **settings)
            seconds = time.process_time() - started
            ever, at_the_end = success_rates(run.agent, pa.make_env(run.dir, env=env), key)
        print(f"seed {seed} {changes}: {ever:.0%}, {at_the_end:.0%} at the end, {seconds:.0f} s", flush=True)
