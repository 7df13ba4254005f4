"""Steps per second beside the peers', with the same network and settings. Run nothing else meanwhile.

The sides of a case run in turn, three times. The first time each tries all its ways, and then keeps the best.
The case pong-solved trains five seeds to the end, and keeps them in --runs.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import solve_time
from measure import peak_memory

HERE = Path(__file__).absolute().parent
PEER_PACKAGES = [
    *("torch==2.13.0", "stable-baselines3==2.9.2", "sb3-contrib==2.9.2", "sbx-rl==0.28.0"),
    *("ale-py", "gymnasium[mujoco]", "opencv-python-headless", "numpy<2.3"),
    *("box2d", "minatar", "minigrid"),  # For suite.py.
    *("signal-slot-mp", "colorlog", "filelock", "psutil", "tensorboardX", "threadpoolctl", "huggingface-hub"),
]
SAMPLE_FACTORY = "sample-factory==2.1.1"
"""Installed without its pins, which exclude the Gymnasium and the ALE that all other sides use."""


class Side(NamedTuple):
    name: str
    script: str
    ways: list[dict[str, Any]]


class Case(NamedTuple):
    settings: dict[str, Any]
    sides: list[Side]
    """Ratios are to the first."""


def sb3(name: str = "Stable-Baselines3") -> Side:
    ways = [{"processes": processes, "threads": n} for processes, n in ((False, 1), (False, 2), (True, 2))]
    return Side(name, "peer_sb3.py", ways)


def own(name: str, *ways: dict[str, Any]) -> Side:
    return Side(f"parl-agents{name}", "own.py", [{"actors": 0, "overlap": False} | way for way in ways])


# The package is not asked: importing it sets variables that the peers would inherit.
HAS_BFLOAT16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
PRECISIONS = {"": "mixed", ", float32": "float32"} if HAS_BFLOAT16 else {"": "float32"}
SHARED = {"num_envs": 8, "gamma": 0.99, "learning_rate_schedule": "constant", "correlated_noise": 0.0}
ON_POLICY = SHARED | {"gae_lambda": 0.95, "vf_loss_coeff": 1.0, "entropy_schedule": "constant"}
PONG = {"env": "PongNoFrameskip-v4", "frame_normalization": "scale", "entropy_coeff": 0.01}
NATURE = ON_POLICY | PONG | {"encoder": "nature", "frame_size": 84}
SMALL_PPO = ON_POLICY | {
    "algorithm": "ppo", "epochs": 10, "clip_range": 0.2, "entropy_coeff": 0.0, "normalize_observations": True,
}  # fmt: skip
BY_PRECISION = [sb3(), *(own(name, {"precision": one}) for name, one in PRECISIONS.items())]
BY_LAG = [
    own("", {}, {"actors": 2}, {"actors": 2, "actor_values": False}),
    own(", one update of lag", {"actors": 1, "overlap": True}),
]
SBX = Side("SBX", "peer_sbx.py", [{"processes": processes} for processes in (False, True)])
EMULATOR = Side("the bare emulator", "emulator.py", [{}])
SOLVED = "pong-solved"
CASES = {
    "ppo-pong": Case(
        NATURE | {
            "algorithm": "ppo", "rollout_steps": 128, "epochs": 4, "minibatch_size": 256,
            "learning_rate": 2.5e-4, "clip_range": 0.1,
        },
        BY_PRECISION,
    ),
    "a2c-pong": Case(
        NATURE | {
            "algorithm": "a2c", "num_envs": 16, "rollout_steps": 5, "learning_rate": 7e-4,
            "optimizer": "rmsprop",
        },
        BY_PRECISION,
    ),
    "ppo-halfcheetah": Case(
        SMALL_PPO | {
            "env": "HalfCheetah-v5", "rollout_steps": 256, "minibatch_size": 64, "learning_rate": 3e-4,
        },
        [sb3(), SBX, *BY_LAG],
    ),
    "ppo-lstm": Case(
        SMALL_PPO | {
            "env": "hidden:cartpole", "memory": "lstm", "rollout_steps": 32, "minibatch_size": 256,
            "learning_rate": 1e-3, "normalize_advantages": True,
        },
        [sb3("sb3-contrib"), own("", {})],
    ),
    "sac-halfcheetah": Case(
        SHARED | {
            "algorithm": "sac", "env": "HalfCheetah-v5", "num_envs": 4, "rollout_steps": 16,
            "minibatch_size": 256, "updates_per_step": 1.0, "learning_starts": 256, "learning_rate": 3e-4,
            "tau": 0.005, "normalize_observations": False, "scale_rewards": False, "n_step": 1,
            "policy_delay": 1, "hidden_sizes": [256, 256],
        },
        [BY_PRECISION[0], SBX, *BY_PRECISION[1:]],
    ),
    "impala-pong": Case(
        PONG | {
            "algorithm": "impala", "encoder": "small", "frame_size": 42, "num_envs": 16, "rollout_steps": 16,
            "epochs": 1, "minibatch_size": None,
        },
        [
            Side(
                "Sample Factory",
                "peer_sample_factory.py",
                [{"workers": n} for n in (1, 2)],
            ),
            own("", {}, *({"actors": n, "overlap": True} for n in (1, 2))),
            EMULATOR,
        ],
    ),
    "impala-learner": Case(
        {},
        [
            Side("PARL", "learner.py", [{}]),
            *(
                Side(f"parl-agents{name}", "learner.py", [{"precision": one}])
                for name, one in PRECISIONS.items()
            ),
        ],
    ),
}  # fmt: skip


def peer_python(folder: Path) -> Path:
    if not (python := folder / "bin" / "python").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    for packages in (PEER_PACKAGES, ["--no-deps", SAMPLE_FACTORY]):
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return python


def measure(side: Side, settings: dict[str, Any], peer: Path | None = None) -> tuple[float, float]:
    """Steps per second, and GB."""
    python = peer if side.script.startswith("peer_") else sys.executable
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "output").open("w+") as output:
        memory = peak_memory([python, HERE / side.script, json.dumps(settings)], stdout=output, cwd=scratch)
        output.seek(0)
        return float(re.findall(r"^\d+\.\d+$", output.read(), re.MULTILINE)[-1]), memory


def compare(name: str, peer: Path, rounds: int) -> None:
    settings, sides = CASES[name]
    ways, results = [], []
    for side in sides:
        tried = [measure(side, settings | way, peer) for way in side.ways]
        print(name, side.name, *zip(side.ways, tried, strict=True), file=sys.stderr)
        ways.append(side.ways[tried.index(max(tried))])
        results.append([max(tried)])
    for _ in range(rounds - 1):
        for side, way, own_results in zip(sides, ways, results, strict=True):
            own_results.append(measure(side, settings | way, peer))
    medians = [statistics.median(speed for speed, _ in each) for each in results]
    for side, way, each, median in zip(sides, ways, results, medians, strict=True):
        chosen = ", ".join(
            f"{key}={value}" for key, value in way.items() if len({w.get(key) for w in side.ways}) > 1
        )
        speeds, memory = "; ".join(f"{speed:,.0f}" for speed, _ in each), max(gb for _, gb in each)
        print(
            f"| {name} | {side.name} | {chosen} | {speeds} | {median / medians[0]:.2f} | {memory:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of: {', '.join(CASES)}, {SOLVED} (default: all)")
    parser.add_argument("--peer", type=Path, default=HERE / ".peer", help="the peers' virtual environment")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--runs", type=Path, default=Path("runs/scores/pong-ppo"), help="a new folder")
    arguments = parser.parse_args()
    names = arguments.cases or [*CASES, SOLVED]
    if odd := set(names) - {*CASES, SOLVED}:
        parser.error(f"no case is named {odd.pop()}")
    if SOLVED in names and arguments.runs.exists():
        parser.error(f"{arguments.runs} exists. Choose other --runs.")
    if compared := [name for name in names if name in CASES]:
        python = peer_python(arguments.peer.absolute())
        print("| case | side | its best way | steps/s in each round | ratio of medians | GB |")
        print("|---|---|---|---|---|---|")
    for name in compared:
        compare(name, python, arguments.rounds)
    if SOLVED in names:
        solve_time.report(5, arguments.runs, lambda: measure(EMULATOR, CASES["impala-pong"].settings)[0])
