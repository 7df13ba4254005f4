"""`parl.utils.machine_info`. Its functions for addresses and ports serve clusters, and are PARL's own."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

from parl_agents.backend.devices import gpu_count as get_gpu_count


def is_gpu_available() -> bool:
    return get_gpu_count() > 0


def from_parl(name: str) -> Any:
    """A name of `parl.utils`, where PARL is installed."""
    with contextlib.suppress(ImportError, AttributeError):
        if not name.startswith("__"):
            return getattr(importlib.import_module("parl.utils"), name)
    raise AttributeError(f"parl_agents.compat has no {name}, and no installed parl.utils has it either")


__getattr__ = from_parl
