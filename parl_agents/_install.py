"""The commands that install what is optional. They name its packages, as no index has parl-agents."""

from __future__ import annotations

import contextlib
import importlib.metadata
import shlex
import sys


def requirements(extra: str) -> list[str]:
    """Return the requirements of an extra, or none if parl-agents runs without being installed."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        lines = importlib.metadata.requires("parl-agents") or []
        return [line.partition(";")[0] for line in lines if f'extra == "{extra}"' in line]
    return []


def pip(*arguments: str) -> str:
    """Return a pip command for this Python, whether or not its virtual environment is active."""
    return shlex.join([sys.executable, "-m", "pip", *arguments])


def command(extra: str) -> str:
    """Return the command that installs the packages of `extra`. Failing that, it is for a checkout."""
    return pip("install", *requirements(extra) or [f".[{extra}]"])
