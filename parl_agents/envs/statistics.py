"""Refuses wrappers with running statistics, which no checkpoint holds."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from gymnasium import ObservationWrapper, RewardWrapper
from gymnasium.vector import AsyncVectorEnv

from parl_agents.envs import copies
from parl_agents.errors import InputError


def check_wrappers(env: Any, as_trained: bool) -> None:
    """A policy that is trained already acts alike under any scale of rewards, so `as_trained` allows that."""
    for wrapper in copies.wrappers(env):
        if not getattr(wrapper, "update_running_mean", vars(wrapper).get("training", True)):
            continue
        held = {name: value for name, value in vars(wrapper).items() if name not in ("env", "aec_env")}
        if isinstance(wrapper, (ObservationWrapper, RewardWrapper)):  # It may keep the numbers itself.
            held["rewards" if isinstance(wrapper, RewardWrapper) else "observations"] = wrapper
        for name, value in held.items():
            is_of_rewards = any(word in name for word in ("ret_", "return", "rew"))
            if _is_running(name, value) and not (is_of_rewards and as_trained):
                raise InputError(
                    f"The wrapper {type(wrapper).__name__} keeps running statistics, which no checkpoint "
                    "holds, so evaluation and resume would get other numbers than training did. Remove "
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
