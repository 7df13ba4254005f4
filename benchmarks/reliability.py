"""Whether runs survive kills, and whether a long one keeps its memory and its speed."""

import contextlib
import json
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from common import CLI, Commands, option, print_header, print_row, read_summary

commands = Commands(__doc__)
INTERVAL = 1.0
"""The seconds between two checkpoints of a run that is killed."""
ACTORS = {"ppo": 0, "impala": 1, "a3c": 2}


def _start(*arguments: Any, stdout: int = subprocess.PIPE) -> psutil.Popen:
    return psutil.Popen([*CLI, *map(str, arguments)], stdout=stdout, stderr=subprocess.DEVNULL, text=True)


def _read_metrics(out: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _kill_once(out: Path, arguments: list[Any], dice: random.Random) -> tuple[float, int]:
    """Start a run and kill it. Return the seconds of training that were lost, and the processes left."""
    run, began = _start(*arguments), None
    if arguments[0] == "resume" and dice.random() < 0.25:
        time.sleep(dice.uniform(0, 5))  # This kill comes while it starts.
    else:
        if not (run.stdout.readline() and "steps/s" in run.stdout.readline()):
            raise SystemExit(f"{out} did not go on: status {run.wait()}.")
        began = time.time()
        time.sleep(dice.uniform(0, 2.5 * INTERVAL))
    if run.poll() is not None:
        raise SystemExit(f"{out} ended by itself, with status {run.returncode}.")
    workers, killed = run.children(recursive=True), time.time()
    run.kill()
    run.communicate()
    while any(map(_is_alive, workers)) and time.time() < killed + 10:
        time.sleep(0.1)
    saved = [path.stat().st_mtime for path in out.glob("checkpoints/step-*/checkpoint.json")]
    lost = killed - max([began, *saved]) if began else 0.0
    return lost, sum(map(_is_alive, workers))


def _are_logs_whole(out: Path) -> bool:
    """Say whether the logs have every episode, in order, and no step twice."""
    steps = [line["steps"] for line in _read_metrics(out)]
    ends = [int(row.partition(",")[0]) for row in (out / "episodes.csv").read_text().splitlines()[1:]]
    return len(ends) == read_summary(out)["episodes"] and ends == sorted(ends) and steps == sorted(set(steps))


@commands.add(option("--count", "the kills, which three algorithms share", default=100))
def kills(count: int) -> None:
    """Kill runs on CartPole at random moments, and resume them again and again."""
    print_header("algorithm", "actors", "kills", "most seconds lost", "processes left", "logs whole")
    for number, (algorithm, actors) in enumerate(list(ACTORS.items())[:count]):
        dice, share = random.Random(number), len(range(number, count, len(ACTORS)))
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch, algorithm)
            train = ["train", algorithm, "CartPole-v1", "--steps", "100M", "--actors", actors, "--out", out]
            train += ["--set", f"checkpoint_seconds={INTERVAL}"]
            results = [_kill_once(out, ["resume", out] if i else train, dice) for i in range(share)]
            lost, left = zip(*results, strict=True)
            subprocess.run([*CLI, "resume", out, "--minutes", "0.01"], check=True, capture_output=True)
            print_row(algorithm, actors, share, f"{max(lost):.2f}", sum(left), _are_logs_whole(out))


@commands.add(option("--steps", "the length of the run, ten times the recipe's", default=1_000_000))
def long(steps: int) -> None:
    """Compare the memory and the speed of a long run's second tenth with those of its last."""
    with tempfile.TemporaryDirectory() as scratch:
        out, memory = Path(scratch), []
        flags = ["--steps", steps, "--actors", 2, "--set", "log_seconds=0.5", "--out", out]
        run = _start("train", "ppo", "CartPole-v1", *flags, stdout=subprocess.DEVNULL)
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                if (out / "metrics.jsonl").exists() and len(processes := [run, *run.children()]) == 3:
                    memory.append(sum(one.memory_info().rss for one in processes))
            time.sleep(0.2)
        if run.returncode:
            raise SystemExit(f"The run ended with status {run.returncode}.")
        lines, summary = _read_metrics(out), read_summary(out)
    if min(len(lines), len(memory)) < 10:
        raise SystemExit("The run was too short to be cut into tenths. Raise --steps.")
    for name, tenth in (("second", 1), ("last", 9)):
        first, last = lines[tenth * len(lines) // 10 - 1], lines[(tenth + 1) * len(lines) // 10 - 1]
        rate = (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])
        held = statistics.median(memory[tenth * len(memory) // 10 : (tenth + 1) * len(memory) // 10])
        print(f"{name} tenth: {held / 1e6:,.0f} MB, {rate:,.0f} steps/s")
    print(f"checkpoints: {summary['saving_seconds']:.2f} of {summary['seconds']:.0f} s")


if __name__ == "__main__":
    commands.run()
