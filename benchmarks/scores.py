"""Trains with the shipped recipes, and prints each seed's result beside random play.

    python benchmarks/scores.py 'pong-*' 'hidden-*' --jobs 2

Other tasks are in suite.py and games.py. Runs that are already in --runs are reported and not trained again.
"""

import argparse
import fnmatch
import functools
import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import parl_agents as pa
from parl_agents.envs import Environment

EPISODES = 20
HERE = Path(__file__).parent


class Case(NamedTuple):
    algorithm: str
    env: str
    flags: str
    seeds: int
    measure: str


PONG, SOLVE = "PongNoFrameskip-v4", "--until-return 18"
# A synchronous algorithm learns the same with any number of actors, so each of these takes one core.
ALONE = "--actors 0"
CASES = {
    "pong-ppo": Case("ppo", PONG, SOLVE, 10, "steps to solve"),
    "pong-impala": Case("impala", PONG, SOLVE, 5, "steps to solve"),
    "pong-a2c": Case("a2c", PONG, SOLVE, 1, "steps to solve"),
    **{
        f"HalfCheetah-{algorithm}": Case(algorithm, "HalfCheetah-v5", "--steps 1M", 3, "final policy")
        for algorithm in ("a3c", "impala")
    },
    **{
        f"InvertedPendulum-{algorithm}": Case(
            algorithm, "InvertedPendulum-v5", f"--steps 300k {flags}", 3, "final policy"
        )
        for algorithm, flags in {"ppo": ALONE, "a2c": ALONE, "a3c": "", "impala": ""}.items()
    },
    **{
        f"hidden-cartpole-{memory}": Case(
            "ppo", "hidden:cartpole", f"--steps 150k --set memory={memory}", 3, "final policy"
        )
        for memory in ("none", "lstm", "gru", "transformer", "latent")
    },
    "hidden-pendulum-lstm": Case("ppo", "hidden:pendulum", "--set memory=lstm", 3, "100 episodes"),
    **{
        f"{task}-{critic}": Case(
            "ppo",
            f"mpe2:mpe/simple_{task}_v4",
            f"--set central_critic={critic == 'central'}",
            3,
            "100 episodes",
        )
        for task in ("spread", "speaker_listener")
        for critic in ("central", "independent")
    },
    "pong-dqn": Case("dqn", PONG, f"{SOLVE} {ALONE}", 1, "steps to solve"),
    "CartPole-reinforce": Case("reinforce", "CartPole-v1", "--steps 500k", 3, "final policy"),
    "grid-reinforce": Case("reinforce", "GridNavigation-v0", "--steps 150k", 3, "arrivals in %"),
}


def train(case: Case, seed: int, out: Path) -> None:
    if not (out / "summary.json").exists():
        command = [
            "train",
            case.algorithm,
            case.env,
            *case.flags.split(),
            "--seed",
            str(seed),
            "--out",
            str(out.absolute()),
        ]
        subprocess.run(
            [sys.executable, "-m", "parl_agents", *command], check=True, stdout=sys.stderr, cwd=HERE
        )


def result(case: Case, out: Path) -> float:
    summary = json.loads((out / "summary.json").read_text())
    if summary["status"] not in ("finished", "reached_return"):
        raise SystemExit(f"{out} did not run to its end. Remove it, and it is trained again.")
    if case.measure == "steps to solve":
        return summary["steps"] if summary["status"] == "reached_return" else float("inf")
    if case.measure == "arrivals in %":
        limit = pa.make_env(out).spec.max_episode_steps
        return 100 * statistics.fmean(length < limit for length in pa.evaluate(out, 500).lengths)
    return pa.evaluate(out, 100 if case.measure == "100 episodes" else EPISODES).mean_return


@functools.cache
def random_team_play(env_id: str) -> float:
    """For each agent."""
    env, total = Environment(env_id).make(), 0.0
    for seed in range(100):
        env.reset(seed=seed)
        for number, agent in enumerate(env.agents):
            env.action_space(agent).seed(1000 * number + seed)
        while env.agents:
            total += statistics.fmean(
                env.step({one: env.action_space(one).sample() for one in env.agents})[1].values()
            )
    return total / 100


@functools.cache
def random_play(env_id: str) -> float:
    if (environment := Environment(env_id)).agents:
        return random_team_play(env_id)
    env = environment.make()
    env.action_space.seed(0)
    total = 0.0
    env.reset(seed=0)
    for _ in range(EPISODES):
        while True:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total += float(reward)
            if terminated or truncated:
                env.reset()
                break
    return total / EPISODES


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", help=f"patterns over: {', '.join(CASES)}")
    parser.add_argument("--runs", type=Path, default=Path("runs/scores"))
    parser.add_argument("--seeds", type=int, help="how many (default: the case's own)")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    arguments = parser.parse_args()
    chosen = {
        name: case
        for name, case in CASES.items()
        if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.cases)
    }
    if not chosen:
        parser.error("no case matches")
    folders = {
        name: [
            arguments.runs / name / str(arguments.first_seed + i)
            for i in range(arguments.seeds or case.seeds)
        ]
        for name, case in chosen.items()
    }
    with ThreadPoolExecutor(arguments.jobs) as pool:
        jobs = [
            pool.submit(train, chosen[name], int(out.name), out) for name in chosen for out in folders[name]
        ]
    for job in jobs:
        job.result()

    print("| case | measure | each seed | mean | median | return of random play |\n|---|---|---|---|---|---|")
    for name, case in chosen.items():
        results = [result(case, out) for out in folders[name]]
        each = "; ".join(f"{value:,.1f}" for value in results)
        middle = f"{statistics.fmean(results):,.1f} | {statistics.median(results):,.1f}"
        print(f"| {name} | {case.measure} | {each} | {middle} | {random_play(case.env):,.1f} |", flush=True)
