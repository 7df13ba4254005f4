"""Reads each step's costs, which are the values in `info` that `cost_limits` names."""

from __future__ import annotations

import contextlib
import itertools
import math
import reprlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from parl_agents import _nests as nests
from parl_agents._spaces import MASK_KEY
from parl_agents.envs import calls
from parl_agents.envs.vector import EnvMasks, find
from parl_agents.errors import InputError
from parl_agents.preprocessors import actions

_TRIAL_STEPS, _MOST_TRIAL_STEPS = 10_000, 100_000
"""Random play looks for a key for this many steps. It goes on up to the second number to end one episode."""
_MOST_REPEATS = 32


def reported(info: Mapping[str, Any], keys: Collection[str]) -> dict[str, float]:
    """Return the costs that one environment's `info` has. A step without a key has no such cost."""
    return {key: _number(key, value) for key in keys if (value := find(info, key)) is not None}


def of_step(info: Mapping[str, Any], keys: Collection[str]) -> list[float]:
    """Return one environment's cost for each key."""
    return [0.0 if (value := find(info, key)) is None else _number(key, value) for key in keys]


def of_batch(info: Mapping[str, Any], keys: Collection[str], counted: np.ndarray) -> np.ndarray:
    """Return the costs [B, keys] in a vector environment's `info`, and 0 where it is not `counted`."""
    costs = np.zeros((len(counted), len(keys)))
    for k, key in enumerate(keys):
        if (values := find(info, key)) is None:
            continue
        outer, slash, last = ("", "", key) if key in info else key.rpartition("/")
        has_key = find(info, f"{outer}{slash}_{last}")
        rows = counted if has_key is None else counted & np.asarray(has_key, bool)
        column = np.asarray(values)
        if column.size not in (1, len(rows)) or isinstance(values, Mapping):
            raise _no_number(key, values)
        column = np.broadcast_to(column.ravel(), rows.shape)[rows]
        is_plain = column.dtype.kind in "biuf" and np.isfinite(column).all()
        costs[rows, k] = column if is_plain else [0 if one is None else _number(key, one) for one in column]
    return costs


def check_reported(environment: Any, seed: int) -> None:
    """Refuse a key of `cost_limits` that random play never sees, in training or with `eval_env_kwargs`."""
    held_out = environment.settings.eval_env_kwargs
    variants: list[dict[str, Any]] = [{}, held_out] if held_out else [{}]
    for kwargs in variants:
        missing, seen, steps = search(environment, environment.settings.cost_limits, seed, **kwargs)
        if missing:
            raise InputError(
                f"cost_limits names {missing[0]!r}, which the environment's info never had in {steps:,} "
                f"steps of random play{' with eval_env_kwargs' * bool(kwargs)}. It had: "
                f"{', '.join(seen) or 'nothing'}. Correct the key. If that cost is only rare, let the "
                "environment report 0 at the steps without it."
            )


class Search(NamedTuple):
    """What random play found in an environment's `info`."""

    missing: list[str]
    """The keys that were looked for, and never came."""
    seen: list[str]
    steps: int


def search(environment: Any, keys: Collection[str], seed: int, /, **env_kwargs: Any) -> Search:
    """Play at random until `info` has had each of the `keys`, or until the trial is over."""
    missing, seen, steps = list(keys), set[str](), 0
    with contextlib.closing(environment.make(**env_kwargs)) as env:
        for info in _random_play(env, environment.asks_masks, seed):
            found = reported(info, missing)
            if not (missing := [key for key in missing if key not in found]):
                break
            seen, steps = seen | set(_paths(info)), steps + 1
    return Search(missing, sorted(seen), steps)


def _random_play(env: Any, asks_masks: bool, seed: int) -> Iterator[Mapping[str, Any]]:
    """Yield each step's info. Actions are held for a while, which reaches further than jitter does."""
    space, generator = env.action_space, np.random.default_rng(seed)
    masks, has_ended, held = EnvMasks(space, asks_masks), False, 0
    space.seed(seed)
    obs, info = calls.reset(env.reset, seed)
    for steps in itertools.count():
        if steps >= (_TRIAL_STEPS if has_ended else _MOST_TRIAL_STEPS):
            return
        own = obs.get(MASK_KEY) if isinstance(obs, dict) else None
        mask = (actions.flat_mask(space, own) & actions.flat_mask(space, masks.read(env, info)))[None]
        if (held := held - 1) <= 0 or not mask.all():
            action = nests.index(actions.at_random(space, mask, generator), 0)
            held = int(_MOST_REPEATS ** generator.random() ** 2)
        obs, _, terminated, truncated, info = calls.step(env.step, action)
        yield info
        if terminated or truncated:
            (obs, info), has_ended = calls.reset(env.reset, None), True


def _paths(info: Mapping[Any, Any]) -> Iterator[str]:
    for key, value in info.items():
        yield from (f"{key}/{path}" for path in _paths(value)) if isinstance(value, Mapping) else [str(key)]


def _number(key: str, value: Any) -> float:
    try:
        number = value if isinstance(value, float) else np.asarray(value).item()
        if math.isfinite(number):
            return float(number)
    except (TypeError, ValueError):
        pass
    raise _no_number(key, value)


def _no_number(key: str, value: Any) -> InputError:
    inner = next(iter(value), None) if isinstance(value, Mapping) else None
    cure = (
        "Report each step's cost as one number."
        if inner is None
        else f"Name a nested key, such as {key}/{inner}."
    )
    return InputError(
        f"cost_limits names {key!r}, which is not one finite number in the environment's info: "
        f"{reprlib.repr(value)}. {cure}"
    )
