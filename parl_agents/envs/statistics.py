"""Refuses wrappers with running statistics, which no checkpoint holds."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from parl_agents.envs import copies
from parl_agents.errors import InputError


def check_wrappers(env: Any, as_trained: bool) -> None:
    """A policy that is trained already acts alike under any scale of rewards, so `as_trained` allows that."""
    for wrapper in copies.wrappers(env):
        if not getattr(wrapper, "update_running_mean", vars(wrapper).get("training", True)):
            continue
        for name in (name for name, value in vars(wrapper).items() if _is_running(name, value)):
            is_of_rewards = "ret" in name or "rew" in name
            if not (is_of_rewards and as_trained):
                raise InputError(
                    f"The wrapper {type(wrapper).__name__} keeps running statistics in {name}. No checkpoint "
                    "holds them, so evaluation and resume would get other numbers than training did. Remove "
                    f"it and set {'scale_rewards' if is_of_rewards else 'normalize_observations'}=true, or "
                    "give it fixed statistics and update_running_mean=False in a callable that makes it."
                )
    if isinstance(inner := env.unwrapped, AsyncVectorEnv) and any(
        any(inner.call("has_wrapper_attr", name)) for name in ("obs_rms", "return_rms")
    ):
        with contextlib.closing(inner.env_fns[0]()) as one:
            check_wrappers(one, as_trained)


def _is_running(name: str, value: Any) -> bool:
    """Whether it is named as in Gymnasium and Stable-Baselines3, or made like their `RunningMeanStd`."""
    if value is not None and name in ("obs_rms", "return_rms", "ret_rms"):
        return True
    values = value.values() if isinstance(value, Mapping) else [value]
    return any({"mean", "count"} <= getattr(one, "__dict__", {}).keys() for one in values)
