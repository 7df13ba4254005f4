"""What the exploration bonuses learn where rewards are rare, beside random network distillation.

python benchmarks/bonuses.py scores ppo MiniGrid-DoorKey-8x8-v0 --steps 500000
"""

import tempfile
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import paddle
from common import SEEDS, SET, Commands, Settings, listed, option, print_header, print_row
from paddle import nn

import parl_agents as pa
from parl_agents.agents import Bonus

commands = Commands(__doc__)


class Distillation(Bonus):
    """Pays the error with which a network predicts a fixed random one (Burda et al., 2019)."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        super().__init__(observation_space, action_space)
        is_dict = isinstance(observation_space, gymnasium.spaces.Dict)
        self.keys = list(observation_space.spaces) if is_dict else []
        parts = [observation_space[key] for key in self.keys] or [observation_space]
        size = sum(int(np.prod(part.shape)) for part in parts)
        self.target, self.predictor = (
            nn.Sequential(nn.Linear(size, 128), nn.ReLU(), nn.Linear(128, 64)) for _ in range(2)
        )
        self.optimizer = paddle.optimizer.SGD(0.05, parameters=self.predictor.parameters())
        self.sums = np.zeros((3, size))

    def __call__(self, rollout: Any) -> np.ndarray:
        parts = [rollout.obs[key] for key in self.keys] or [rollout.obs]
        x = np.concatenate([part[1:].reshape(rollout.valid.size, -1) for part in parts], 1, dtype=float)
        self.sums += [(x**power).sum(0) for power in range(3)]
        mean, square = self.sums[1:] / self.sums[0]
        x = paddle.to_tensor(((x - mean) / np.sqrt(abs(square - mean**2) + 1e-12)).clip(-5, 5), "float32")
        errors = []
        for piece in x.chunk(4):
            errors.append((self.predictor(piece) - self.target(piece).detach()).square().mean(1))
            errors[-1].sum().scale(16 / len(piece)).backward()
            self.optimizer.step()
            self.optimizer.clear_grad()
        return paddle.concat(errors).numpy().reshape(rollout.valid.shape) * ~rollout.first[1:]

    def get_state(self) -> dict[str, np.ndarray]:
        return {"sums": self.sums} | {str(i): one.numpy() for i, one in enumerate(self._parameters())}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.sums = state["sums"].copy()
        for i, one in enumerate(self._parameters()):
            one.set_value(state[str(i)])

    def _parameters(self) -> list[paddle.Tensor]:
        return [*self.target.parameters(), *self.predictor.parameters()]


BONUSES = {"none": False, "counts": True, "episodic": "episodic", "distillation": Distillation}


@commands.add(
    option("algorithm", "ppo, impala or dqn"),
    option("envs", "the ids of the tasks", nargs="+"),
    option("--steps", "of each run", default=200_000),
    option("--bonuses", "the bonuses to compare", default=list(BONUSES), choices=list(BONUSES)),
    SEEDS,
    SET,
)
def scores(
    algorithm: str, envs: list[str], steps: int, bonuses: list[str], seeds: list[int], changes: Settings
) -> None:
    """Train with each bonus. A score is the mean return of a run's last 100 training episodes."""

    def score(env: str, bonus: str, seed: int) -> float:
        returns: list[float] = []
        with tempfile.TemporaryDirectory() as out:
            pa.train(
                algorithm,
                env,
                **{"steps": steps, "seed": seed, "intrinsic_reward": BONUSES[bonus]} | changes,
                callback=lambda update: returns.extend(one.score for one in update.episodes),
                out=out,
                quiet=True,
            )
        return float(np.mean(returns[-100:]))

    print_header("task", *bonuses)
    for env in envs:
        print_row(env, *(listed([score(env, bonus, seed) for seed in seeds], ".3g") for bonus in bonuses))


if __name__ == "__main__":
    commands.run()
