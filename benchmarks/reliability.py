"""Kills runs at random moments and resumes them; and watches a long run's memory and speed.

python benchmarks/reliability.py kills long
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

CLI = [sys.executable, "-m", "parl_agents"]
INTERVAL = 1.0
ACTORS = {"ppo": 0, "impala": 1, "a3c": 2}


def start(*arguments: Any) -> psutil.Popen:
    return psutil.Popen(
        [*CLI, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )


def metrics(out: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_once(out: Path, arguments: list[Any], dice: random.Random) -> tuple[float, int]:
    """The seconds of training that were lost, and the processes that were left."""
    run, began = start(*arguments), None
    if arguments[0] == "resume" and dice.random() < 0.25:
        time.sleep(dice.uniform(0, 5))  # While it starts.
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
    while any(map(is_alive, workers)) and time.time() < killed + 10:
        time.sleep(0.1)
    saved = [path.stat().st_mtime for path in out.glob("checkpoints/step-*/checkpoint.json")]
    return killed - max([began, *saved]) if began else 0.0, sum(map(is_alive, workers))


def kills(scratch: Path, count: int) -> None:
    print(
        "| algorithm | actors | kills | most seconds lost | processes left | logs whole "
        "|\n|---|---|---|---|---|---|"
    )
    for number, (algorithm, actors) in enumerate(ACTORS.items()):
        out, dice, share = scratch / algorithm, random.Random(number), len(range(number, count, len(ACTORS)))
        first = ["train", algorithm, "CartPole-v1", "--steps", "100M", "--actors", actors, "--out", out]
        first += ["--set", f"checkpoint_seconds={INTERVAL}"]
        lost, left = zip(
            *(kill_once(out, ["resume", out] if i else first, dice) for i in range(share)), strict=True
        )
        subprocess.run([*CLI, "resume", out, "--minutes", "0.01"], check=True, capture_output=True)
        summary, steps = (
            json.loads((out / "summary.json").read_text()),
            [line["steps"] for line in metrics(out)],
        )
        rows = [int(line.partition(",")[0]) for line in (out / "episodes.csv").read_text().splitlines()[1:]]
        whole = len(rows) == summary["episodes"] and rows == sorted(rows) and steps == sorted(set(steps))
        print(f"| {algorithm} | {actors} | {share} | {max(lost):.2f} | {sum(left)} | {whole} |", flush=True)


def long(scratch: Path, _: int) -> None:
    """Ten times the recipe's steps. The second tenth of the run stands beside the last."""
    run, memory = start("train", "ppo", "CartPole-v1", "--steps", "1M", "--actors", 2, "--out", scratch), []
    while run.poll() is None:
        with contextlib.suppress(psutil.Error):
            if (scratch / "metrics.jsonl").exists() and len(family := [run, *run.children()]) == 3:
                memory.append(sum(one.memory_info().rss for one in family))
        time.sleep(1)
    lines, summary = metrics(scratch), json.loads((scratch / "summary.json").read_text())
    for name, tenth in (("second", 1), ("last", 9)):
        first, *_, last = lines[tenth * len(lines) // 10 - 1 : (tenth + 1) * len(lines) // 10]
        rate = (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])
        held = statistics.median(memory[tenth * len(memory) // 10 : (tenth + 1) * len(memory) // 10])
        print(f"{name} tenth: {held / 1e6:,.0f} MB, {rate:,.0f} steps/s")
    print(f"checkpoints: {summary['saving_seconds']:.2f} of {summary['seconds']:.0f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (kills, long)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--kills", type=int, default=100)
    arguments = parser.parse_args()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), arguments.kills)
