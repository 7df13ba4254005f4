"""What the learner and an actor in another process say to each other."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Request(NamedTuple):
    """Asks for one rollout."""

    weights: dict[str, np.ndarray] | None
    """None if the actor has this version already."""
    version: int
    progress: float


class Waiting(NamedTuple):
    """An actor has no CPU yet."""

    reason: str


class Placed(NamedTuple):
    """An actor has a CPU, and is starting."""

    host: str = ""
    """Empty on the learner's machine."""


class Ready:
    """An actor has made its agent and its environments."""


class Failure(NamedTuple):
    """An exception in an actor, which a new actor would only repeat."""

    description: str
    is_bad_input: bool


class Lost(NamedTuple):
    """An actor is gone without an exception."""

    reason: str
