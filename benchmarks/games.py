"""Trains algorithms' general Atari recipes on six games with sticky actions, beside the published scores.

    python benchmarks/games.py ppo impala --seeds 0 1 --figure docs/atari-curves.png
    python benchmarks/games.py dqn --games Qbert --set steps=300000 quantiles=32 --runs runs/quantiles

A score is the mean of the training games that ended in the last tenth of a run. Tune on seeds from 100.
A run that is in --runs goes on where it stopped, so after a change to the code name another folder.
Each run logs `dead_units`, which `parl-agents plot RUN --y dead_units entropy vf_loss` draws.
"""

import argparse
import json
import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

import parl_agents as pa
from parl_agents.backend.tensors import to_tensor
from parl_agents.config import recipes
from parl_agents.models.encoders import ConvEncoder


class Published(NamedTuple):
    """After 1,000,000 steps. PPO is DreamerV3's baseline, and QR-DQN is Dopamine's."""

    random: float
    ppo: float
    qr_dqn: float


GAMES = {
    "Pong": Published(-20.7, -7.2, 7.4),
    "Breakout": Published(1.7, 23.3, 32.3),
    "SpaceInvaders": Published(148, 337, 535),
    "Seaquest": Published(68, 750, 647),
    "Qbert": Published(164, 683, 2087),
    "MsPacman": Published(307, 1081, 1763),
}
PUBLISHED_STEPS, PROBE_EVERY, WINDOW = 1_000_000, 50_000, 20
Results = dict[str, dict[str, list[np.ndarray]]]
"""By game, and then by algorithm: what `trained` gave for each seed."""


class DeadUnits:
    """A callback that logs the share of the encoder's outputs that are zero on every frame of a sample."""

    def __init__(self, run: Path) -> None:
        self._run, self._due = run, 0

    def __call__(self, update: Any) -> None:
        layers = [one for one in update.agent.alg.model.sublayers() if isinstance(one, ConvEncoder)]
        if update.steps < self._due or not layers:
            return
        if not self._due:
            env = pa.make_env(self._run)
            env.reset(seed=0)
            env.action_space.seed(0)
            self._frames = np.array([env.step(env.action_space.sample())[0] for _ in range(256)][::4])
        self._due = update.steps + PROBE_EVERY
        with update.agent.alg.inference():
            features = layers[0](to_tensor(update.agent.preprocessing.observations(self._frames)))
        update.metrics["dead_units"] = float((features.numpy().max(0) == 0).mean())


def trained(algorithm: str, game: str, seed: int, settings: dict[str, Any], runs: Path) -> np.ndarray:
    """[N, 2]: the steps by which each game had ended, and its score."""
    out = runs / algorithm / game / str(seed)
    summary, options = out / "summary.json", {"quiet": True, "callback": DeadUnits(out)}
    if not out.exists():
        pa.train(algorithm, f"ALE/{game}-v5", seed=seed, out=out, **options, **settings)
    stored = yaml.safe_load((out / "config.yaml").read_text())
    if odd := [key for key, value in settings.items() if stored.get(key) != value]:
        raise SystemExit(f"{out} has another {odd[0]}. Name other --runs.")
    if not summary.exists() or json.loads(summary.read_text())["status"] != "finished":
        pa.resume(out, **options)
    episodes = np.loadtxt(out / "episodes.csv", delimiter=",", skiprows=1, usecols=(0, 2), ndmin=2)
    if len(episodes) < WINDOW:
        raise SystemExit(f"Only {len(episodes)} games ended in {out}, too few for a score. Raise steps.")
    return episodes


def score(episodes: np.ndarray) -> float:
    return float(episodes[episodes[:, 0] >= 0.9 * episodes[-1, 0], 1].mean())


def report(results: Results, algorithms: list[str]) -> None:
    """A ratio is the score above random play, over QR-DQN's."""
    own = " | ".join(f"{name.upper()} | ratio" for name in algorithms)
    print(
        f"| game | random play | published PPO | QR-DQN | {own} |\n"
        + "|---" * (4 + 2 * len(algorithms))
        + "|"
    )
    ratios: dict[str, list[float]] = {name: [] for name in algorithms}
    for game, by_algorithm in results.items():
        random, _, qr_dqn = GAMES[game]
        cells = [f"{one:,g}" for one in GAMES[game]]
        for name, runs in by_algorithm.items():
            scores = list(map(score, runs))
            ratios[name].append((statistics.fmean(scores) - random) / (qr_dqn - random))
            cells += ["; ".join(f"{one:,.1f}" for one in scores), f"{ratios[name][-1]:.2f}"]
        print(f"| {game} | {' | '.join(cells)} |")
    means = [statistics.geometric_mean(each) if min(each) > 0 else 0 for each in ratios.values()]
    print("| geometric mean | | | |" + "".join(f" | {mean:.2f} |" for mean in means))


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    columns = math.ceil(math.sqrt(len(results)))
    rows = math.ceil(len(results) / columns)
    page, legend = Figure(figsize=(9, 0.4 + 2.6 * rows), layout="constrained"), {}
    page.supylabel(f"mean score of the last {WINDOW} games", fontsize="medium")
    for i, (game, by_algorithm) in enumerate(results.items()):
        axes = page.add_subplot(rows, columns, i + 1, title=game, xlabel="million steps")
        for k, (name, runs) in enumerate(by_algorithm.items()):
            for episodes in runs:
                means = np.convolve(episodes[:, 1], np.ones(WINDOW) / WINDOW, "valid")
                steps = episodes[WINDOW - 1 :, 0] / 1e6
                [legend[f"our {name.upper()}"]] = axes.plot(steps, means, color=f"C{k}", linewidth=0.8)
        published, at = GAMES[game], PUBLISHED_STEPS / 1e6
        legend["published PPO"] = axes.scatter(at, published.ppo, color="white", edgecolor="black", zorder=3)
        legend["QR-DQN"] = axes.scatter(at, published.qr_dqn, color="black", marker="s", zorder=3)
        legend["random play"] = axes.axhline(published.random, color="grey", linestyle=":")
    page.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    page.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("algorithms", nargs="+")
    parser.add_argument("--games", nargs="+", choices=GAMES, default=list(GAMES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[100])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--runs", type=Path, default=Path("runs/games"))
    parser.add_argument("--figure", type=Path, help="a file for the learning curves")
    given = parser.parse_args()
    for name in given.algorithms:
        recipes.of(name).layers.pop("pong", None)  # The only game with a layer of its own.
    settings = {key: yaml.safe_load(value) for key, value in (pair.split("=", 1) for pair in given.set)}
    results = {
        game: {
            name: [trained(name, game, seed, settings, given.runs) for seed in given.seeds]
            for name in given.algorithms
        }
        for game in given.games
    }
    report(results, given.algorithms)
    if given.figure:
        draw(results, given.figure)
