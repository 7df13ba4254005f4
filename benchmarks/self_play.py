"""Self-play with the default settings, and then games against scripted players, by side.

python benchmarks/self_play.py tictactoe connect_four --seeds 0 1 2 [--set KEY=VALUE]
"""

import argparse
import tempfile
import time

import board_players

import parl_agents as pa
from parl_agents.config import config_file

GAMES = {
    "tictactoe": ("classic/tictactoe_v3", {"perfect": board_players.perfect}),
    "connect_four": (
        "classic/connect_four_v3",
        {"random": "random", "takes and blocks": board_players.takes_and_blocks},
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="+", choices=GAMES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--algorithm", default="ppo")
    parser.add_argument("--set", action="append", default=[])
    given = parser.parse_args()
    settings = config_file.with_assignments({}, given.set)
    for game in given.games:
        env, opponents = GAMES[game]
        for seed in given.seeds:
            with tempfile.TemporaryDirectory() as folder:
                started = time.process_time()
                run = pa.train(given.algorithm, env, out=folder, seed=seed, quiet=True, **settings)
                print(
                    f"{game}, seed {seed}: {run.summary['steps']:,} steps, "
                    f"rating {run.summary['rating']:.0f}, "
                    f"{time.process_time() - started:.0f} s of CPU time, {run.summary['seconds']:.0f} s"
                )
                for name, opponent in opponents.items():
                    outcomes = pa.evaluate(folder, given.episodes, opponent=opponent).outcomes
                    for side, own in (("first", outcomes[::2]), ("second", outcomes[1::2])):
                        won, drawn, lost = map(own.count, (1, 0, -1))
                        print(
                            f"  moving {side} against {name}: {won} won, {drawn} drawn, {lost} lost",
                            flush=True,
                        )


if __name__ == "__main__":
    main()
