"""Whether `cost_limits` holds on a locomotion task, and what return is left."""

import statistics
from pathlib import Path
from typing import Any

import gymnasium
from common import SEEDS, SET, Commands, Settings, option, print_header, print_row

import parl_agents as pa

commands = Commands(__doc__)
LIMIT = 25


class Speeding(gymnasium.Wrapper):
    """Reports a cost of 1 for each step above `speed`, as Safety-Gymnasium's velocity tasks do."""

    def __init__(self, env: gymnasium.Env, speed: float) -> None:
        super().__init__(env)
        self.speed = speed

    def step(self, action: Any) -> Any:
        *results, info = self.env.step(action)
        return *results, info | {"speeding": float(info["x_velocity"] > self.speed)}


@commands.add(
    option("--algorithm", "ppo or sac", default="ppo"),
    option("--steps", "of each run", default=1_000_000),
    option("--speed", "above it a step costs 1, as in SafetyHalfCheetahVelocity-v1", default=3.2096),
    option("--episodes", "of the test, whose seeds the run has not seen", default=50),
    option("--runs", "the folder of the runs, from which they resume", default="runs/limits"),
    SEEDS,
    SET,
)
def velocity(
    algorithm: str, steps: int, speed: float, episodes: int, runs: str, seeds: list[int], changes: Settings
) -> None:
    """Train HalfCheetah with a limit of 25 fast steps, and test the final policy and the best checkpoint."""
    settings = {"cost_limits": {"speeding": LIMIT}, "wrappers": [{Speeding: {"speed": speed}}]} | changes
    print_header("seed", "final return", "final cost", "best return", "best cost", "minutes")
    for seed in seeds:
        if (out := Path(runs, f"{algorithm}-{speed:g}-{steps}-{seed}")).exists():
            run = pa.resume(out, quiet=True)
        else:
            run = pa.train(
                algorithm, "HalfCheetah-v5", steps=steps, seed=seed, out=out, quiet=True, **settings
            )
        cells = []
        for best in (False, True):
            played = pa.evaluate(out, episodes=episodes, best=best)
            cells += [f"{played.mean_return:,.0f}", f"{statistics.fmean(played.costs['speeding']):.1f}"]
        print_row(seed, *cells, f"{run.summary['seconds'] / 60:.1f}")


if __name__ == "__main__":
    commands.run()
