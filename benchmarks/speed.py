"""PPO's steps per second beside Stable-Baselines3's or sb3-contrib's, with the same network and settings.

Each side runs in each of its ways in turn, and the best of each are compared. Run nothing else meanwhile.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from measure import peak_memory

HERE = Path(__file__).absolute().parent
PEER_PACKAGES = [
    "torch==2.13.0",
    "stable-baselines3==2.9.2",
    "sb3-contrib==2.9.2",
    "ale-py",
    "gymnasium[mujoco]",
    "opencv-python-headless",
]
SHARED = {
    "num_envs": 8,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "vf_loss_coeff": 1.0,
    "learning_rate_schedule": "constant",
    "entropy_schedule": "constant",
}
CASES: dict[str, dict[str, Any]] = {
    "PongNoFrameskip-v4": {
        "steps": 8192, "encoder": "nature", "frame_size": 84, "frame_normalization": "scale",
        "rollout_steps": 128, "epochs": 4, "minibatch_size": 256,
        "learning_rate": 2.5e-4, "clip_range": 0.1, "entropy_coeff": 0.01,
    },
    "HalfCheetah-v5": {
        "steps": 20480, "rollout_steps": 256, "epochs": 10, "minibatch_size": 64,
        "learning_rate": 3e-4, "clip_range": 0.2, "entropy_coeff": 0.0,
    },
    "hidden:cartpole": {
        "steps": 10240, "memory": "lstm", "rollout_steps": 32, "epochs": 10, "minibatch_size": 256,
        "learning_rate": 1e-3, "clip_range": 0.2, "entropy_coeff": 0.0, "normalize_observations": True,
    },
}  # fmt: skip
OUR_WAYS = {
    "one process": {"actors": 0, "overlap": False},
    "two actors": {"actors": 2, "overlap": False},
    "one actor, overlapping": {"actors": 1, "overlap": True},
}
PEER_WAYS = [("serial", 1), ("serial", 2), ("processes", 2)]


def peer_python(folder: Path) -> Path:
    if not (folder / "bin" / "python").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin" / "python", "-m", "pip", "install", "--quiet", *PEER_PACKAGES], check=True)
    return folder / "bin" / "python"


def ours(env: str, settings: dict[str, Any], scratch: Path) -> tuple[float, float]:
    out = Path(tempfile.mkdtemp(dir=scratch))
    (out / "settings.json").write_text(json.dumps(settings))
    command = [
        sys.executable,
        "-m",
        "parl_agents",
        "train",
        "ppo",
        env,
        "--config",
        out / "settings.json",
        "--out",
        out,
    ]
    memory = peak_memory(command, stdout=subprocess.DEVNULL, cwd=HERE)
    return json.loads((out / "summary.json").read_text())["steps_per_second"], memory


def theirs(python: Path, env: str, vector: str, threads: int, scratch: Path) -> tuple[float, float]:
    command = [python, HERE / "sb3.py", env, json.dumps(SHARED | CASES[env]), vector, threads]
    with (scratch / "peer.txt").open("w") as output:
        memory = peak_memory(command, stdout=output, cwd=scratch)
    return float((scratch / "peer.txt").read_text().split()[-1]), memory


def compare(env: str, python: Path, scratch: Path) -> None:
    peer = {
        f"{vector}, {threads} thread(s)": theirs(python, env, vector, threads, scratch)
        for vector, threads in PEER_WAYS
    }
    own = {name: ours(env, SHARED | CASES[env] | way, scratch) for name, way in OUR_WAYS.items()}
    best = max(speed for speed, _ in peer.values())
    for side, results in (("Stable-Baselines3", peer), ("parl-agents", own)):
        for way, (speed, memory) in results.items():
            print(f"| {env} | {side}, {way} | {speed:,.0f} | {speed / best:.2f} | {memory:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", choices=CASES, help="only this one")
    parser.add_argument("--peer", type=Path, default=HERE / ".peer", help="the peer's virtual environment")
    arguments = parser.parse_args()
    python = peer_python(arguments.peer.absolute())
    print("| task | trainer | steps/s | against the peer's best | GB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for env in [arguments.env] if arguments.env else CASES:
            compare(env, python, Path(folder))
