"""Opens the copies of an environment, and looks into their wrappers."""

from __future__ import annotations

import contextlib
import numbers
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium

from parl_agents.errors import InputError, unknown

SAME = "The callable returns the same environment each time. Let it make a new one, or pass the instance."
_MISSING = object()
_seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_LIMITS = ("_max_episode_steps", "max_episode_steps", "max_cycles", "max_steps")
"""The attributes in which Gymnasium, PettingZoo, MiniGrid and others keep an episode's time limit."""
_LONGEST_LIMIT = 10**6
"""A larger number stands for no limit."""


def make_all(make: Callable[[], Any], count: int) -> list[Any]:
    """`count` distinct copies. After a failure, none stays open."""
    envs: list[Any] = []
    with contextlib.ExitStack() as opened:
        for _ in range(count):
            try:
                envs.append(make())
            except Exception as error:
                if not envs or isinstance(error, InputError):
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
        env = _inside(env)
    return getattr(env, name, default)


def wrappers(env: Any) -> Iterator[Any]:
    """From the outermost, Gymnasium's or PettingZoo's; in a `SyncVectorEnv`, on into its first copy."""
    while env is not env.unwrapped:
        yield env
        env = _inside(env)
    if isinstance(env, gymnasium.vector.SyncVectorEnv):
        yield from wrappers(env.envs[0])


def innermost(env: Any) -> Any:
    """The simulator inside all wrappers; in a `SyncVectorEnv`, that of its first copy."""
    inner = env.unwrapped
    return inner.envs[0].unwrapped if isinstance(inner, gymnasium.vector.SyncVectorEnv) else inner


def _inside(wrapper: Any) -> Any:
    return vars(wrapper).get("env", vars(wrapper).get("aec_env", wrapper.unwrapped))


def time_limit(env: Any) -> int | None:
    """The most steps of an episode, if the environment or one of its wrappers declares that."""
    layers, spec = [*wrappers(env), innermost(env)], getattr(env, "spec", None)
    sources = [[vars(layer).get(name) for layer in layers] for name in _LIMITS]
    sources.append([getattr(getattr(spec, "config", spec), "max_episode_steps", None)])  # As in EnvPool's.
    for declared in sources:
        counts = (int(one) for one in declared if isinstance(one, numbers.Integral))
        if limits := [count for count in counts if 1 < count <= _LONGEST_LIMIT]:
            return min(limits)
    return None
