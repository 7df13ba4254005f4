"""The share of an off-policy run's time that goes into checkpoints, with the replay buffer's increments.

python benchmarks/saving.py [CASE ...] [--minutes 3] [--folder DIR]
"""

import argparse
import tempfile

import parl_agents as pa

CASES = {
    "cartpole": ("dqn", "CartPole-v1", {"prioritized": True}),
    "cheetah": ("sac", "HalfCheetah-v5", {}),
    "pong": ("dqn", "PongNoFrameskip-v4", {}),
    "pong-84": ("dqn", "PongNoFrameskip-v4", {"frame_size": 84}),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--minutes", type=float, default=3.0, help="for each case")
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    arguments = parser.parse_args()
    print("| case | steps | replay files, MB | saving, s | share of the run |\n|---|---|---|---|---|")
    for name in arguments.cases or CASES:
        algorithm, env, settings = CASES[name]
        with tempfile.TemporaryDirectory(dir=arguments.folder) as out:
            run = pa.train(
                algorithm, env, steps="100M", minutes=arguments.minutes, out=out, quiet=True, **settings
            )
            size = sum(path.stat().st_size for path in run.dir.glob("replay/*/*"))
        steps, saving, seconds = (run.summary[key] for key in ("steps", "saving_seconds", "seconds"))
        print(
            f"| {name} | {steps:,} | {size / 1e6:,.0f} | {saving:.2f} | {saving / seconds:.2%} |", flush=True
        )
