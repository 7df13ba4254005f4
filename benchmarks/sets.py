"""Policies that pick from a set, on more entities than they were trained on."""

import tempfile
import time
from collections.abc import Callable

import numpy as np
from common import SEEDS, SET, Commands, Settings, option, print_header, print_row
from tasks import Tours, nearest_city

import parl_agents as pa

commands = Commands(__doc__)
TOURS = 2000


def _mean_length(choose: Callable[[dict], np.ndarray], cities: int) -> float:
    """Return the mean length of a policy's tours, always through the same cities."""
    env = Tours(TOURS, cities)
    (obs, _), total = env.reset(seed=12345), 0.0
    for _ in range(cities):
        obs, reward, *_ = env.step(choose(obs))
        total -= reward.mean()
    return total


@commands.add(SEEDS, SET, option("--cities", "the sizes, of which the first is trained on", default=[10, 20]))
def tours(seeds: list[int], changes: Settings, cities: list[int]) -> None:
    """Compare PPO's pointer with the nearest-city rule, by the mean length of 2,000 tours."""
    print_header("policy", *(f"{count} cities" for count in cities), "steps", "CPU seconds")
    greedy = {count: _mean_length(nearest_city, count) for count in cities}
    print_row("nearest city", *(f"{length:.3f}" for length in greedy.values()), "", "")
    for seed in seeds:
        settings = {
            "encoder": "attention",
            "pointer": "cities",
            "env_kwargs": {"cities": cities[0]},
        } | changes
        with tempfile.TemporaryDirectory() as out:
            started = time.process_time()
            run = pa.train("ppo", Tours, seed=seed, out=out, quiet=True, **settings)
            seconds = time.process_time() - started
        lengths = {count: _mean_length(run.agent.predict, count) for count in cities}
        cells = (f"{lengths[count]:.3f} ({lengths[count] / greedy[count] - 1:+.1%})" for count in cities)
        print_row(f"PPO, seed {seed}", *cells, f"{run.summary['steps']:,}", f"{seconds:.0f}")


if __name__ == "__main__":
    commands.run()
