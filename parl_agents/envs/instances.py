"""An environment that the user has made already. It is lent to one use at a time, and never closed."""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Sequence
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from parl_agents.envs import atari, zoo
from parl_agents.errors import InputError

EVALUATION = "Evaluation beside training, as with eval_every,"
_lent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""By the id of an environment that is in use, the wrapper in which it was lent."""


def is_environment(env: object) -> bool:
    is_gymnasium = isinstance(env, (gymnasium.Env, gymnasium.vector.VectorEnv))
    return is_gymnasium or zoo.is_parallel(env) or zoo.is_turn_based(env)


def lent(env: Any, seeds: Sequence[int]) -> Any:
    """Prepare an instance for one use, whose episodes will have these seeds. Anything else stays as it is."""
    return Instance(env, seeds) if is_environment(env) else env


class Instance:
    """Stands in for a callable that makes environments.

    A device, or a simulator in another process, may await an action after each reset. With the `seeds` of
    the coming episodes known, the reset that examines the instance also opens its first episode, and the one
    that follows an episode's end opens the next.
    """

    def __init__(self, env: Any, seeds: Sequence[int] = ()) -> None:
        is_vector = isinstance(env, gymnasium.vector.VectorEnv)
        if is_vector and env.closed:
            raise InputError("The vector environment is closed already.")
        self._env, self._resets = env, _Resets(seeds[:1] if is_vector else seeds)

    def __call__(self, *, render_mode: str | None = None) -> Any:
        if render_mode not in (None, own := getattr(self._env, "render_mode", None)):
            raise InputError(f"The environment was made with render_mode={own!r}, not {render_mode!r}.")
        if isinstance(self._env, gymnasium.Env) and atari.shows_screen(self._env):
            return _borrowed(self.duplicate("Atari's preprocessing, which changes the emulator,"), _Resets())
        if id(self._env.unwrapped) in _lent:
            return _borrowed(self.duplicate(EVALUATION), _Resets())
        _lent[id(self._env.unwrapped)] = wrapper = _borrowed(self._env, self._resets)
        return wrapper

    def duplicate(self, user: str) -> Any:
        """Make a copy for `user`, which begins a sentence."""
        try:
            return pickle.loads(cloudpickle.dumps(self))._env  # noqa: SLF001
        except Exception as error:
            raise InputError(
                f"{user} needs an environment of its own, and this instance cannot be pickled: {error!r}. "
                "Pass a callable that makes a new one each time."
            ) from None

    def __getstate__(self) -> tuple[Any, _Resets, dict[str, Any]]:
        """An `EzPickle` is made anew by its constructor, so what was changed since then travels beside it."""
        if isinstance(inner := self._env.unwrapped, gymnasium.utils.EzPickle):
            return self._env, _Resets(), _plain_state(inner)
        return self._env, self._resets, {}

    def __setstate__(self, state: tuple[Any, _Resets, dict[str, Any]]) -> None:
        self._env, self._resets, plain_state = state
        _assign(self._env.unwrapped, plain_state)


def _plain_state(holder: Any) -> dict[str, Any]:
    """The attributes that are numbers, text or arrays; and as a dict, those of a MuJoCo model."""
    names = getattr(holder, "__dict__", None) or [name for name in dir(holder) if not name.startswith("_")]
    state: dict[str, Any] = {}
    for name in names:
        if type(value := getattr(holder, name)).__name__ in ("MjModel", "MjOption"):
            state[name] = _plain_state(value)
        elif isinstance(value, np.ndarray):
            state |= {} if value.dtype.hasobject else {name: value}
        elif (
            isinstance(value, (int, float, str, np.number)) and type(holder).__name__ != "MjModel"
        ):  # Its are sizes.
            state[name] = value
    return state


def _assign(holder: Any, state: dict[str, Any]) -> None:
    """Arrays change in place, as the simulator may hold them too."""
    for name, value in state.items():
        own: Any = getattr(holder, name, None)
        if isinstance(value, dict):
            _assign(own, value)
        elif not (isinstance(own, np.ndarray) and own.shape == np.shape(value)):
            setattr(holder, name, value)
        elif own.flags.writeable:
            own[...] = value


class _Resets:
    """Spares an environment a reset where the last one, with no step since, serves as well."""

    def __init__(self, seeds: Sequence[int] = ()) -> None:
        self._to_come, self._is_first = list(seeds), bool(seeds)
        self._opened: tuple[int | None, Any] | None = None

    def reset(self, env: Any, seed: int | None, options: Any) -> Any:
        if (
            self._opened
            and not options
            and (self._is_first or (seed is not None and seed == self._opened[0]))
        ):
            return self._opened[1]
        if self._to_come and (seed is None or self._is_first or seed == self._to_come[0]):
            seed = self._to_come.pop(0)
        self._opened = seed, env.reset(seed=seed, options=options)
        return self._opened[1]

    def step(self, env: Any, action: Any) -> Any:
        self._opened, self._is_first = None, False
        return env.step(action)


def _borrowed(env: Any, resets: _Resets) -> Any:
    """In a wrapper whose `close` only gives it back."""
    base: Any = gymnasium.vector.VectorWrapper
    if not isinstance(env, gymnasium.vector.VectorEnv):
        base = gymnasium.Wrapper if isinstance(env, gymnasium.Env) else zoo.wrapper_class(env)

    class Borrowed(base):
        def reset(self, seed: int | None = None, options: Any = None) -> Any:
            return resets.reset(env, seed, options)

        def step(self, action: Any) -> Any:
            return resets.step(env, action)

        def close(self, **_: Any) -> None:
            if _lent.get(id(env.unwrapped)) is self:
                del _lent[id(env.unwrapped)]

    return Borrowed(env)
