"""The last case of speed.py: how long Pong takes to solve, in steps of the bare emulator on all cores."""

import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from measure import peak_memory


def report(seeds: int, runs: Path, emulator_speed: Callable[[], float]) -> None:
    """The time is the whole command's. The emulator is timed before and after each run."""
    print("\n| seed | steps | seconds | emulator's steps/s | the emulator's steps in that time | GB |")
    print("|---|---|---|---|---|---|")
    before, costs = emulator_speed(), []
    for seed in range(seeds):
        out, started = runs / str(seed), time.monotonic()
        command = ["train", "ppo", "PongNoFrameskip-v4", "--until-return", 18, "--seed", seed, "--out", out]
        memory = peak_memory([sys.executable, "-m", "parl_agents", *command], stdout=subprocess.DEVNULL)
        seconds, summary = time.monotonic() - started, json.loads((out / "summary.json").read_text())
        speed = (before + (before := emulator_speed())) / 2
        costs.append(seconds * speed if summary["status"] == "reached_return" else math.inf)
        print(
            f"| {seed} | {summary['steps']:,} | {seconds:.0f} | {speed:,.0f} | {costs[-1]:,.0f} | "
            f"{memory:.2f} |",
            flush=True,
        )
    print(f"| median | | | | {statistics.median(costs):,.0f} | |")
