"""What the training loop knows of a source of experience, and of actors, whatever hosts them."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from parl_agents.data.rollout import Experience
from parl_agents.errors import InputError

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent

_Self = TypeVar("_Self", bound="Source")


class Source(abc.ABC):
    """Gives the experience for each update. As a context manager, it closes itself."""

    def sync(self, agent: LearningAgent) -> None:  # noqa: B027 (not every source needs the weights)
        """Take what `next` needs of the learner's present state."""

    @abc.abstractmethod
    def next(self) -> Experience:
        """Wait for what the next update learns from."""

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every environment, between rollouts, and return one result for each, in order.

        A rollout under way ends first. An actor that starts later gets the latest call of each method
        before it collects. While it is missing from a cluster, its environments give None.
        """
        raise InputError(f"This run has no training environments on which to call {name}.")

    def metrics(self) -> dict[str, float]:
        """Return how the source fares: counts since its start, and rates since the last call."""
        return {}

    def snapshot(self) -> Any:
        """Return where the source stands between updates, as nested plain values and arrays."""
        return None

    def restore(self, snapshot: Any) -> bool:
        """Go on from a snapshot, before the first `next`. Return False if open episodes are lost."""
        return True

    def close(self) -> None:  # noqa: B027 (not every source holds anything)
        """Close the environments, and end any process that hosts them."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Actors(Source):
    """A source that plays in environments, with the weights that were last published to it."""

    def __init__(self) -> None:
        self._weights: dict[str, np.ndarray] | None = None
        self._version, self._progress = -1, 0.0

    def publish(self, weights: dict[str, np.ndarray], progress: float = 0.0) -> None:
        """Use `weights` from the next rollout on. `progress` moves the schedules of the actors' algorithm."""
        self._weights, self._progress = weights, progress
        self._version += 1

    def sync(self, agent: LearningAgent) -> None:
        self.publish(agent.actor_weights(), agent.alg.progress)

    def restore(self, snapshot: Any) -> bool:
        return False
