"""What each speed measure gains: a case with it and without it, in turn. Run nothing else meanwhile.

python benchmarks/ablation.py [MEASURE...]

A measure that can be switched during a run is, after each update, which cancels the machine's swings.
The others get three runs each way.
"""

import contextlib
import itertools
import json
import math
import os
import pkgutil
import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import speed

BACKEND = "parl_agents.backend."
SMALL_CNN = speed.CASES["impala-pong"].settings
CASES = {name: case.settings for name, case in speed.CASES.items()} | {
    "dqn-cartpole": {"algorithm": "dqn", "env": "CartPole-v1"},
    "a2c-latent": {"algorithm": "a2c", "env": "CartPole-v1", "memory": "latent"},
    "small-cnn": SMALL_CNN | {"epochs": 4, "precision": "float32"},
    "resnet": SMALL_CNN | {"encoder": "resnet"},
}
MKL = "MKL's kernels"
# By measure: its case, and what takes the place of each part of it. Text names the stand-in.
BY_RUN = {
    "static graphs": ("ppo-halfcheetah", {BACKEND + "graphs.is_small": lambda model: False}),
    "flat optimiser": ("ppo-halfcheetah", {BACKEND + "optimizer._Flat": BACKEND + "optimizer:_Stock"}),
    "oneDNN": ("ppo-pong", {BACKEND + "onednn.dnnl.library": lambda: None}),
    "oneDNN within graphs": ("sac-halfcheetah", {BACKEND + "onednn.sequential._LEAST_FOR_A_CALL": math.inf}),
    "threads": ("sac-halfcheetah", {BACKEND + "threads.cores": lambda: 1}),
    "malloc thresholds": ("resnet", {BACKEND + "process.raise_threshold": lambda *_: None}),
    MKL: ("ppo-lstm", {}),
}
BY_UPDATE = {
    "addmm": ("a2c-latent", {BACKEND + "layers.Linear.stock": "paddle.nn:Linear.forward"}),
    "small tensors": ("dqn-cartpole", {BACKEND + "tensors._SMALL": -1}),
    "minibatches drawn together": ("dqn-cartpole", {"parl_agents.data.replay_buffer._BYTES_IN_A_DRAW": 0}),
    "folded convolutions": ("small-cnn", {BACKEND + "onednn.dnnl.has_avx512": lambda: False}),
}
ROUNDS, SECONDS, WARM_UP = 3, 4.0, 20


def without(parts: dict) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for target, stand_in in parts.items():
        stack.enter_context(
            mock.patch(target, pkgutil.resolve_name(stand_in) if isinstance(stand_in, str) else stand_in)
        )
    return stack


def one_run(settings: dict) -> None:
    """Prints its steps per second."""
    import parl_agents  # noqa: F401 (it chooses MKL's kernels)

    if (measure := settings.pop("without")) == MKL:
        os.environ.pop("MKL_DEBUG_CPU_TYPE", None)
    sys.argv[1] = json.dumps(settings)
    with without(BY_RUN[measure][1] if measure else {}), mock.patch("clock.SECONDS", SECONDS):
        runpy.run_path(str(Path(__file__).with_name("own.py")), run_name="__main__")


def by_run(measure: str) -> tuple[float, float]:
    side, settings = speed.Side("", Path(__file__).name, []), CASES[BY_RUN[measure][0]] | {"actors": 0}
    rounds = [
        [speed.measure(side, settings | {"without": one})[0] for one in (None, measure)]
        for _ in range(ROUNDS)
    ]
    return tuple(map(statistics.median, zip(*rounds, strict=True)))


def by_update(measure: str) -> tuple[float, float]:
    import parl_agents as pa
    from parl_agents.backend.onednn import passes

    case, parts = BY_UPDATE[measure]
    parts = parts | {BACKEND + "onednn.passes.Pass._shelf": passes._Shelf()}  # Each way has its own plans.
    marks = []

    def switch(update) -> bool:
        marks.append((update.steps, time.perf_counter()))
        patches.enter_context(without(parts)) if len(marks) % 2 else patches.close()
        return len(marks) > WARM_UP and marks[-1][1] - marks[WARM_UP][1] > 4 * SECONDS

    with tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as patches:
        pa.train(**CASES[case], actors=0, steps=10**9, out=out, quiet=True, callback=switch)
    speeds = [(b[0] - a[0]) / (b[1] - a[1]) for a, b in itertools.pairwise(marks[WARM_UP:])]
    return statistics.median(speeds[1::2]), statistics.median(speeds[::2])


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("{"):
        sys.exit(one_run(json.loads(sys.argv[1])))
    print("| measure | case | steps/s with it | without | ratio |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or [*BY_RUN, *BY_UPDATE]:  # In this order, so that no run inherits our settings.
        whole, lacking = (by_run if name in BY_RUN else by_update)(name)
        case = (BY_RUN | BY_UPDATE)[name][0]
        print(f"| {name} | `{case}` | {whole:,.0f} | {lacking:,.0f} | {whole / lacking:.2f} |", flush=True)
