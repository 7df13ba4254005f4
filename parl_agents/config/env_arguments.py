"""Which of a run's `env_kwargs` apply to an environment that takes the place of its own."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec, load_env_creator

from parl_agents.envs import lookup


def left_open(env: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Those that `env` takes, and has not set itself as a partial or a registered id does."""
    maker = lookup.find(env)
    if not isinstance(maker, EnvSpec):
        return {key: value for key, value in stored.items() if _is_open(maker, key)}
    entry: Any = (
        load_env_creator(maker.entry_point) if isinstance(maker.entry_point, str) else maker.entry_point
    )
    bound = functools.partial(entry, **maker.kwargs)
    # `gymnasium.make` takes the time limit itself.
    return {key: value for key, value in stored.items() if key == "max_episode_steps" or _is_open(bound, key)}


def overridden(env: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's `env_kwargs` that differ from what a partial has set. In training they win."""
    own = env.keywords if isinstance(env, functools.partial) else {}
    if found := {key: value for key, value in kwargs.items() if key in own and repr(own[key]) != repr(value)}:
        warnings.warn(
            f"The run's env_kwargs {list(found)} override what the env has set itself.", stacklevel=4
        )
    return found


def for_another(env: Any, stored: Mapping[str, Any], passed: Mapping[str, Any]) -> dict[str, Any]:
    """`left_open` for an environment that is known not to be the run's own. A lambda's defaults are set."""
    kept, inner = left_open(env, stored), env.func if isinstance(env, functools.partial) else env
    if not inspect.isfunction(inner):
        return kept
    declared = inspect.signature(inner).parameters
    if inner.__name__ == "<lambda>":
        kept = {
            key: kept[key]
            for key in kept
            if key not in declared or declared[key].default is inspect.Parameter.empty
        }
    if unseen := [key for key in kept if key not in declared and key not in passed]:
        warnings.warn(
            f"The env that was passed also gets the run's {unseen}. To change that, pass env_kwargs=.",
            stacklevel=4,
        )
    return kept


def _is_open(maker: Callable[..., Any], key: str) -> bool:
    if isinstance(maker, functools.partial) and key in maker.keywords:
        return False
    try:
        inspect.signature(maker).bind_partial(**{key: None})
    except TypeError:
        return False
    except ValueError:  # It has no signature, as with some compiled classes.
        pass
    return True
