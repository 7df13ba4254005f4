"""The limits that Linux's control groups, of version 1 or 2, put on this process. Infinite if none."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIPS, _MOUNTS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@functools.cache
def cpu_quota() -> float:
    """Return the limit on CPU time, in cores."""
    pairs = (
        _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        for group in _groups("cpu")
    )
    return min((pair[0] / pair[1] for pair in pairs if len(pair) == 2), default=math.inf)


def memory_limit() -> float:
    """Return the limit on memory, in bytes."""
    found = (_numbers(group / "memory.max", group / "memory.limit_in_bytes") for group in _groups("memory"))
    return min((limit for limits in found for limit in limits), default=math.inf)


def _groups(controller: str) -> Iterator[Path]:
    """Yield the process's own group and those above it, whose limits bind it too."""
    for line in _text(_MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own, mount = Path(path.lstrip("/")), _MOUNTS / (controller if controllers else "")
            yield from (mount / group for group in (own, *own.parents))


def _numbers(*files: Path) -> list[int]:
    """Read the numbers in these files, without `max` and -1, which mean no limit."""
    return [int(word) for file in files for word in _text(file).split() if word.isdigit()]


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text()
    return ""
