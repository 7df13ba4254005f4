"""The seconds of a whole run of 512 CartPole steps, beside those of importing Paddle. Run nothing else."""

import statistics
import subprocess
import sys
import tempfile
import time

COMMANDS = {
    "import paddle": ["-c", "import paddle"],
    "a whole run": ["-m", "parl_agents", "train", "ppo", "CartPole-v1", "--steps", "512"],
}


def seconds(command: list[str]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        subprocess.run([sys.executable, *command], cwd=scratch, check=True, capture_output=True)
        return time.perf_counter() - started


if __name__ == "__main__":
    rounds = [[seconds(command) for command in COMMANDS.values()] for _ in range(5)]
    sides = dict(zip(COMMANDS, zip(*rounds, strict=True), strict=True))
    for name, each in sides.items():
        ratio = statistics.median(each) / statistics.median(sides["import paddle"])
        print(f"| {name} | {'; '.join(f'{one:.2f}' for one in each)} | {ratio:.2f} |")
