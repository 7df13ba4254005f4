"""What the training loop knows of actors, whatever hosts them."""

from __future__ import annotations

import abc
from typing import Any, TypeVar

import numpy as np

from parl_agents.data.rollout import Experience

_Self = TypeVar("_Self", bound="Actors")


class Actors(abc.ABC):
    """Take weights and give experience. As a context manager, they close themselves."""

    takes_weights = True
    """False if the learner's own agent acts, so that copying its weights for `publish` can be spared."""

    def __init__(self) -> None:
        self._weights: dict[str, np.ndarray] | None = None
        self._version, self._progress = -1, 0.0

    def publish(self, weights: dict[str, np.ndarray], progress: float = 0.0) -> None:
        """Use `weights` from the next rollout on. `progress` moves the schedules of A3C's actors."""
        self._weights, self._progress = weights, progress
        self._version += 1

    @abc.abstractmethod
    def next(self) -> Experience:
        """Wait for what the next update learns from."""

    @abc.abstractmethod
    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every environment, between rollouts. Gives one result for each, in order.

        A rollout under way ends first. An actor that starts later gets the latest call of each method
        before it collects. While it is missing from a cluster, its environments give None.
        """

    def metrics(self) -> dict[str, float]:
        """How the actors fare: counts since their start, and rates since the last call."""
        return {}

    def snapshot(self) -> Any:
        """Between rollouts: where the episodes stand, or None if they cannot be brought back."""
        return None

    def restore(self, snapshot: Any) -> bool:
        """Before the first rollout: try to go on from a snapshot. Returns whether that worked."""
        return False

    @abc.abstractmethod
    def close(self) -> None:
        """Close the environments, and end any process that hosts them."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
