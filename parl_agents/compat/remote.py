"""`parl.remote_class` and `parl.connect`. They are PARL's own, and need it only once they are used."""

from __future__ import annotations

from typing import Any

from parl_agents.actors.cluster import xparl
from parl_agents.errors import InputError


def connect(*arguments: Any, **keywords: Any) -> Any:
    return xparl.load().connect(*arguments, **keywords)


def remote_class(*arguments: Any, **keywords: Any) -> Any:
    """Without PARL a class can still be decorated, and making an object of it says what to install."""
    try:
        parl = xparl.load()
    except InputError:
        return (lambda *_, **__: xparl.load()) if arguments else remote_class
    return parl.remote_class(*arguments, **keywords)
