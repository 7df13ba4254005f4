"""DQN with its recipe on CartPole without velocities: the mean return of 20 greedy episodes.

python benchmarks/replay_memory.py --seeds 0 1 2 [--set memory=none]
"""

import argparse
import tempfile
import time

import hidden
import yaml

import parl_agents as pa

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    changes = {key: yaml.safe_load(value) for key, value in (one.split("=", 1) for one in arguments.set)}
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as out:
            started, settings = time.process_time(), {"memory": "lstm"} | changes
            run = pa.train("dqn", hidden.cartpole, seed=seed, out=out, quiet=True, **settings)
            seconds, result = time.process_time() - started, pa.evaluate(run.dir, 20)
        print(f"seed {seed} {changes}: {result.mean_return:.0f}, {seconds:.0f} s", flush=True)
