"""Calls into one environment: its `reset` and `step`, whose results are checked, and its wrappers."""

from __future__ import annotations

import numbers
import re
import reprlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from parl_agents.errors import InputError, unknown

OLD_API = (
    "The environment has the old Gym API. It needs Gymnasium's: subclass gymnasium.Env, let "
    "reset(seed=, options=) return (obs, info), and let step return (obs, reward, terminated, "
    "truncated, info). The package shimmy can wrap an environment that you cannot change."
)
_NUMBERS, _FLAGS = (float, int, np.floating, np.integer), (bool, np.bool_)
SAME = "The callable returns the same environment each time. Let it make a new one, or pass the instance."
_MISSING = object()
_seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_LIMITS = ("_max_episode_steps", "max_episode_steps", "max_cycles", "max_steps")
"""The attributes in which Gymnasium, PettingZoo, MiniGrid and others keep an episode's time limit."""
_LONGEST_LIMIT = 10**6
"""A larger number stands for no limit."""


class WarnOnce:
    """Gives each warning once, however many environments and steps cause it.

    While `silent` it only collects `messages`, as in a worker process, whose warnings the learner gives.
    """

    def __init__(self, silent: bool = False) -> None:
        self.silent = silent
        self.messages: list[str] = []

    def __call__(self, message: str) -> None:
        if message not in self.messages:
            self.messages.append(message)
            if not self.silent:
                warnings.warn(message, stacklevel=2)


def reset(function: Callable[..., Any], seed: int | None = None) -> tuple[Any, Any]:
    """Call an environment's `reset`, and return the observation and the info."""
    try:
        result = function(seed=seed)
    except TypeError as error:
        if re.search("keyword argument '(seed|options)'", str(error)):
            raise InputError(OLD_API) from error
        raise
    if not (isinstance(result, tuple) and len(result) == 2):
        raise InputError(OLD_API)
    return result[0], as_mapping(result[1], "info from reset")


def step_result(function: Callable[[Any], Any], action: Any) -> Any:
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
    """Call the `step` of an environment with one agent, and return its result in plain types."""
    obs, paid, terminated, truncated, info = step_result(function, action)
    if isinstance(paid, _NUMBERS) and type(terminated) is bool is type(truncated) and type(info) is dict:
        return obs, float(paid), terminated, truncated, info  # The usual case.
    return (
        obs,
        as_reward(paid),
        as_flag(terminated, "terminated"),
        as_flag(truncated, "truncated"),
        as_mapping(info),
    )


def as_reward(value: Any) -> float:
    """Return a reward as a float. It may be an array of one element."""
    try:
        return float(value if isinstance(value, _NUMBERS) else np.asarray(value).item())
    except (TypeError, ValueError):
        raise InputError(
            f"The environment's reward must be one number, not {reprlib.repr(value)}. Combine several "
            "objectives in a wrapper. For several agents, make both spaces Tuples with an entry for each, "
            "or write a PettingZoo ParallelEnv."
        ) from None


def as_flag(value: Any, name: str) -> bool:
    """Return a flag as a bool. `name` says which it is, for the error message."""
    if isinstance(value, _FLAGS):
        return bool(value)
    # A list or a dict is true whatever it holds.
    if np.size(value) > 1 or (isinstance(value, Mapping) and value):
        raise InputError(f"The environment's {name} must be one boolean, not {reprlib.repr(value)}.")
    return bool(np.any(np.array(value, bool)))


def as_mapping(value: Any, name: str = "info from step") -> Any:
    """Return `value`, which must be a mapping. `name` says what it is, for the error message."""
    if not isinstance(value, (dict, Mapping)):  # dict first: checking an abstract class is slow.
        raise InputError(f"The environment's {name} must be a dict, not {reprlib.repr(value)}.")
    return value


def was_seen(env: Any) -> bool:
    """Tell whether this function has been given the same simulator before."""
    known = id(env.unwrapped) in _seen
    _seen[id(env.unwrapped)] = env.unwrapped
    return known


def call_key(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the key of a method call. A later call with the same key replaces this one."""
    return name, *(one for one in args[:1] if isinstance(one, str)), *sorted(kwargs)


def call(envs: Sequence[Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Call a method of each environment. As in Gymnasium, the name of an attribute gives its value."""
    found = [attribute(env, name, _MISSING) for env in envs]
    public = (one for one in dir(envs[0].unwrapped) if not one.startswith("_"))
    if any(one is _MISSING for one in found):
        raise unknown("method of the environment:", name, public)
    is_setter = name == "set_wrapper_attr" and args and kwargs.get("force") is None
    if is_setter and attribute(envs[0], args[0], _MISSING) is _MISSING:
        # Gymnasium would add the attribute, to no effect.
        raise unknown("attribute of the environment:", args[0], public)
    if (args or kwargs) and not all(map(callable, found)):
        raise InputError(f"The environment's {name} is not a method, so it takes no arguments.")
    return [one(*args, **kwargs) if callable(one) else one for one in found]


def attribute(env: Any, name: str, default: Any = None) -> Any:
    """Return an attribute of the outermost layer that has it, among Gymnasium's or PettingZoo's wrappers."""
    while not hasattr(env, name) and env is not env.unwrapped:
        env = _inside(env)
    return getattr(env, name, default)


def wrappers(env: Any) -> Iterator[Any]:
    """Yield the wrappers from the outermost. In a `SyncVectorEnv`, go on into its first environment."""
    while env is not env.unwrapped:
        yield env
        env = _inside(env)
    if isinstance(env, gymnasium.vector.SyncVectorEnv):
        yield from wrappers(env.envs[0])


def innermost(env: Any) -> Any:
    """Return the simulator inside all wrappers. In a `SyncVectorEnv`, that is its first one."""
    inner = env.unwrapped
    return inner.envs[0].unwrapped if isinstance(inner, gymnasium.vector.SyncVectorEnv) else inner


def _inside(wrapper: Any) -> Any:
    return vars(wrapper).get("env", vars(wrapper).get("aec_env", wrapper.unwrapped))


def time_limit(env: Any) -> int | None:
    """Return the most steps of an episode, if the environment or one of its wrappers declares that."""
    layers, spec = [*wrappers(env), innermost(env)], getattr(env, "spec", None)
    sources = [[vars(layer).get(name) for layer in layers] for name in _LIMITS]
    sources.append([getattr(getattr(spec, "config", spec), "max_episode_steps", None)])  # As in EnvPool's.
    for declared in sources:
        counts = (int(one) for one in declared if isinstance(one, numbers.Integral))
        if limits := [count for count in counts if 1 < count <= _LONGEST_LIMIT]:
            return min(limits)
    return None
