"""Classic control with the velocities hidden, so that a policy needs a memory."""

import gymnasium
import numpy as np


def _showing(env_id: str, shown: list[int]) -> gymnasium.Env:
    env = gymnasium.make(env_id)
    space = gymnasium.spaces.Box(env.observation_space.low[shown], env.observation_space.high[shown])
    return gymnasium.wrappers.TransformObservation(env, lambda obs: np.take(obs, shown), space)


def cartpole() -> gymnasium.Env:
    return _showing("CartPole-v1", [0, 2])


def pendulum() -> gymnasium.Env:
    return _showing("Pendulum-v1", [0, 1])
