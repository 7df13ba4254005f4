"""Checks what an environment's `reset` and `step` return, apart from observations and masks."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from parl_agents.errors import InputError

OLD_API = (
    "The environment has the old Gym API. It needs Gymnasium's: subclass gymnasium.Env, let "
    "reset(seed=, options=) return (obs, info), and let step return (obs, reward, terminated, "
    "truncated, info). The package shimmy can wrap an environment that you cannot change."
)
_NUMBERS, _FLAGS = (float, int, np.floating, np.integer), (bool, np.bool_)


def reset(function: Callable[..., Any], seed: int | None = None) -> tuple[Any, Any]:
    """Call an environment's `reset`, and give the observation and the info."""
    try:
        result = function(seed=seed)
    except TypeError as error:
        if re.search("keyword argument '(seed|options)'", str(error)):
            raise InputError(OLD_API) from error
        raise
    if not (isinstance(result, tuple) and len(result) == 2):
        raise InputError(OLD_API)
    return result[0], mapping(result[1], "info from reset")


def five(function: Callable[[Any], Any], action: Any) -> Any:
    """Call an environment's `step`, which must return five values."""
    try:
        result = function(action)
    except ValueError as error:
        if "values to unpack (expected 5, got 4)" in str(error):  # From a wrapper, such as TimeLimit.
            raise InputError(OLD_API) from error
        raise
    if not isinstance(result, (tuple, list)) or len(result) != 5:
        raise InputError(OLD_API)
    return result


def step(function: Callable[[Any], Any], action: Any) -> tuple[Any, float, bool, bool, Any]:
    """Call the `step` of an environment with one agent, and give its result in plain types."""
    obs, paid, terminated, truncated, info = five(function, action)
    return obs, reward(paid), flag(terminated, "terminated"), flag(truncated, "truncated"), mapping(info)


def reward(value: Any) -> float:
    try:
        return float(value if isinstance(value, _NUMBERS) else np.asarray(value).item())
    except (TypeError, ValueError):
        raise InputError(
            f"The environment's reward must be one number, not {reprlib.repr(value)}. Combine several "
            "objectives in a wrapper. For several agents, make both spaces Tuples with a part for each, or "
            "write a PettingZoo ParallelEnv."
        ) from None


def flag(value: Any, name: str) -> bool:
    if isinstance(value, _FLAGS):
        return bool(value)
    # A list or a dict is true whatever it holds.
    if np.size(value) > 1 or (isinstance(value, Mapping) and value):
        raise InputError(f"The environment's {name} must be one boolean, not {reprlib.repr(value)}.")
    return bool(np.any(np.array(value, bool)))


def mapping(value: Any, name: str = "info from step") -> Any:
    if not isinstance(value, (dict, Mapping)):  # dict first: checking an abstract class is slow.
        raise InputError(f"The environment's {name} must be a dict, not {reprlib.repr(value)}.")
    return value
