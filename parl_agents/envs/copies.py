"""Opens the copies of an environment, and looks into their wrappers."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium

from parl_agents.envs.warn_once import WarnOnce
from parl_agents.errors import InputError, unknown

SAME = "The callable returns the same environment each time. Let it make a new one, or pass the instance."
_MISSING = object()
_seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_STATISTICS = {
    "obs_rms": "each copy scales observations in its own way, and evaluation and resume start again from "
    "none. Use the setting normalize_observations in its place.",
    "return_rms": "resume starts again from none, and the reported returns are scaled too. "
    "Use the setting scale_rewards in its place.",
}
"""By the attribute in which a normalising wrapper keeps its running statistics."""


def make_all(make: Callable[[], Any], count: int) -> list[Any]:
    """`count` distinct copies. After a failure, none stays open."""
    envs: list[Any] = []
    with contextlib.ExitStack() as opened:
        for _ in range(count):
            try:
                envs.append(make())
            except Exception as error:
                if not envs:
                    raise
                raise InputError(
                    f"Copy {len(envs) + 1} of the environment cannot be made: {error!r}. If only one can be "
                    "open in a process, set num_envs=1, or set actors to num_envs."
                ) from error
            opened.callback(envs[-1].close)
        if len({id(env.unwrapped) for env in envs}) < count:
            raise InputError(SAME)
        opened.pop_all()
    return envs


def was_seen(env: Any) -> bool:
    """Whether this has been asked of the same environment before."""
    known, _seen[id(env.unwrapped)] = id(env.unwrapped) in _seen, env.unwrapped
    return known


def call_key(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, ...]:
    """A later call with the same key takes the place of this one: it names the same things to set."""
    return name, *(one for one in args[:1] if isinstance(one, str)), *sorted(kwargs)


def call(envs: Sequence[Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Call a method of each. As in Gymnasium, the name of a plain attribute gives its value."""
    found = [attribute(env, name, _MISSING) for env in envs]
    public = (one for one in dir(envs[0].unwrapped) if not one.startswith("_"))
    if any(one is _MISSING for one in found):
        raise unknown("method of the environment:", name, public)
    is_setter = name == "set_wrapper_attr" and args and kwargs.get("force") is None
    if (
        is_setter and attribute(envs[0], args[0], _MISSING) is _MISSING
    ):  # Gymnasium would add it, to no effect.
        raise unknown("attribute of the environment:", args[0], public)
    if (args or kwargs) and not all(map(callable, found)):
        raise InputError(f"The environment's {name} is no method, so it takes no arguments.")
    return [one(*args, **kwargs) if callable(one) else one for one in found]


def attribute(env: Any, name: str, default: Any = None) -> Any:
    """That of the outermost layer that has it, among Gymnasium's wrappers or PettingZoo's."""
    while not hasattr(env, name) and env is not env.unwrapped:
        env = vars(env).get("env", vars(env).get("aec_env", env.unwrapped))
    return getattr(env, name, default)


def wrappers(env: Any) -> Iterator[Any]:
    """From the outermost; in a `SyncVectorEnv`, on into its first copy."""
    while isinstance(env, (gymnasium.Wrapper, gymnasium.vector.VectorWrapper)):
        yield env
        env = env.env
    if isinstance(env, gymnasium.vector.SyncVectorEnv):
        yield from wrappers(env.envs[0])


def name_normalizers(env: Any, warn: WarnOnce) -> None:
    """Warn of wrappers whose running statistics no checkpoint holds."""
    for wrapper in wrappers(env):
        for held, effect in _STATISTICS.items():
            if held in vars(wrapper) and getattr(wrapper, "update_running_mean", True):
                warn(f"The statistics of the wrapper {type(wrapper).__name__} are not saved: {effect}")
