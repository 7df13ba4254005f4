"""Reads what a `gymnasium.vector.VectorEnv` declares and returns."""

from __future__ import annotations

import contextlib
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorRewardWrapper

from parl_agents.envs import copies, masks, results
from parl_agents.errors import InputError
from parl_agents.settings.groups import autoreset_name

_MODES = {autoreset_name(mode): mode for mode in AutoresetMode}


def check_attributes(env: Any) -> None:
    for name in ("num_envs", "single_observation_space", "single_action_space"):
        if getattr(env, name, None) is None:
            raise InputError(f"A vector environment must set {name}, and this one has not.")


@contextlib.contextmanager
def own_metadata() -> Iterator[dict[str, Any]]:
    """Give the vector environments that are made in this block a `metadata` apart from all others'.

    Many, such as ALE's, write their autoreset mode into the one dict that they inherit from `VectorEnv`.
    """
    shared, VectorEnv.metadata = VectorEnv.metadata, {}
    try:
        yield VectorEnv.metadata
    finally:
        VectorEnv.metadata = shared


def autoreset_mode(env: Any, setting: str | None, trained: str | None) -> AutoresetMode:
    """The mode that the environment declares, or else the setting's.

    Earlier releases trained in NEXT_STEP where there was neither, so that holds for a run `trained` here.
    The setting of a run that was trained elsewhere gives way to what this environment declares.
    """
    declared, own = env.metadata.get("autoreset_mode"), vars(env.unwrapped).get("autoreset_mode")
    if isinstance(own, AutoresetMode) and env.metadata is env.unwrapped.metadata:
        declared = own
    elif setting and env.metadata is VectorEnv.metadata:  # Any other environment may have written that.
        declared = None
    if declared is None:
        if not (setting or trained == "here"):
            raise InputError(
                'The vector environment has no metadata["autoreset_mode"], so it is not known where its '
                "episodes begin. Set autoreset_mode=next_step if the step after an episode's end only "
                "resets, same_step if the step that ends one resets as well, or disabled if neither does."
            )
        return _MODES[setting or "next_step"]
    if (name := autoreset_name(declared)) not in _MODES:
        raise InputError(f"The autoreset_mode {declared!r} is none of NEXT_STEP, SAME_STEP and DISABLED.")
    if setting not in (None, name) and not trained:
        raise InputError(
            f"The setting is autoreset_mode={setting}, but the vector environment declares {name}. "
            "Leave the setting out, or correct the environment's metadata."
        )
    return _MODES[name]


def may_pay_for_resets(env: Any) -> bool:
    """Whether a reward in the step of a next-step reset can come from a wrapper, and so shows no fault."""
    return any(isinstance(wrapper, VectorRewardWrapper) for wrapper in copies.wrappers(env))


def step(env: Any, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]:
    """Call `step`, and give rewards and flags as new arrays [B]."""
    obs, reward, terminated, truncated, info = results.five(env.step, actions)

    def column(value: Any, name: str, dtype: type) -> np.ndarray:
        try:
            return np.array(np.asarray(value), dtype).reshape(env.num_envs)
        except (TypeError, ValueError):
            raise InputError(
                f"The vector environment's {name} must have one entry for each of its {env.num_envs} copies, "
                f"not be {reprlib.repr(value)}."
            ) from None

    flags = column(terminated, "terminated", bool), column(truncated, "truncated", bool)
    return obs, column(reward, "reward", float), *flags, results.mapping(info)


def row(info: Mapping[Any, Any], i: int, count: int) -> dict[Any, Any]:
    """One copy's part of a batch's info, in which `_key` says which copies have `key`."""
    return {
        key: entry(value, i, count)
        for key, value in info.items()
        if not (str(key).startswith("_") and key[1:] in info)
        and (f"_{key}" not in info or info[f"_{key}"][i])
    }


def entry(value: Any, i: int, count: int) -> Any:
    """One copy's part of a value in a batch's info."""
    if isinstance(value, Mapping):
        return row(value, i, count)
    if isinstance(value, tuple) and all(np.shape(part)[:1] == (count,) for part in value):
        return tuple(entry(part, i, count) for part in value)
    shape = (len(value),) if isinstance(value, (list, tuple)) else getattr(value, "shape", ())
    if tuple(shape[:1]) != (count,):
        return value  # It is the same for all.
    return value[i].copy() if isinstance(value[i], np.ndarray) else value[i]


def copies_have(env: Any, name: str) -> bool:
    """Asked first, as a missing name would end an `AsyncVectorEnv`'s processes."""
    holds_copies = isinstance(env.unwrapped, (SyncVectorEnv, AsyncVectorEnv))
    return holds_copies and all(env.unwrapped.call("has_wrapper_attr", name))


def mask_method(env: Any) -> Callable[[], Any] | None:
    """What gives the masks of all copies, if they or the batch have `action_masks()`."""
    if copies_have(env, masks.METHOD):
        return lambda: list(env.unwrapped.call(masks.METHOD))
    if copies.attribute(env, masks.METHOD) is None:
        return None
    return lambda: copies.call([env], masks.METHOD, (), {})[0]


def method(env: Any, name: str) -> Any:
    """The batch's own, or else that of one copy. It can still be called once `env` is closed."""
    if not copies_have(env, name):
        return copies.attribute(env, name)
    if isinstance(env.unwrapped, SyncVectorEnv):
        return copies.attribute(env.unwrapped.envs[0], name)
    with contextlib.closing(env.unwrapped.env_fns[0]()) as one:
        one.reset(seed=0)
        return copies.attribute(one, name)
