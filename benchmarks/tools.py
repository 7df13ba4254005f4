"""How fast `plot` and an export are, and whether `tune` beats the defaults on other seeds.

python benchmarks/tools.py plot export tune
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any

import numpy as np
from measure import peak_memory

import parl_agents as pa
from parl_agents.config import config_file
from parl_agents.training.planning import plan

CLI = [sys.executable, "-m", "parl_agents"]


def cli(*arguments: Any) -> None:
    subprocess.run([*CLI, *map(str, arguments)], check=True, stdout=sys.stderr)


def plot(scratch: Path) -> None:
    """20 made-up runs of 100,000 episodes each, in two groups."""
    random, count, config = np.random.default_rng(0), 100_000, plan("ppo", "CartPole-v1", None, {})[0].flat()
    for number in range(20):
        (run := scratch / f"run-{number}").mkdir()
        (run / "config.yaml").write_text(
            config_file.dumps(config | {"seed": number, "epochs": 4 + number % 2})
        )
        lengths = random.integers(10, 500, count)
        rows = np.stack(
            [lengths.cumsum(), lengths.cumsum() / 1e3, random.normal(np.arange(count) ** 0.5, 50), lengths], 1
        )
        np.savetxt(
            run / "episodes.csv", rows, "%d,%.3f,%.15g,%d", header="steps,seconds,return,length", comments=""
        )
    started = time.monotonic()
    memory = peak_memory([*CLI, "plot", scratch, "--out", scratch / "plot.png"])
    print(f"plot: {time.monotonic() - started:.1f} s, {memory:.2f} GB")


def export(scratch: Path) -> None:
    import onnxruntime

    agent = pa.train("ppo", "HalfCheetah-v5", steps=1, actors=0, out=scratch, quiet=True).agent
    cli("export", scratch, "--out", scratch / "policy.onnx")
    session, obs = onnxruntime.InferenceSession(scratch / "policy.onnx"), np.ones((1, 17), np.float32)
    ours, exported = (
        1e3 * statistics.median(timeit.repeat(call, number=1000, repeat=5))
        for call in (lambda: agent.predict(obs), lambda: session.run(None, {"obs": obs}))
    )
    print(f"one observation: agent {ours:.0f} µs, ONNX {exported:.1f} µs, ratio {ours / exported:.1f}")


def tune(scratch: Path) -> None:
    """The trials have seeds from 1000 on."""
    fixed = {"algorithm": "reinforce", "env": "CartPole-v1", "steps": 8_000}
    cli("tune", fixed["algorithm"], fixed["env"], "--steps", fixed["steps"], "--trials", 16, "--out", scratch)
    for name, settings in (("defaults", fixed), ("tuned", config_file.read(scratch / "best.yaml"))):
        runs = (
            pa.train(**settings, seed=seed, out=scratch / f"{name}-{seed}", quiet=True) for seed in range(5)
        )
        scores = [pa.evaluate(run.dir, 20).mean_return for run in runs]
        print(
            f"{name}: {'; '.join(f'{score:.0f}' for score in scores)}; mean {statistics.fmean(scores):.0f}; "
            f"{settings}"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (plot, export, tune)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))
