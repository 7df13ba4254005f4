"""Runs a command, and reports its time and the peak memory of all its processes together.

python benchmarks/measure.py make pong
"""

import contextlib
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

import psutil


def peak_memory(command: Sequence[Any], **options: Any) -> float:
    """The largest sum of resident sets, in GB. Shared libraries count once for each process."""
    process, peak = psutil.Popen(list(map(str, command)), **options), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(
                peak, sum(one.memory_info().rss for one in [process, *process.children(recursive=True)])
            )
        time.sleep(0.5)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak / 1e9


if __name__ == "__main__":
    started = time.monotonic()
    memory = peak_memory(sys.argv[1:])
    print(f"{time.monotonic() - started:.0f} s, {memory:.2f} GB at the peak")
