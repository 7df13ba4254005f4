"""What actors record of each step for hindsight replay."""

from __future__ import annotations

import copy
import numbers
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents._nests import Nest


def outcome(step: Any) -> dict[str, Nest]:
    """The observations that a step led to, also at an episode's end, its raw rewards and its infos."""
    reached = nests.map_leaves(np.array, step.observed.obs)
    for ended, last in ((step.truncated, step.final_obs), (step.terminated, step.terminal_obs)):
        for leaf, rows in zip(nests.leaves(reached), nests.leaves(last), strict=False):
            leaf[ended] = rows
    infos = np.array([_numeric(info) for info in step.infos], object)
    return {"reached": reached, "paid": step.reward, "info": infos}


def _numeric(info: Any) -> dict[Any, Any]:
    def is_numeric(value: Any) -> bool:
        is_array = isinstance(value, (np.ndarray, np.generic))
        return value.dtype.kind in "biuf" if is_array else isinstance(value, numbers.Real)

    return {key: copy.copy(value) for key, value in info.items() if is_numeric(value)}
