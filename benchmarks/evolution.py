"""Evolution strategies on Swimmer-v5 with the recipe, for twenty minutes at most.

python benchmarks/evolution.py --seeds 0 1 2
"""

import argparse
import tempfile

import parl_agents as pa

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    for seed in parser.parse_args().seeds:
        with tempfile.TemporaryDirectory() as out:
            summary = pa.train("es", "Swimmer-v5", seed=seed, minutes=20, out=out, quiet=True).summary
            score = pa.evaluate(out).mean_return
        print(
            f"seed {seed}: {score:.0f} after {summary['steps']:,} steps and {summary['seconds']:.0f} s",
            flush=True,
        )
