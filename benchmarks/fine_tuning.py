"""From logs to the simulator. The command makes the data and the runs that it needs, and keeps them."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from common import SEEDS, SET, Commands, Settings, names_option, option, print_header, print_row, read_summary

import parl_agents as pa

commands = Commands(__doc__)


class Task(NamedTuple):
    """The return at which the logged policy stops learning, the one to reach, and the budgets."""

    env: str
    half_score: float
    goal: float
    logged_steps: int
    updates: int
    steps: int
    eval_every: int


TASKS = {
    "Hopper": Task("Hopper-v5", 1000, 2500, 50_000, 20_000, 200_000, 4_000),
    "InvertedDoublePendulum": Task("InvertedDoublePendulum-v5", 300, 7000, 10_000, 2_000, 30_000, 500),
}


def _trained(out: Path, algorithm: str, env: str, **settings: Any) -> Path:
    """Train a run to its end, from where it stands, and return its folder."""
    if not (out / "config.yaml").exists():
        pa.train(algorithm, env, out=out, quiet=True, actors=0, **settings)
    elif read_summary(out).get("status") in (None, "interrupted", "failed"):
        pa.resume(out, quiet=True, **{key: settings[key] for key in settings.keys() & {"callback"}})
    return out


def _evaluations(run: Path) -> dict[int, float]:
    """Return a run's greedy returns by its steps."""
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {row["steps"]: row["eval_return"] for row in rows if "eval_return" in row}


def _until_goal(out: Path, task: Task, **settings: Any) -> dict[int, float]:
    """Train SAC until an evaluation reaches the goal, and return all evaluations."""

    def stop_at_goal(update: Any) -> bool:
        return update.metrics.get("eval_return", 0) >= task.goal

    budget = {"steps": task.steps, "eval_every": task.eval_every}
    return _evaluations(_trained(out, "sac", task.env, callback=stop_at_goal, **budget | settings))


def _steps_to_goal(returns: dict[int, float], task: Task) -> str:
    return f"{max(returns):,}" if max(returns.values()) >= task.goal else f"over {max(returns):,}"


@commands.add(
    names_option("tasks", TASKS, "the tasks (default: all)"),
    option("--folder", "where the data and the runs stay", default=Path("runs/fine-tuning")),
    option("--steps", "the most that SAC may take (default: the task's)", type=int),
    option("--updates", "the length of IQL's runs (default: the task's)", type=int),
    option("--name", "of the fine-tuning runs, to try --set on the same IQL runs", default="tuned"),
    option("--no-baseline", "leave out SAC from nothing", action="store_true"),
    SEEDS,
    SET,
)
def sac(
    tasks: list[str],
    folder: Path,
    steps: int | None,
    updates: int | None,
    name: str,
    no_baseline: bool,
    seeds: list[int],
    changes: Settings,
) -> None:
    """Count SAC's steps to a good return, from an IQL run and from nothing, and find its lowest on the way.

    The logs are sampled from a half-trained SAC. Returns are over 10 greedy episodes, and IQL's is over 30.
    --set applies to the fine-tuning alone.
    """
    print_header("task", "seed", "IQL", "lowest", "over IQL", "steps to the goal", "from nothing")
    for key in tasks or TASKS:
        task, root = TASKS[key], folder / key
        task, data = task._replace(steps=steps or task.steps, updates=updates or task.updates), root / "logs"
        if not data.exists():
            settings = {"seed": 100, "until_return": task.half_score, "save_buffer": False}
            teacher = _trained(root / "teacher", "sac", task.env, **settings)
            pa.record(teacher, steps=task.logged_steps, stochastic=True, out=data)
        for seed in seeds:
            shared = {"dataset": data, "seed": seed}
            iql = _trained(
                root / f"iql-{seed}", "iql", task.env, steps=task.updates, eval_every=None, **shared
            )
            start = pa.evaluate(iql, 30).mean_return
            tuned = _until_goal(root / f"{name}-{seed}", task, init_from=iql, **shared | changes)
            new = None if no_baseline else _until_goal(root / f"new-{seed}", task, seed=seed)
            lowest = min(tuned.values())
            counts = _steps_to_goal(tuned, task), _steps_to_goal(new, task) if new else ""
            print_row(key, seed, f"{start:,.0f}", f"{lowest:,.0f}", f"{lowest / start:.0%}", *counts)


if __name__ == "__main__":
    commands.run()
