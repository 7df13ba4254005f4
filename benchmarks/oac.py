"""OAC against SAC on HalfCheetah, each with its recipe.

python benchmarks/oac.py [--steps 100000] [--seeds 0 1 2]
"""

import argparse
import tempfile

import parl_agents as pa

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for name in ("oac", "sac"):
            with tempfile.TemporaryDirectory() as out:
                pa.train(
                    name, "HalfCheetah-v5", steps=arguments.steps, seed=seed, out=out, quiet=True, actors=0
                )
                print(f"{name}, seed {seed}: return {pa.evaluate(out, 5).mean_return:.0f}", flush=True)
