"""What each speed measure gains: a case of speed.py with it and without it, in turn. Run nothing else.

python benchmarks/ablation.py [MEASURE...]
"""

import contextlib
import json
import math
import os
import runpy
import statistics
import sys
from pathlib import Path
from unittest import mock

import speed

BACKEND = "parl_agents.backend."
DQN = {"algorithm": "dqn", "env": "CartPole-v1"}
SMALL_CNN = speed.CASES["impala-pong"].settings | {"epochs": 4, "precision": "float32"}
CASES = {name: case.settings for name, case in speed.CASES.items()} | {
    "dqn-cartpole": DQN,
    "small-cnn": SMALL_CNN,
}
MEASURES = {
    "static graphs": ("ppo-halfcheetah", {BACKEND + "graphs.is_worthwhile": lambda model: False}),
    "flat optimiser": ("ppo-halfcheetah", {BACKEND + "optimizer._Flat": "_Stock"}),
    "addmm": ("ppo-halfcheetah", {BACKEND + "layers.affine": lambda bias, x, weight: x @ weight + bias}),
    "oneDNN": ("ppo-pong", {BACKEND + "onednn.dnnl.library": lambda: None}),
    "malloc thresholds": ("ppo-pong", {BACKEND + "process.raise_threshold": lambda *_: None}),
    "oneDNN within graphs": ("sac-halfcheetah", {BACKEND + "onednn.sequential._LEAST_FOR_A_CALL": math.inf}),
    "threads": ("sac-halfcheetah", {BACKEND + "threads.cores": lambda: 1}),
    "folded convolutions": ("small-cnn", {BACKEND + "onednn.dnnl.has_avx512": lambda: False}),
    "MKL's kernels": ("ppo-lstm", {}),
    "small tensors": ("dqn-cartpole", {BACKEND + "tensors._SMALL": -1}),
    "minibatches drawn together": ("dqn-cartpole", {"parl_agents.data.replay_buffer._BYTES_IN_A_DRAW": 0}),
}  # fmt: skip
ROUNDS, SECONDS = 3, 4.0


def run_without(measure: str | None) -> None:
    import parl_agents  # noqa: F401 (it chooses MKL's kernels)

    if measure == "MKL's kernels":
        os.environ.pop("MKL_DEBUG_CPU_TYPE", None)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("clock.SECONDS", SECONDS))
        for target, stand_in in MEASURES[measure][1].items() if measure else ():
            if isinstance(stand_in, str):
                stand_in = getattr(__import__(target.rpartition(".")[0], fromlist=["_"]), stand_in)
            stack.enter_context(mock.patch(target, stand_in))
        runpy.run_path(str(Path(__file__).with_name("own.py")), run_name="__main__")


def compare(measures: list[str]) -> None:
    side = speed.Side("parl-agents", Path(__file__).name, [])
    print("| measure | case | steps/s with it | without | ratio of medians |\n|---|---|---|---|---|")
    for case in dict.fromkeys(MEASURES[name][0] for name in measures):
        speeds = {name: [] for name in (None, *(name for name in measures if MEASURES[name][0] == case))}
        for _ in range(ROUNDS):
            for name, own in speeds.items():
                own.append(speed.measure(side, CASES[case] | {"actors": 0, "without": name})[0])
        whole = speeds.pop(None)
        for name, own in speeds.items():
            cells = ("; ".join(f"{one:,.0f}" for one in each) for each in (whole, own))
            ratio = statistics.median(whole) / statistics.median(own)
            print(f"| {name} | `{case}` | {' | '.join(cells)} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("{"):
        settings = json.loads(sys.argv[1])
        measure, sys.argv[1] = settings.pop("without"), json.dumps(settings)
        run_without(measure)
    else:
        compare(sys.argv[1:] or list(MEASURES))
