"""An environment that the user has made already. It is lent to one use at a time, and never closed."""

from __future__ import annotations

import pickle
import warnings
import weakref
from typing import Any

import cloudpickle
import gymnasium

from parl_agents.envs import atari, zoo
from parl_agents.errors import InputError

EVALUATION = "Evaluation beside training, as with eval_every,"
_lent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""By the id of an environment that is in use, the wrapper in which it was lent."""


def is_environment(env: object) -> bool:
    is_gymnasium = isinstance(env, (gymnasium.Env, gymnasium.vector.VectorEnv))
    return is_gymnasium or zoo.is_parallel(env) or zoo.is_turn_based(env)


class Instance:
    """Stands in for a callable that makes environments."""

    def __init__(self, env: Any) -> None:
        if isinstance(env, gymnasium.vector.VectorEnv) and env.closed:
            raise InputError("The vector environment is closed already.")
        self._env = env

    def __call__(self, *, render_mode: str | None = None) -> Any:
        if render_mode not in (None, own := getattr(self._env, "render_mode", None)):
            raise InputError(f"The environment was made with render_mode={own!r}, not {render_mode!r}.")
        if isinstance(self._env, gymnasium.Env) and atari.shows_screen(self._env):
            return _borrowed(self._pickled("Atari's preprocessing, which changes the emulator,"))
        if id(self._env.unwrapped) in _lent:
            return _borrowed(self.duplicate(EVALUATION))
        _lent[id(self._env.unwrapped)] = wrapper = _borrowed(self._env)
        return wrapper

    def duplicate(self, user: str) -> Any:
        """For `user`, which begins a sentence."""
        copy = self._pickled(user)
        is_rebuilt = isinstance(self._env.unwrapped, gymnasium.utils.EzPickle)
        warnings.warn(
            f"{user} gets a pickled copy of the environment instance"
            f"{', which has only what its constructor gave it' if is_rebuilt else ''}. "
            "If such a copy is not an independent and equal one, pass a callable that makes the environment.",
            stacklevel=1,
        )
        return copy

    def _pickled(self, user: str) -> Any:
        try:
            return pickle.loads(cloudpickle.dumps(self._env))
        except Exception as error:
            raise InputError(
                f"{user} needs an environment of its own, and this instance cannot be pickled: {error!r}. "
                "Pass a callable that makes a new one each time."
            ) from None


def _borrowed(env: Any) -> Any:
    """In a wrapper whose `close` only gives it back."""
    base: Any = gymnasium.vector.VectorWrapper
    if not isinstance(env, gymnasium.vector.VectorEnv):
        base = gymnasium.Wrapper if isinstance(env, gymnasium.Env) else zoo.wrapper_class(env)

    def close(self: Any, **_: Any) -> None:
        if _lent.get(id(env.unwrapped)) is self:
            del _lent[id(env.unwrapped)]

    return type("Borrowed", (base,), {"close": close})(env)
