"""The general recipes on tasks that have no settings of their own, beside published scores.

    python benchmarks/suite.py tasks ppo small --seeds 0 1 2
    python benchmarks/suite.py tasks td3 Pendulum --set steps=20000 --units own shifted large small
    python benchmarks/suite.py tasks ppo small --seeds 0 --sb3 benchmarks/.peer/bin/python
    python benchmarks/suite.py atari ppo impala --seeds 0 1 --figure curves.png
    python benchmarks/suite.py multi_task --steps 3000000 --seeds 0

Tune on seeds from 100 on, so that the others stay held out.
"""

import functools
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from common import (
    SET,
    Commands,
    Settings,
    cached,
    geometric_mean,
    last_tenth,
    listed,
    option,
    print_header,
    print_row,
    read_summary,
    run_side,
)
from tasks import GROUPS, SUITE, UNITS, Anonymous, random_play

import parl_agents as pa
from parl_agents.backend.tensors import to_tensor
from parl_agents.config import recipes
from parl_agents.models.encoders import ConvEncoder

commands = Commands(__doc__)
SEEDS = option("--seeds", "one run for each", default=[100])


def _read_episodes(run: Path) -> np.ndarray:
    """Return a row for each training episode, with the steps by which it had ended, and its return."""
    return np.loadtxt(run / "episodes.csv", delimiter=",", skiprows=1, usecols=(0, 2), ndmin=2)


@commands.add(
    option("algorithm", "the algorithm to train"),
    option(
        "names",
        f"groups or tasks: {', '.join(GROUPS | SUITE)}",
        nargs="+",
        choices=GROUPS | SUITE,
        metavar="task",
    ),
    SEEDS,
    SET,
    option("--units", "of observations and rewards, with a table for each", default=["own"], choices=UNITS),
    option("--results", "the file that keeps each run's figures", default=Path("runs/suite.jsonl")),
    option("--sb3", "a Python whose Stable-Baselines3 gets each run's CPU time for PPO", metavar="PYTHON"),
)
def tasks(
    algorithm: str,
    names: list[str],
    seeds: list[int],
    changes: Settings,
    units: list[str],
    results: Path,
    sb3: str | None,
) -> None:
    """Train on tasks whose names are hidden, and print each one's share of its reference.

    A share is how far the final greedy policy gets on the way from random play to the reference.
    A run that is in --results is not trained again, so name another file after a change to the code.
    """
    chosen = [task for name in names for task in GROUPS.get(name, [name])]
    for unit in units:
        print(f"\n{algorithm}, in {unit} units, with the changes {changes}")
        print_header("task", "each seed", "mean", "share", "CPU seconds", "Stable-Baselines3")
        shares = []
        for task in chosen:
            run = {"algorithm": algorithm, "task": task, "units": unit, "settings": changes}
            ours = [cached(results, _train_on_task, **run, seed=seed) for seed in seeds]
            theirs = [_sb3_score(results, sb3, row) for row in ours] if sb3 else []
            scores, random = [row["score"] for row in ours], ours[0]["random"]
            mean, cpu_seconds = statistics.fmean(scores), statistics.fmean(row["cpu_seconds"] for row in ours)
            shares.append((mean - random) / (SUITE[task].reference - random))
            cells = f"{mean:.4g}", f"{shares[-1]:.2f}", f"{cpu_seconds:.0f}"
            print_row(task, listed(scores, ".4g"), *cells, listed(theirs, ".4g"))
        print_row("mean", "", "", f"{statistics.fmean(shares):.2f}", "", "")


def _train_on_task(algorithm: str, task: str, units: str, settings: Settings, seed: int) -> dict[str, Any]:
    """Train and score one run. Its `curve` has the mean training return of each fifth."""
    env, factor = functools.partial(Anonymous, task, units), UNITS[units][2]
    settings = {"steps": SUITE[task].steps, "actors": 0} | settings
    with tempfile.TemporaryDirectory() as out:
        started = time.process_time()
        run = pa.train(algorithm, env, seed=seed, out=out, quiet=True, **settings)
        seconds = time.process_time() - started
        score = pa.evaluate(out, SUITE[task].episodes, env=env).mean_return / factor
        episodes = _read_episodes(Path(out))
    fifths = np.minimum(5 * episodes[:, 0] // run.summary["steps"], 4)
    curve = [round(episodes[fifths == k, 1].mean() / factor, 2) for k in np.unique(fifths)]
    random = random_play(Anonymous(task), max(10, SUITE[task].episodes // 2))
    return {"score": score, "random": random, "cpu_seconds": round(seconds, 1), "curve": curve}


def _sb3_score(results: Path, python: str, ours: dict[str, Any]) -> float:
    measure = functools.partial(run_side, "sb3_defaults", python)
    return cached(results, measure, task=ours["task"], seed=ours["seed"], seconds=ours["cpu_seconds"])[
        "score"
    ]


class Published(NamedTuple):
    """A game's scores after 1,000,000 steps. PPO is DreamerV3's baseline, and QR-DQN is Dopamine's."""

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
PUBLISHED_STEPS, PROBE_EVERY, WINDOW, RANDOM_GAMES = 1_000_000, 50_000, 20, 50
Curves = dict[str, dict[str, list[Path]]]
"""The run of each seed, by game and then by algorithm."""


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


@commands.add(
    option("algorithms", "the algorithms to train", nargs="+"),
    option("--games", "the games to play", default=list(GAMES), choices=GAMES, metavar="GAME"),
    SEEDS,
    SET,
    option("--runs", "where the runs stay", default=Path("runs/games")),
    option("--figure", "a file for the learning curves", type=Path),
)
def atari(
    algorithms: list[str],
    games: list[str],
    seeds: list[int],
    changes: Settings,
    runs: Path,
    figure: Path | None,
) -> None:
    """Train the general Atari recipes on six games with sticky actions.

    A score is the mean of the training games that ended in the last tenth of a run. A ratio is the score
    above random play, over QR-DQN's. A run that is in --runs goes on where it stopped, so name another folder
    after a change to the code. `parl-agents plot RUN --y dead_units` draws the share of dead features.
    """
    curves: Curves = {game: {} for game in games}
    for name in algorithms:
        recipes.of(name).sections.pop("pong", None)  # It is the only game with settings of its own.
        for game in games:
            curves[game][name] = [_train_on_game(name, game, seed, changes, runs) for seed in seeds]
    _print_scores(curves, algorithms)
    if figure:
        _draw(curves, figure)


def _train_or_resume(
    algorithm: str, env: Any, seed: int, settings: Settings, out: Path, callback: Any = None
) -> None:
    if not out.exists():
        pa.train(algorithm, env, seed=seed, out=out, quiet=True, callback=callback, **settings)
    stored = yaml.safe_load((out / "config.yaml").read_text())
    if different := [key for key, value in settings.items() if stored.get(key) != value]:
        raise SystemExit(f"{out} has another {different[0]}. Name a new folder with --runs.")
    if read_summary(out).get("status") != "finished":
        pa.resume(out, quiet=True, callback=callback)


def _train_on_game(algorithm: str, game: str, seed: int, settings: Settings, runs: Path) -> Path:
    out = runs / algorithm / game / str(seed)
    _train_or_resume(algorithm, f"ALE/{game}-v5", seed, settings, out, DeadUnits(out))
    episodes = _read_episodes(out)
    if len(episodes) < WINDOW:
        raise SystemExit(f"Only {len(episodes)} games ended in {out}, too few for a score. Raise steps.")
    return out


def _print_scores(curves: Curves, algorithms: list[str]) -> None:
    titles = [title for name in algorithms for title in (name.upper(), "ratio")]
    print_header("game", "random play", "published PPO", "QR-DQN", *titles)
    ratios: dict[str, list[float]] = {name: [] for name in algorithms}
    for game, by_algorithm in curves.items():
        random, _, qr_dqn = GAMES[game]
        cells = [f"{score:,g}" for score in GAMES[game]]
        for name, runs in by_algorithm.items():
            scores = list(map(last_tenth, runs))
            ratios[name].append((statistics.fmean(scores) - random) / (qr_dqn - random))
            cells += [listed(scores, ",.1f"), f"{ratios[name][-1]:.2f}"]
        print_row(game, *cells)
    means = map(geometric_mean, ratios.values())
    print_row("geometric mean", "", "", "", *(cell for mean in means for cell in ("", f"{mean:.2f}")))


def _draw(curves: Curves, path: Path) -> None:
    from matplotlib.figure import Figure

    columns = math.ceil(math.sqrt(len(curves)))
    rows = math.ceil(len(curves) / columns)
    page, legend = Figure(figsize=(9, 0.4 + 2.6 * rows), layout="constrained"), {}
    page.supylabel(f"mean score of the last {WINDOW} games", fontsize="medium")
    for i, (game, by_algorithm) in enumerate(curves.items()):
        axes = page.add_subplot(rows, columns, i + 1, title=game, xlabel="million steps")
        for k, (name, runs) in enumerate(by_algorithm.items()):
            for episodes in map(_read_episodes, runs):
                means = np.convolve(episodes[:, 1], np.ones(WINDOW) / WINDOW, "valid")
                steps = episodes[WINDOW - 1 :, 0] / 1e6
                [legend[f"our {name.upper()}"]] = axes.plot(steps, means, color=f"C{k}", linewidth=0.8)
        published, at = GAMES[game], PUBLISHED_STEPS / 1e6
        legend["published PPO"] = axes.scatter(at, published.ppo, color="white", edgecolor="black", zorder=3)
        legend["QR-DQN"] = axes.scatter(at, published.qr_dqn, color="black", marker="s", zorder=3)
        legend["random play"] = axes.axhline(published.random, color="grey", linestyle=":")
    page.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    page.savefig(path, dpi=90)


@commands.add(
    option("--algorithm", "the algorithm to train", default="impala", choices=["impala", "ppo"]),
    option("--games", "the games of the one agent", default=["Breakout", "Seaquest", "MsPacman"]),
    option("--steps", "over all games together", default=3_000_000),
    option("--popart", "one run for each", default=["true", "false"], choices=["true", "false"]),
    SEEDS,
    SET,
    option("--runs", "where the runs stay", default=Path("runs/multi-task")),
)
def multi_task(
    algorithm: str,
    games: list[str],
    steps: int,
    popart: list[str],
    seeds: list[int],
    changes: Settings,
    runs: Path,
) -> None:
    """Train one agent on several Atari games, with and without PopArt, beside random play.

    A score is the mean of the training games that ended in the last tenth of a run. Rewards are not clipped.
    Random play is measured here, with the same 18 actions. A run that is in --runs goes on where it stopped.
    """
    envs = [f"ALE/{game}-v5" for game in games]
    scores: dict[str, list[dict[str, float]]] = {choice: [] for choice in popart}
    for seed in seeds:
        for choice in popart:
            out = runs / algorithm / "-".join(games) / f"popart-{choice}" / str(seed)
            settings = {"steps": steps, "popart": choice == "true", "clip_rewards": False} | changes
            _train_or_resume(algorithm, envs, seed, settings, out)
            scores[choice].append({env: last_tenth(out, env) for env in envs})
    print_header("game", "random play", *(f"popart={choice}" for choice in popart))
    for game, env in zip(games, envs, strict=True):
        cells = [listed([run[env] for run in scores[choice]], ",.1f") for choice in popart]
        print_row(game, f"{random_play(pa.make_env(out, env=env), RANDOM_GAMES):,.1f}", *cells)


if __name__ == "__main__":
    commands.run()
