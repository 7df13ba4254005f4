"""`learn` of parl_agents.compat against PARL's own, on models and batches of the sizes of PARL's examples.

    python benchmarks/compat.py

Both run in one process, so PARL too has our choice of MKL's kernels and of glibc's thresholds.
The two take turns, and each figure is the best of the rounds.
"""

import time

from parl_agents import compat  # isort: skip (before Paddle and PARL)

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

OBS, ACTIONS, ROUNDS, SECONDS = 17, 6, 15, 0.15


class MLP(compat.Model):
    def __init__(self, inputs, width, outputs):
        super().__init__()
        self.l1, self.l2, self.l3 = (
            nn.Linear(inputs, width),
            nn.Linear(width, width),
            nn.Linear(width, outputs),
        )

    def forward(self, x):
        return self.l3(F.relu(self.l2(F.relu(self.l1(x)))))


class Control(compat.Model):
    def __init__(self, gaussian):
        super().__init__()
        self.gaussian, self.actor = gaussian, MLP(OBS, 256, ACTIONS * (1 + gaussian))
        self.critics = nn.LayerList([MLP(OBS + ACTIONS, 256, 1) for _ in range(2)])

    def policy(self, obs):
        return self.actor(obs).clip(-20, 2).chunk(2, 1) if self.gaussian else self.actor(obs).tanh()

    def value(self, obs, action):
        return [critic(paddle.concat([obs, action], 1)) for critic in self.critics]

    def Q1(self, obs, action):
        return self.critics[0](paddle.concat([obs, action], 1))

    def get_actor_params(self):
        return self.actor.parameters()

    def get_critic_params(self):
        return self.critics.parameters()


def batch(size, obs, action):
    return (
        paddle.randn([size, obs]),
        action,
        paddle.randn([size, 1]),
        paddle.randn([size, obs]),
        paddle.zeros([size, 1]),
    )


def milliseconds(learn, arguments):
    """Of one call: on the clock, and of CPU time."""
    calls, start, cpu = 0, time.perf_counter(), time.process_time()
    while time.process_time() - cpu < SECONDS:
        learn(*arguments)
        calls += 1
    return 1000 * (time.perf_counter() - start) / calls, 1000 * (time.process_time() - cpu) / calls


def main():
    import parl

    control = batch(256, OBS, paddle.uniform([256, ACTIONS]))
    cases = {
        "DQN": (lambda: MLP(4, 128, 2), (0.99, 5e-4), batch(64, 4, paddle.randint(0, 2, [64, 1], "int32"))),
        "TD3": (lambda: Control(False), (0.99, 0.005, 3e-4, 3e-4), control),
        "SAC": (lambda: Control(True), (0.99, 0.005, 0.2, 3e-4, 3e-4), control),
    }
    print("| algorithm | PARL, ms | ours, ms | ratio | ratio of CPU time |\n|---|---|---|---|---|")
    for name, (model, arguments, data) in cases.items():
        both = [getattr(home, name)(model(), *arguments).learn for home in (parl.algorithms, compat)]
        for learn in both * 8:
            learn(*data)
        theirs, ours = np.min([[milliseconds(learn, data) for learn in both] for _ in range(ROUNDS)], 0)
        print(
            f"| {name} | {theirs[0]:.2f} | {ours[0]:.2f} | "
            + " | ".join(f"{r:.1f}" for r in theirs / ours)
            + " |"
        )


if __name__ == "__main__":
    main()
