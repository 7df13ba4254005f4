"""Which of a run's `env_kwargs` apply to an environment that takes the place of its own."""

from __future__ import annotations

import functools
import inspect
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
