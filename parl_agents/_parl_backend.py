"""Gives Paddle's classes to a PARL that was imported before us, as in each job of xparl's own workers."""

from __future__ import annotations

import importlib
import sys

from parl_agents._runtime import silent_logs


def reload_if_bare() -> None:
    """PARL reads `PARL_BACKEND` only as it loads. Without it, it has no `Model` beside Paddle 3."""
    if (parl := sys.modules.get("parl")) and hasattr(parl, "algorithms") and not hasattr(parl, "Model"):
        with silent_logs():
            importlib.reload(parl)
            importlib.reload(parl.algorithms)
