"""`parl.connect` and `parl.remote_class`, on the jobs and connections that `pa.train` uses for its actors.

They need PARL only once they are used. Their exceptions are PARL's own classes.
"""

from __future__ import annotations

import functools
import glob
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from parl_agents.cluster import shipping, xparl
from parl_agents.cluster.host import ClusterHost
from parl_agents.cluster.keys import KeyChoice
from parl_agents.cluster.remote_objects import ObjectSpec, Proxy, ProxyWithFutures, RemoteObject
from parl_agents.compat import logger
from parl_agents.errors import InputError
from parl_agents.settings.groups import ActorSettings

_host_of: Callable[[int], ClusterHost] | None = None
"""Gives the connection of the process with that id, since a forked process needs its own."""


def connect(
    master_address: str,
    distributed_files: Sequence[str] = (),
    recursive_watch: bool = False,
    *,
    cluster_key: KeyChoice = None,
) -> None:
    """Connect to a cluster, on which the objects of remote classes are then created.

    Your Python source files are sent to the cluster automatically.

    Args:
        master_address: The master's address, as `HOST:PORT`.
        distributed_files: Paths or glob patterns of data files to send as well.
        recursive_watch: Whether to send the source in all subfolders of the script's folder, imported or not.
        cluster_key: A key file other than the default one, or False for a cluster without a key.
    """
    global _host_of
    if _is_in_a_job():
        return
    s = ActorSettings.parse({"actors": 1, "cluster": master_address, "cluster_files": distributed_files})
    script = Path(getattr(sys.modules["__main__"], "__file__", "")).parent
    source = [glob.escape(str(path)) for path in shipping.source_in(script)] if recursive_watch else []
    shipment = shipping.Shipment([*s.cluster_files, *source], "distributed_files")
    host_of = functools.cache(lambda pid: ClusterHost(str(s.cluster), cluster_key, shipment))
    host_of(os.getpid())
    _host_of = host_of


def remote_class(
    cls: Any = None, *, max_memory: float | None = None, wait: bool = True, n_gpu: int = 0
) -> Any:
    """Decorate a class so that each of its objects runs on one CPU of the cluster until it is deleted.

    Inside a job on the cluster, the class stays an ordinary one.

    Args:
        cls: The class, when the decorator is used without parentheses.
        max_memory: If given, an object is ended once its process has grown by this many MB.
        wait: Whether a call waits for its result. If False, it returns a `FutureObject` at once.
        n_gpu: It must be 0, since remote objects run on CPUs.
    """
    if n_gpu:
        raise InputError(f"Remote objects run on CPUs, so n_gpu must be 0, not {n_gpu!r}.")
    if not (max_memory is None or (isinstance(max_memory, (int, float)) and max_memory > 0)):
        raise InputError(f"max_memory must be a positive number of MB, not {max_memory!r}.")
    if cls is None:
        return functools.partial(remote_class, max_memory=max_memory, wait=wait)
    if not inspect.isclass(cls):
        raise InputError(f"remote_class takes a class, and options by keyword. It got {cls!r}.")
    return cls if _is_in_a_job() else _RemoteClass(cls, max_memory, wait)


def __getattr__(name: str) -> Any:
    """Return PARL's exceptions, under the names that they have in `parl.remote`."""
    if name == "exceptions" or name.endswith(("Error", "Empty")):
        return getattr(xparl.load().remote, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _is_in_a_job() -> bool:
    return os.environ.get("XPARL") == "True"


class _RemoteClass:
    """Calling it makes a remote object. A job that unpickles it, and a subclass, get the original class."""

    def __init__(self, cls: type, max_memory: float | None, wait: bool) -> None:
        functools.update_wrapper(self, cls, updated=())
        self._original, self._max_memory, self._wait = cls, max_memory, wait

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Proxy:
        errors = xparl.load().remote.exceptions
        if _host_of is None:
            raise InputError(f"Call connect('HOST:PORT') before you make a remote {self._original.__name__}.")
        try:
            spec = ObjectSpec.of(functools.partial(self, *arguments, **keywords), self._max_memory)
        except Exception as error:
            raise errors.RemoteSerializeError("__init__", repr(error)) from error
        remote = RemoteObject(_host_of(os.getpid()), spec, self._wait, logger)
        return (Proxy if self._wait else ProxyWithFutures)(self._original, remote)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, Proxy) and vars(instance)["_xparl_class"] is self._original

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        return (self._original,)

    def __reduce__(self) -> tuple[Any, ...]:
        """A job imports the class's module. A class of the script, or of a function, travels by value."""
        module, name = sys.modules.get(self._original.__module__), self._original.__qualname__
        if module is not sys.modules["__main__"] and getattr(module, name, None) is self:
            return pkgutil.resolve_name, (f"{self._original.__module__}:{name}",)
        return _same, (self._original,)


def _same(cls: type) -> type:
    return cls
