"""IMPALA's learner alone in speed.py, on one batch of random frames: ours, or PARL's on stock layers."""

import itertools
import os
from collections.abc import Callable

import numpy as np
from clock import Clock, given

STEPS, ENVS, ACTIONS = 16, 16, 6
FRAMES = np.random.randint(256, size=(STEPS, ENVS, 4, 42, 42), dtype=np.uint8)


def ours(precision: str) -> Callable[[], object]:
    from gymnasium import spaces

    from parl_agents.agents import PolicyAgent
    from parl_agents.algorithms import IMPALA
    from parl_agents.data.rollout import Experience, Rollout
    from parl_agents.models import DefaultModel

    both = spaces.Box(0, 255, FRAMES.shape[2:], np.uint8), spaces.Discrete(ACTIONS)
    model = DefaultModel(*both, encoder="small", precision=precision)
    agent = PolicyAgent(IMPALA(model), *both, frame_normalization="scale")
    zeros = np.zeros((STEPS - 1, ENVS), np.float32)  # On both sides, the last frames only bootstrap.
    never, extras = zeros > 0, {"log_prob": zeros - np.float32(np.log(ACTIONS))}
    first = np.zeros((STEPS, ENVS), bool)
    rollout = Rollout(FRAMES, first, zeros.astype(np.int64), zeros + 1, never, never, ~never, extras)
    return lambda: agent.update(Experience(zeros.size, [], rollouts=[rollout]))


def parls() -> Callable[[], object]:
    """Nothing of ours is imported, so Paddle runs as it does for PARL's users."""
    os.environ["PARL_BACKEND"] = "paddle"
    import paddle
    import parl
    from paddle import nn

    class Model(parl.Model):
        def __init__(self) -> None:
            super().__init__()
            convolutions = nn.Conv2D(4, 16, 4, 2), nn.ReLU(), nn.Conv2D(16, 32, 4, 2), nn.ReLU()
            norm = nn.LayerNorm(256, weight_attr=False, bias_attr=False)
            self.trunk = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(2592, 256), norm, nn.ReLU())
            self.actor, self.critic = nn.Linear(256, ACTIONS), nn.Linear(256, 1)

        def policy(self, obs: paddle.Tensor) -> paddle.Tensor:
            return self.actor(self.trunk(obs / 255))

        def value(self, obs: paddle.Tensor) -> paddle.Tensor:
            return self.critic(self.trunk(obs / 255)).squeeze(1)

    algorithm, count = parl.algorithms.IMPALA(Model(), STEPS, 0.99, 0.5, 1.0, 1.0), STEPS * ENVS
    batch = (
        (FRAMES.reshape(count, 4, 42, 42), "float32"),
        (np.zeros(count), "int64"),
        (np.zeros((count, ACTIONS)), "float32"),
        (np.ones(count), "float32"),
        (np.zeros(count), "bool"),
    )
    return lambda: algorithm.learn(*(paddle.to_tensor(x.astype(dtype)) for x, dtype in batch), 1e-3, -0.01)


if __name__ == "__main__":
    s, clock = given(), Clock()
    update = ours(s["precision"]) if "precision" in s else parls()
    for updates in itertools.count(1):
        update()
        if clock.is_done(updates * (STEPS - 1) * ENVS):
            break
