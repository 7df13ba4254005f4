"""What the shipped recipes learn on the tasks that they were made for, and what `tune` adds.

    python benchmarks/scores.py train 'pong-*' 'hidden-*' --jobs 2

suite.py has the general recipes on tasks whose names are hidden, and on other Atari games.
"""

import csv
import fnmatch
import functools
import json
import math
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import tasks
import yaml
from common import CLI, SET, Commands, Settings, listed, option, print_header, print_row, read_summary
from gymnasium import spaces
from pettingzoo import ParallelEnv

import parl_agents as pa
from parl_agents.envs import Environment

commands = Commands(__doc__)
Figures = dict[str, float]


class TwoStep(ParallelEnv):
    """Rashid et al. (2018): the first agent chooses a game, one that pays 7 or one that pays 0, 1 or 8."""

    metadata: ClassVar = {"name": "two_step"}
    possible_agents = ("first", "second")
    state_space = spaces.Discrete(3)

    def observation_space(self, agent: str) -> spaces.Space:
        return self.state_space

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(2)

    def state(self) -> int:
        return self._game

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        self.agents, self._game = list(self.possible_agents), 0
        return self._for_each(0), self._for_each({})

    def step(self, actions: dict[str, int]) -> tuple[dict, ...]:
        is_over = self._game > 0
        if is_over:
            reward = 7 if self._game == 1 else (0, 1, 8)[sum(actions.values())]
            self.agents = []
        else:
            reward, self._game = 0, 1 + actions["first"]
        return tuple(map(self._for_each, (self._game, float(reward), is_over, False, {})))

    def _for_each(self, value: Any) -> dict[str, Any]:
        return dict.fromkeys(self.possible_agents, value)


def steps_to_solve(run: Path, env: Any, episodes: int) -> Figures:
    """Return the steps until `until_return` was reached, which are infinite if it never was."""
    summary = read_summary(run)
    return {"steps to solve": summary["steps"] if summary["status"] == "reached_return" else math.inf}


def final_return(run: Path, env: Any, episodes: int) -> Figures:
    """Return the final policy's mean return. With several agents, add that of all together."""
    result = pa.evaluate(run, episodes, env=env)
    figures = {"return": result.mean_return}
    if result.agent_returns:
        figures["return of all agents"] = sum(map(statistics.fmean, result.agent_returns.values()))
    return figures


def training_return(run: Path, env: Any, episodes: int) -> Figures:
    """Return the mean return of the last episodes of training, which is what CleanRL reports."""
    with (run / "episodes.csv").open(newline="") as file:
        returns = [float(row["return"]) for row in csv.DictReader(file)]
    return {"return in training": statistics.fmean(returns[-episodes:])}


def arrivals(run: Path, env: Any, episodes: int) -> Figures:
    """Return the share of episodes that end before the time limit."""
    limit = pa.make_env(run).spec.max_episode_steps
    return {"arrivals, %": 100 * statistics.fmean(n < limit for n in pa.evaluate(run, episodes).lengths)}


def goals_reached(key: str, run: Path, env: Any, episodes: int) -> Figures:
    """Return the shares of episodes in which `info[key]` is true at some step, and at the last."""
    agent, played = pa.load(run), pa.make_env(run, env=env)
    ever = at_the_end = 0
    for seed in range(episodes):
        obs, _ = played.reset(seed=10_000 + seed)
        reached, is_over = [], False
        while not is_over:
            action = agent.predict({name: value[None] for name, value in obs.items()})[0]
            obs, _, terminated, truncated, info = played.step(action)
            reached.append(bool(info[key]))
            is_over = terminated or truncated
        ever += any(reached)
        at_the_end += reached[-1]
    return {
        "goal reached, %": 100 * ever / episodes,
        "at the goal in the end, %": 100 * at_the_end / episodes,
    }


def games_against(opponents: dict[str, Any], run: Path, env: Any, episodes: int) -> Figures:
    """Count the games that are won and lost against each opponent. The agent moves first in half of them."""
    figures = {}
    for name, opponent in opponents.items():
        outcomes = pa.evaluate(run, episodes, opponent=opponent).outcomes
        figures[f"won against {name}"] = outcomes.count(1)
        figures[f"lost against {name}"] = outcomes.count(-1)
    return figures


class Case(NamedTuple):
    """A run with the recipe and a few settings, and how it is scored."""

    algorithm: str
    env: Any
    settings: Settings
    episodes: int = 20
    score: Callable[[Path, Any, int], Figures] = final_return
    seeds: int = 3


def _pong(algorithm: str, seeds: int, **settings: Any) -> Case:
    return Case(algorithm, "PongNoFrameskip-v4", {"until_return": 18, **settings}, 20, steps_to_solve, seeds)


def _short_game(algorithm: str, game: str, steps: int) -> Case:
    return Case(algorithm, f"ALE/{game}-v5", {"steps": steps, "actors": 0}, 50, training_return, 1)


HINDSIGHT = {"hindsight": True, "steps": 100_000}
BITS_FLIPPED = functools.partial(goals_reached, "is_success")
MAZE_CROSSED = functools.partial(goals_reached, "success")
TICTACTOE = functools.partial(games_against, {"perfect play": tasks.perfect_tictactoe})
CONNECT_FOUR = functools.partial(
    games_against, {"random play": "random", "one that takes and blocks": tasks.takes_and_blocks}
)
SPEAKER, FORAGING = "mpe2:mpe/simple_speaker_listener_v4", "Foraging-8x8-2p-2f-coop-v3"
CONSTANT_RATE = {"steps": 100_000, "actors": 0, "learning_rate_schedule": "constant"}
CASES = {
    "pong-ppo": _pong("ppo", 10),
    "pong-impala": _pong("impala", 5),
    "pong-a2c": _pong("a2c", 1),
    "pong-dqn": _pong("dqn", 1, actors=0),
    "short-roadrunner": _short_game("ppo", "RoadRunner", 400_000),
    "short-krull": _short_game("ppo", "Krull", 400_000),
    "short-breakout": _short_game("impala", "Breakout", 150_000),
    "short-a2c": _short_game("a2c", "Breakout", 250_000),
    "halfcheetah-impala": Case("impala", "HalfCheetah-v5", {"steps": 1_000_000}),
    **{
        f"halfcheetah-{algorithm}": Case(algorithm, "HalfCheetah-v5", CONSTANT_RATE, 5)
        for algorithm in ("sac", "oac", "td3", "ddpg")
    },
    "cleanrl-halfcheetah": Case("ppo", "HalfCheetah-v4", {"preset": "cleanrl"}, 100, training_return),
    "cleanrl-hopper": Case("ppo", "Hopper-v4", {"preset": "cleanrl"}, 100, training_return),
    "inverted-pendulum-impala": Case("impala", "InvertedPendulum-v5", {"steps": 300_000}),
    "inverted-pendulum-a3c": Case("a3c", "InvertedPendulum-v5", {"steps": 300_000}),
    "cartpole-reinforce": Case("reinforce", "CartPole-v1", {"steps": 500_000}),
    "grid-reinforce": Case("reinforce", "GridNavigation-v0", {"steps": 150_000}, 500, arrivals),
    "swimmer-es": Case("es", "Swimmer-v5", {"minutes": 20}, 10),
    "bits": Case("dqn", "tasks:BitFlipping", HINDSIGHT, 100, BITS_FLIPPED),
    "bits-no-hindsight": Case(
        "dqn", "tasks:BitFlipping", HINDSIGHT | {"hindsight": False}, 100, BITS_FLIPPED
    ),
    "maze": Case("sac", "gymnasium_robotics:PointMaze_UMaze-v3", HINDSIGHT, 100, MAZE_CROSSED),
    "tictactoe": Case("ppo", "classic/tictactoe_v3", {}, 1000, TICTACTOE),
    "connect-four": Case("ppo", "classic/connect_four_v3", {}, 1000, CONNECT_FOUR),
    **{
        f"hidden-cartpole-{memory}": Case(
            "ppo", "tasks:hidden_cartpole", {"steps": 150_000, "memory": memory}
        )
        for memory in ("lstm", "gru", "transformer", "latent")
    },
    **{
        f"hidden-cartpole-dqn-{memory}": Case("dqn", "tasks:hidden_cartpole", {"memory": memory})
        for memory in ("lstm", "none")
    },
    "hidden-pendulum-lstm": Case("ppo", "tasks:hidden_pendulum", {"memory": "lstm"}, 100),
    "recall": Case("ppo", "tasks:Recall", {"memory": "lstm", "steps": 100_000}, 500, seeds=10),
    "swimmer-ppo": Case("ppo", "Swimmer-v5", {"actors": 0}, 10),
    # As in the paper, the two-step game gets 10,000 steps, all of them at random.
    **{
        f"two-step-{mixer}": Case(
            "qmix", TwoStep, {"steps": 10_000, "final_epsilon": 1.0, "mixer": mixer}, 100
        )
        for mixer in ("qmix", "vdn")
    },
    "speaker-listener-maddpg": Case("maddpg", SPEAKER, {"steps": 200_000}, 100),
    "speaker-listener-central": Case("ppo", SPEAKER, {"central_critic": True}, 100),
    "spread-central": Case("ppo", "mpe2:mpe/simple_spread_v4", {"central_critic": True}, 100),
    "foraging": Case("qmix", FORAGING, {"steps": 2_000_000}, 100),
}
PATTERNS = option("patterns", f"names or shell patterns of cases: {', '.join(CASES)}", nargs="+")


def _matching(patterns: list[str]) -> list[str]:
    for pattern in patterns:
        if not fnmatch.filter(CASES, pattern):
            raise SystemExit(f"No case matches {pattern!r}. Choose from: {', '.join(CASES)}.")
    return [name for name in CASES if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


def _train_and_score(name: str, seed: int, changes: Settings, episodes: int | None, runs: Path) -> Figures:
    """Train unless the run has ended before. The CPU time is that of the learner's process."""
    case, variant = CASES[name], [f"{key}={value}" for key, value in sorted(changes.items())]
    out = runs / ",".join([name, *variant]) / str(seed)
    timing = out.with_suffix(".json")
    if not timing.exists():
        if out.exists():
            raise SystemExit(f"{out} did not run to its end. Remove it, and it is trained again.")
        print(f"Training {out}", file=sys.stderr, flush=True)
        started = time.process_time()
        pa.train(case.algorithm, case.env, seed=seed, out=out, quiet=True, **case.settings | changes)
        timing.write_text(json.dumps({"CPU seconds": time.process_time() - started}))
    figures = case.score(out, case.env, episodes or case.episodes)
    return figures | {"steps": read_summary(out)["steps"]} | json.loads(timing.read_text())


@commands.add(
    PATTERNS,
    option("--seeds", "one run for each (default: from 0 on, as many as the case asks)", nargs="+", type=int),
    SET,
    option("--episodes", "how many score a final policy (default: the case's own)", type=int),
    option("--runs", "where the runs stay", default=Path("runs/scores")),
    option("--jobs", "how many runs train at a time", default=1),
)
def train(
    patterns: list[str],
    seeds: list[int] | None,
    changes: Settings,
    episodes: int | None,
    runs: Path,
    jobs: int,
) -> None:
    """Train the cases, and print each seed's figures.

    A run that is already in --runs is not trained again, so name another folder after a change to the code.
    """
    names = _matching(patterns)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        each_seed = map if jobs == 1 else pool.map
        results = {}
        for name in names:
            score = functools.partial(_train_and_score, name, changes=changes, episodes=episodes, runs=runs)
            results[name] = each_seed(score, seeds or range(CASES[name].seeds))
        print_header("case", "figure", "each seed", "mean", "median")
        for name, pending in results.items():
            by_seed = list(pending)
            for figure in by_seed[0]:
                values = [figures[figure] for figures in by_seed]
                form = ",.2f" if figure.startswith("return") else ",.0f"
                averages = (format(mean(values), form) for mean in (statistics.fmean, statistics.median))
                print_row(name, figure, listed(values, form), *averages)


@commands.add(PATTERNS, option("--episodes", "how many to play (default: the case's own)", type=int))
def random(patterns: list[str], episodes: int | None) -> None:
    """Print the mean return of random play on the cases' environments, for one agent."""
    cases = [CASES[name] for name in _matching(patterns)]
    counts = {
        case.env: episodes or case.episodes for case in cases if case.score not in (TICTACTOE, CONNECT_FOUR)
    }
    print_header("environment", "return of random play")
    for name, count in counts.items():
        env = Environment(name).make()
        play = _random_team_play if hasattr(env, "possible_agents") else tasks.random_play
        print_row(getattr(name, "__name__", name), f"{play(env, count):,.2f}")


def _random_team_play(env: ParallelEnv, episodes: int) -> float:
    total = 0.0
    for seed in range(episodes):
        env.reset(seed=seed)
        for number, agent in enumerate(env.agents):
            env.action_space(agent).seed(1000 * number + seed)
        while env.agents:
            rewards = env.step({agent: env.action_space(agent).sample() for agent in env.agents})[1]
            total += statistics.fmean(rewards.values())
    return total / episodes


@commands.add(
    option("--algorithm", "the algorithm to tune", default="reinforce"),
    option("--env", "its environment", default="CartPole-v1"),
    option("--steps", "the length of each run", default=8000),
    option("--trials", "the length of the search", default=16),
    option("--seeds", "those of the comparison; the trials' begin at 1000", default=[0, 1, 2, 3, 4]),
)
def tune(algorithm: str, env: str, steps: int, trials: int, seeds: list[int]) -> None:
    """Search with `parl-agents tune`, and compare its best settings with the recipe on other seeds."""
    with tempfile.TemporaryDirectory() as scratch:
        command = ["tune", algorithm, env, f"--steps={steps}", f"--trials={trials}", f"--out={scratch}"]
        subprocess.run([*CLI, *command], check=True, stdout=sys.stderr)
        recipe = {"algorithm": algorithm, "env": env, "steps": steps}
        tuned = yaml.safe_load(Path(scratch, "best.yaml").read_text())
        print_header("settings", "return of each seed", "mean")
        for name, settings in {"recipe": recipe, "tuned": tuned}.items():
            returns = []
            for seed in seeds:
                run = pa.train(**settings, seed=seed, out=Path(scratch, f"{name}-{seed}"), quiet=True)
                returns.append(pa.evaluate(run.dir, 20).mean_return)
            print_row(name, listed(returns), f"{statistics.fmean(returns):,.0f}")
    print(f"\nThe tuned settings are {tuned}.")


if __name__ == "__main__":
    commands.run()
