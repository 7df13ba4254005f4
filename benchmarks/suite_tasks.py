"""The tasks of `suite.py`, each behind a class that tells a recipe nothing but its spaces."""

import functools
import statistics
from typing import Any, NamedTuple

import gymnasium
import numpy as np


class Task(NamedTuple):
    env: str
    steps: int
    reference: float
    episodes: int = 20


# The references are RL Baselines3 Zoo's PPO, tuned for each task; for FrozenLake and Taxi the optimum,
# and for Breakout gymnax's PPO after 10,000,000 steps.
SMALL = {
    "CartPole": Task("CartPole-v1", 100_000, 500),
    "Acrobot": Task("Acrobot-v1", 200_000, -73.5),
    "MountainCar": Task("MountainCar-v0", 500_000, -110.4),
    "MountainCarContinuous": Task("MountainCarContinuous-v0", 100_000, 88.3),
    "Pendulum": Task("Pendulum-v1", 200_000, -172),
    "LunarLander": Task("LunarLander-v3", 500_000, 242),
    "LunarLanderContinuous": Task("LunarLanderContinuous-v3", 500_000, 271),
    "FrozenLake": Task("FrozenLake-v1", 200_000, 0.74, 200),
    "Taxi": Task("Taxi-v4", 200_000, 7.9, 50),
    "DoorKey": Task("minigrid:MiniGrid-DoorKey-5x5-v0", 100_000, 0.964),
    "Breakout": Task("MinAtar/Breakout-v1", 1_000_000, 28),
}
# The best published PPO: the Zoo's on HalfCheetah, and Tianshou's on the others.
MUJOCO = {
    "HalfCheetah": Task("HalfCheetah-v5", 1_000_000, 5819, 10),
    "Hopper": Task("Hopper-v5", 1_000_000, 2609, 10),
    "Walker2d": Task("Walker2d-v5", 1_000_000, 3589, 10),
    "Ant": Task("Ant-v5", 1_000_000, 3258, 10),
}
# No setting may be chosen by these. The references are Gymnasium's reward thresholds, or the optimum.
HELD_OUT = {
    "InvertedDoublePendulum": Task("InvertedDoublePendulum-v5", 150_000, 9100, 10),
    "Reacher": Task("Reacher-v5", 200_000, -3.75),
    "FrozenLake8x8": Task("FrozenLake8x8-v1", 200_000, 0.85, 100),
    "CliffWalking": Task("CliffWalking-v1", 100_000, -13, 1),
    "BipedalWalker": Task("BipedalWalker-v3", 500_000, 300, 10),
}
TASKS = SMALL | MUJOCO | HELD_OUT
GROUPS = {"small": SMALL, "mujoco": MUJOCO, "held-out": HELD_OUT}

# The factor and the shift of the observations, and the factor of the rewards.
UNITS = {"own": (1, 0, 1), "shifted": (100, 1000, 1), "large": (1, 0, 1000), "small": (1, 0, 0.001)}


class Anonymous(gymnasium.Env):
    """A task without its id, its class and its `info`, in the given units."""

    def __init__(self, task: str, units: str = "own") -> None:
        self._env = _make(TASKS[task].env)
        self._factor, self._shift, self._reward_factor = UNITS[units]
        self.observation_space, self.action_space = self._env.observation_space, self._env.action_space
        if self._shift:
            self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self.observation_space.shape)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        return self._converted(self._env.reset(seed=seed)[0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        obs, reward, terminated, truncated, _ = self._env.step(action)
        return self._converted(obs), self._reward_factor * reward, terminated, truncated, {}

    def _converted(self, obs: Any) -> Any:
        return (self._factor * obs + self._shift).astype(np.float32) if self._shift else obs


def _make(env_id: str) -> gymnasium.Env:
    if env_id.startswith("MinAtar") and env_id not in gymnasium.registry:
        import minatar.gym

        minatar.gym.register_envs()
    env = gymnasium.make(env_id, disable_env_checker=True)
    if env_id.startswith("minigrid"):
        from minigrid.wrappers import ImgObsWrapper

        return ImgObsWrapper(env)
    if env_id.startswith("CliffWalking"):
        return gymnasium.wrappers.TimeLimit(env, 200)
    return env


@functools.cache
def random_play(task: str) -> float:
    env, returns = Anonymous(task), []
    env.action_space.seed(0)
    for seed in range(max(10, TASKS[task].episodes // 2)):
        env.reset(seed=seed)
        total, is_over = 0.0, False
        while not is_over:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total, is_over = total + float(reward), terminated or truncated
        returns.append(total)
    return statistics.fmean(returns)
