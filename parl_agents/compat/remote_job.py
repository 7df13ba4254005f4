"""The job's end of an object of a remote class."""

from __future__ import annotations

import contextlib
import os
import pickle
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import gymnasium

from parl_agents._runtime import limit_cores
from parl_agents.backend.process import tune_process

_SECONDS_BETWEEN_MEMORY_CHECKS = 0.5


class Order(NamedTuple):
    """What a job needs to make the object."""

    make: bytes
    """A pickled function without arguments."""
    env_specs: dict[str, bytes]
    """Gymnasium's registry. The job does not run the script, which may have registered environments."""
    max_memory: float | None

    @staticmethod
    def of(make: Callable[[], Any], max_memory: float | None) -> Order:
        specs = {}
        for name, spec in list(gymnasium.registry.items()):
            with contextlib.suppress(Exception):  # Gymnasium names the id, should the object ask for it.
                specs[name] = cloudpickle.dumps(spec)
        return Order(cloudpickle.dumps(make), specs, max_memory)


class Raised(NamedTuple):
    """An exception in a call."""

    kind: str
    """The name of its class in `parl.remote.exceptions`."""
    description: str


class Holder:
    """Keeps the object, and does to it what the caller's proxy asks for."""

    def __init__(self, order: Order) -> None:
        limit_cores(1)
        tune_process()
        make = pickle.loads(order.make)
        for name in order.env_specs.keys() - gymnasium.registry.keys():
            with contextlib.suppress(Exception):
                gymnasium.registry[name] = pickle.loads(order.env_specs[name])
        if order.max_memory is not None:
            most = _megabytes() + order.max_memory
            threading.Thread(target=_exit_above, args=(most,), daemon=True).start()
        self._object = make()

    def answer(self, action: str, name: str, data: bytes) -> bytes | Raised:
        """`action` is `call`, `get` or `set`. `data` has its arguments."""
        from parl.remote import communication

        try:
            arguments, keywords = communication.loads_argument(data)
            return communication.dumps_return(getattr(self, f"_{action}")(name, *arguments, **keywords))
        except Exception as error:
            kinds = (AttributeError, communication.SerializeError, communication.DeserializeError)
            kind = type(error).__name__ if type(error) in kinds else "Error"
            return Raised(f"Remote{kind}", traceback.format_exc())

    def _call(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self._object, name)(*arguments, **keywords)

    def _get(self, name: str) -> list[Any]:
        """A list of the attribute's value. It is empty for an unknown name, which is taken for a method."""
        if name in getattr(self._object, "__dict__", ()) or hasattr(type(self._object), name):
            return [getattr(self._object, name)]
        return []

    def _set(self, name: str, value: Any) -> None:
        setattr(self._object, name, value)


def _megabytes() -> float:
    import psutil

    return psutil.Process().memory_info().rss / 2**20


def _exit_above(megabytes: float) -> None:
    """xparl's own limit would count Paddle and the other imports too, which alone exceed a usual one."""
    while _megabytes() <= megabytes:
        time.sleep(_SECONDS_BETWEEN_MEMORY_CHECKS)
    os._exit(1)
