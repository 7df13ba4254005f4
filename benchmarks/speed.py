"""Training speed: beside other libraries, until Pong is solved, and without each of our speed-ups.

Run nothing else meanwhile. compare.py compares two versions of this package.
"""

import contextlib
import itertools
import math
import os
import pkgutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from common import (
    CLI,
    HERE,
    Commands,
    Settings,
    listed,
    names_option,
    option,
    print_header,
    print_row,
    read_summary,
    run_measured,
    run_side,
)

commands = Commands(__doc__)
ROUNDS = option("--rounds", "how often each side runs", default=3)
PEER_PACKAGES = [
    *("torch==2.13.0", "stable-baselines3==2.9.2", "sb3-contrib==2.9.2", "sbx-rl==0.28.0"),
    *("ale-py", "gymnasium[mujoco]", "opencv-python-headless", "numpy<2.3"),
    *("box2d", "minatar", "minigrid"),  # For suite.py.
    *("signal-slot-mp", "colorlog", "filelock", "psutil", "tensorboardX", "threadpoolctl", "huggingface-hub"),
]
SAMPLE_FACTORY = "sample-factory==2.1.1"
"""It is installed without its pins, which exclude the Gymnasium and the ALE that all other sides use."""


class Side(NamedTuple):
    """A library in a comparison."""

    name: str
    function: str
    """The function of sides.py that times it."""
    variants: list[Settings]
    """Its ways to use the cores. The fastest one counts."""
    is_peer: bool = False
    """Whether it runs in the peers' virtual environment."""


class Case(NamedTuple):
    """Settings that all sides follow. Ratios are to the first side."""

    settings: Settings
    sides: list[Side]


def _our_side(suffix: str, *variants: Settings) -> Side:
    return Side(f"parl-agents{suffix}", "ours", [{"actors": 0, "overlap": False} | one for one in variants])


SB3_VARIANTS = [
    {"processes": processes, "threads": n} for processes, n in ((False, 1), (False, 2), (True, 2))
]
SB3 = Side("Stable-Baselines3", "sb3", SB3_VARIANTS, is_peer=True)
SBX = Side("SBX", "sbx", [{"processes": False}, {"processes": True}], is_peer=True)
# The package is not asked, because importing it sets variables that the peers would inherit.
HAS_BFLOAT16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
PRECISIONS = {"": "mixed", ", float32": "float32"} if HAS_BFLOAT16 else {"": "float32"}
BY_PRECISION = [_our_side(suffix, {"precision": one}) for suffix, one in PRECISIONS.items()]

SHARED = {"num_envs": 8, "gamma": 0.99, "learning_rate_schedule": "constant", "correlated_noise": 0.0}
ON_POLICY = SHARED | {"gae_lambda": 0.95, "vf_loss_coeff": 1.0, "entropy_schedule": "constant"}
PONG = {
    "env": "PongNoFrameskip-v4", "frame_normalization": "scale", "entropy_coeff": 0.01, "optimizer": "adam",
}  # fmt: skip
NATURE = ON_POLICY | PONG | {"encoder": "nature", "frame_size": 84}
SMALL_PPO = ON_POLICY | {
    "algorithm": "ppo", "epochs": 10, "clip_range": 0.2, "entropy_coeff": 0.0, "normalize_observations": True,
}  # fmt: skip
CASES = {
    "ppo-pong": Case(
        NATURE | {
            "algorithm": "ppo", "rollout_steps": 128, "epochs": 4, "minibatch_size": 256,
            "learning_rate": 2.5e-4, "clip_range": 0.1,
        },
        [SB3, *BY_PRECISION],
    ),
    "a2c-pong": Case(
        NATURE | {
            "algorithm": "a2c", "num_envs": 16, "rollout_steps": 5, "learning_rate": 7e-4,
            "optimizer": "rmsprop",
        },
        [SB3, *BY_PRECISION],
    ),
    "ppo-halfcheetah": Case(
        SMALL_PPO | {
            "env": "HalfCheetah-v5", "rollout_steps": 256, "minibatch_size": 64, "learning_rate": 3e-4,
        },
        [
            SB3,
            SBX,
            _our_side("", {}, {"actors": 2}),
            _our_side(", one update of lag", {"actors": 1, "overlap": True}),
        ],
    ),
    "ppo-lstm": Case(
        SMALL_PPO | {
            "env": "tasks:hidden_cartpole", "memory": "lstm", "rollout_steps": 32, "minibatch_size": 256,
            "learning_rate": 1e-3, "normalize_advantages": True,
        },
        [SB3._replace(name="sb3-contrib"), _our_side("", {})],
    ),
    "sac-halfcheetah": Case(
        SHARED | {
            "algorithm": "sac", "env": "HalfCheetah-v5", "num_envs": 4, "rollout_steps": 16,
            "minibatch_size": 256, "updates_per_step": 1.0, "learning_starts": 256, "learning_rate": 3e-4,
            "tau": 0.005, "normalize_observations": False, "scale_rewards": False, "n_step": 1,
            "policy_delay": 1, "hidden_sizes": [256, 256],
        },
        [SB3, SBX, *BY_PRECISION],
    ),
    "impala-pong": Case(
        PONG | {
            "algorithm": "impala", "encoder": "small", "frame_size": 42, "num_envs": 16, "rollout_steps": 16,
            "epochs": 1, "minibatch_size": None,
        },
        [
            Side("Sample Factory", "sample_factory", [{"workers": 1}, {"workers": 2}], is_peer=True),
            _our_side("", {}, {"actors": 1, "overlap": True}, {"actors": 2, "overlap": True}),
            Side("the bare emulator", "emulator", [{}]),
        ],
    ),
    "impala-learner": Case(
        {},
        [
            Side("PARL", "parl_learner", [{}]),
            *(side._replace(function="our_learner") for side in BY_PRECISION),
        ],
    ),
}  # fmt: skip


@commands.add(
    names_option("cases", CASES, "the cases to time (default: all)"),
    ROUNDS,
    option("--seconds", "how long each run is timed", default=10.0),
    option("--venv", "where the peers are installed", default=HERE / ".peer"),
)
def peers(cases: list[str], rounds: int, seconds: float, venv: Path) -> None:
    """Compare steps per second with other libraries', on the same networks and settings.

    The sides of a case run in turn. In the first round each tries all its variants, and keeps the fastest.
    """
    chosen = {name: CASES[name] for name in cases or CASES}
    needs_peers = any(side.is_peer for case in chosen.values() for side in case.sides)
    peer_python = _install_peers(venv.absolute()) if needs_peers else None
    print_header("case", "side", "its fastest variant", "steps/s in each round", "ratio of medians", "GB")
    for name, case in chosen.items():
        _compare_sides(name, case, rounds, seconds, peer_python)


def _install_peers(venv: Path) -> Path:
    python = venv / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    for packages in (PEER_PACKAGES, ["--no-deps", SAMPLE_FACTORY]):
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return python


def _compare_sides(name: str, case: Case, rounds: int, seconds: float, peer_python: Path | None) -> None:
    def measure(side: Side, variant: Settings) -> dict[str, Any]:
        python = peer_python if side.is_peer else sys.executable
        result = run_side(side.function, python, settings=case.settings | variant, seconds=seconds)
        print(f"{name}, {side.name}, {variant}: {result['steps_per_second']:,.0f}", file=sys.stderr)
        return result | {"variant": variant}

    results = {}
    for side in case.sides:
        tried = [measure(side, variant) for variant in side.variants]
        results[side.name] = [max(tried, key=lambda result: result["steps_per_second"])]
    for _ in range(rounds - 1):
        for side in case.sides:
            results[side.name].append(measure(side, results[side.name][0]["variant"]))

    speeds = {side: [result["steps_per_second"] for result in runs] for side, runs in results.items()}
    for side in case.sides:
        runs = results[side.name]
        choices = [
            f"{key}={value}"
            for key, value in runs[0]["variant"].items()
            if any(other.get(key) != value for other in side.variants)
        ]
        ratio = statistics.median(speeds[side.name]) / statistics.median(speeds[case.sides[0].name])
        memory = max(result["gigabytes"] for result in runs)
        cells = ", ".join(choices), listed(speeds[side.name]), f"{ratio:.2f}", f"{memory:.2f}"
        print_row(name, side.name, *cells)


@commands.add(
    option("--seeds", "one run for each", default=[0, 1, 2, 3, 4]),
    option("--runs", "a new folder, in which the runs stay", default=Path("runs/pong-solved")),
    option("--seconds", "how long the emulator is timed", default=10.0),
    option("--minutes", "a limit for each run", type=float),
)
def pong(seeds: list[int], runs: Path, seconds: float, minutes: float | None) -> None:
    """Time the whole command of `make pong`, in seconds and in steps of the bare emulator.

    The emulator is timed on two cores before and after each run, which cancels the machine's speed.
    """
    if runs.exists():
        raise SystemExit(f"{runs} exists. Name a new folder with --runs.")

    def emulator_speed() -> float:
        return run_side("emulator", settings=CASES["impala-pong"].settings, seconds=seconds)[
            "steps_per_second"
        ]

    print_header("seed", "steps", "seconds", "emulator's steps/s", "the emulator's steps in that time", "GB")
    emulator_speeds, costs = [emulator_speed()], []
    for seed in seeds:
        out, limit = runs / str(seed), ["--minutes", minutes] if minutes else []
        command = ["train", "ppo", "PongNoFrameskip-v4", "--until-return", 18, "--seed", seed, "--out", out]
        usage = run_measured([*CLI, *command, *limit], stdout=subprocess.DEVNULL)
        emulator_speeds.append(emulator_speed())
        speed, summary = statistics.fmean(emulator_speeds[-2:]), read_summary(out)
        costs.append(usage.seconds * speed if summary["status"] == "reached_return" else math.inf)
        cells = [f"{figure:,.0f}" for figure in (summary["steps"], usage.seconds, speed, costs[-1])]
        print_row(seed, *cells, f"{usage.gigabytes:.2f}")
    print_row("median", "", "", "", f"{statistics.median(costs):,.0f}", "")


class Speedup(NamedTuple):
    """A part of the package that is there for speed, and how to do without it."""

    case: str
    patches: dict[str, Any]
    """What takes the place of each private name. A text is the `module:name` of the replacement."""
    is_switchable: bool = False
    """Whether it can be switched on and off within a run."""


SMALL_CNN = CASES["impala-pong"].settings
ABLATION_CASES = {name: case.settings for name, case in CASES.items()} | {
    "dqn-cartpole": {"algorithm": "dqn", "env": "CartPole-v1"},
    "a2c-latent": {"algorithm": "a2c", "env": "CartPole-v1", "memory": "latent"},
    "small-cnn": SMALL_CNN | {"epochs": 4, "precision": "float32"},
    "resnet": SMALL_CNN | {"encoder": "resnet"},
}
BACKEND = "parl_agents.backend."
SPEEDUPS = {
    "static-graphs": Speedup("ppo-halfcheetah", {BACKEND + "modes.is_small": lambda model: False}),
    "branches": Speedup("ppo-lstm", {BACKEND + "sessions._LEAST_FOR_A_BRANCH": math.inf}),
    "flat-optimiser": Speedup("ppo-halfcheetah", {BACKEND + "optimizer._Flat": BACKEND + "optimizer:_Stock"}),
    "onednn": Speedup("ppo-pong", {BACKEND + "dnnl.library": lambda: None}),
    "threads": Speedup("sac-halfcheetah", {BACKEND + "process.cores": lambda: 1}),
    "reused-memory": Speedup("ppo-pong", {BACKEND + "process._reuse_memory": lambda: None}),
    "mkl-kernels": Speedup("ppo-lstm", {}),
    "addmm": Speedup("a2c-latent", {BACKEND + "layers.Linear.stock": "paddle.nn:Linear.forward"}, True),
    "small-tensors": Speedup("dqn-cartpole", {BACKEND + "tensors._SMALL": -1}, True),
    "joint-draws": Speedup("dqn-cartpole", {"parl_agents.data.replay_buffer._BYTES_IN_A_DRAW": 0}, True),
    "folded-convolutions": Speedup("small-cnn", {BACKEND + "dnnl.has_avx512": lambda: False}, True),
}
WARM_UP_UPDATES = 20


def switched_off(name: str) -> contextlib.ExitStack:
    """Switch a speed-up off until the returned context is closed."""
    import parl_agents  # noqa: F401 (the import chooses MKL's kernels)

    if name == "mkl-kernels":
        os.environ.pop("MKL_DEBUG_CPU_TYPE", None)
    stack = contextlib.ExitStack()
    for target, replacement in SPEEDUPS[name].patches.items():
        is_name = isinstance(replacement, str)
        stack.enter_context(mock.patch(target, pkgutil.resolve_name(replacement) if is_name else replacement))
    return stack


@commands.add(
    names_option("speedups", SPEEDUPS, "the speed-ups to measure (default: all)"),
    ROUNDS,
    option("--seconds", "how long each run is timed; a run that switches lasts four times that", default=4.0),
)
def ablation(speedups: list[str], rounds: int, seconds: float) -> None:
    """Measure what each speed-up gains, by training with it and without it in turn.

    Where possible it is switched after each update of one run, which cancels the machine's swings.
    """
    print_header("speed-up", "case", "steps/s with it", "without", "ratio")
    for name, speedup in SPEEDUPS.items():  # In this order, no child inherits what our import sets.
        if speedups and name not in speedups:
            continue
        settings = ABLATION_CASES[speedup.case] | {"actors": 0}
        if speedup.is_switchable:
            on, off = _alternate_updates(name, settings, 4 * seconds)
        else:
            on, off = _alternate_runs(name, settings, seconds, rounds)
        print_row(name, f"`{speedup.case}`", f"{on:,.0f}", f"{off:,.0f}", f"{on / off:.2f}")


def _alternate_runs(name: str, settings: Settings, seconds: float, rounds: int) -> tuple[float, float]:
    on, off = [], []
    for _ in range(rounds):
        on.append(run_side("ours", settings=settings, seconds=seconds)["steps_per_second"])
        off.append(
            run_side("ours_without", speedup=name, settings=settings, seconds=seconds)["steps_per_second"]
        )
    return statistics.median(on), statistics.median(off)


def _alternate_updates(name: str, settings: Settings, seconds: float) -> tuple[float, float]:
    import parl_agents as pa
    from parl_agents.backend import layers

    plans_without = layers._PlanCache()  # Each of the two ways keeps its own oneDNN plans.
    marks: list[tuple[int, float]] = []

    def switch(update: Any) -> bool:
        marks.append((update.steps, time.perf_counter()))
        if len(marks) % 2:
            patches.enter_context(switched_off(name))
            patches.enter_context(mock.patch.object(layers.FusedPass, "_plans", plans_without))
        else:
            patches.close()
        return len(marks) > WARM_UP_UPDATES + 2 and marks[-1][1] - marks[WARM_UP_UPDATES][1] > seconds

    with tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as patches:
        pa.train(**settings, steps=10**9, out=out, quiet=True, callback=switch)
    speeds = [
        (steps - earlier_steps) / (now - earlier)
        for (earlier_steps, earlier), (steps, now) in itertools.pairwise(marks[WARM_UP_UPDATES:])
    ]
    return statistics.median(speeds[1::2]), statistics.median(speeds[::2])


if __name__ == "__main__":
    commands.run()
