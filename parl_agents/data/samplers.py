"""Samplers choose the rows that are replayed: uniformly, or by priority."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from parl_agents.data.ring_storage import NO_ROW, RingStorage
from parl_agents.errors import TrainingError
from parl_agents.settings.off_policy import OffPolicySettings

PRIORITY_EPSILON = 1e-3
"""Keeps every step's priority above zero."""
_MAX_DRAWS = 1000
_CHILDREN = 32
"""The children of each node of a sum tree. NumPy's cost is in the number of levels, not in their width."""


def draw_until(count: int, draw_usable: Callable[[], np.ndarray]) -> np.ndarray:
    """Return `count` rows from repeated calls of `draw_usable`, which rejects the rows that hold no step."""
    found = np.zeros(0, np.int64)
    for _ in range(_MAX_DRAWS):
        found = np.concatenate([found, draw_usable()])
        if len(found) >= count:
            return found[:count]
    raise TrainingError(
        f"Too few stored rows hold a whole step to draw {count:,}. Raise buffer_size, or give more data."
    )


class UniformSampler:
    """Draws every step of a ring with the same probability. It ignores all that concerns priorities."""

    max_priority = 1.0
    """The highest priority so far, which new steps get."""

    def __init__(self, storage: RingStorage, settings: OffPolicySettings) -> None:
        self._storage, self._settings = storage, settings

    def draw(self, count: int) -> np.ndarray:
        """Return `count` rows that hold steps, drawn with replacement."""
        return draw_until(count, lambda: self._draw_usable(count))

    def weights(self, rows: np.ndarray, progress: float) -> np.ndarray | None:
        """Return the importance-sampling weights of drawn rows. `progress` goes from 0 to 1 over the run."""
        return None

    def add(self, start: int, step_rows: np.ndarray) -> None:
        """Take note that the rows from `start` on are new, and that `step_rows` got their steps."""

    def set_errors(self, rows: np.ndarray, errors: np.ndarray) -> None:
        """Set the priorities of rows from their TD errors."""

    def get_priorities(self) -> np.ndarray | None:
        """Return the priorities of the rows that are held, oldest first."""
        return None

    def set_priorities(self, priorities: np.ndarray | None) -> None:
        """Restore the newest of what `get_priorities` returned. With None, all steps count as new."""

    def _draw_usable(self, count: int) -> np.ndarray:
        rows = np.random.randint(self._storage.oldest, self._storage.count, count + count // 4)
        return rows[self._storage.has_step(rows)]


class PrioritizedSampler(UniformSampler):
    """Draws steps in proportion to their priorities (Schaul et al., 2016)."""

    def __init__(self, storage: RingStorage, settings: OffPolicySettings) -> None:
        super().__init__(storage, settings)
        self._tree = SumTree(storage.capacity)

    def weights(self, rows: np.ndarray, progress: float) -> np.ndarray:
        """Return (N P(i))^-β, divided by the largest in the batch."""
        initial_beta = self._settings.importance_exponent
        beta = initial_beta + (1 - initial_beta) * min(1.0, progress)
        priorities = self._tree.priorities[rows % self._storage.capacity]
        return ((priorities.min() / priorities) ** beta).astype(np.float32)

    def add(self, start: int, step_rows: np.ndarray) -> None:
        self._set(np.arange(start, self._storage.count), 0.0)
        self._set(step_rows[step_rows >= self._storage.oldest], self.max_priority)

    def set_errors(self, rows: np.ndarray, errors: np.ndarray) -> None:
        priorities = (np.abs(errors) + PRIORITY_EPSILON) ** self._settings.priority_exponent
        self._set(rows, priorities)
        self.max_priority = max(self.max_priority, float(priorities.max()))

    def get_priorities(self) -> np.ndarray:
        rows = np.arange(self._storage.oldest, self._storage.count)
        return self._tree.priorities[rows % self._storage.capacity]

    def set_priorities(self, priorities: np.ndarray | None) -> None:
        rows = np.arange(self._storage.oldest, self._storage.count)
        if priorities is None:
            priorities = self.max_priority * (self._storage.get("next", rows) != NO_ROW)
        self._set(rows, priorities[len(priorities) - len(rows) :])

    def _draw_usable(self, count: int) -> np.ndarray:
        storage = self._storage
        places = self._tree.find(np.random.random(count))
        places = places[self._tree.priorities[places] > 0]
        rows = storage.oldest + (places - storage.oldest) % storage.capacity
        usable = storage.has_step(rows)
        if not usable.all():  # Their older frames were overwritten.
            self._set(rows[~usable], 0.0)
        return rows[usable]

    def _set(self, rows: np.ndarray, priorities: np.ndarray | float) -> None:
        places = rows % self._storage.capacity
        if self._storage.undo:
            self._storage.undo.callback(self._tree.set, places, self._tree.priorities[places])
        self._tree.set(places, priorities)


class SumTree:
    """Holds `size` priorities and their partial sums, so that setting and finding take logarithmic time."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []
        while size > 1 or not self._levels:
            size = (size + _CHILDREN - 1) // _CHILDREN
            self._levels.append(np.zeros((size, _CHILDREN)))
        self.priorities = self._levels[0].reshape(-1)

    def set(self, places: np.ndarray, priorities: np.ndarray | float) -> None:
        """Set the priorities at these places."""
        self.priorities[places] = priorities
        for lower, upper in itertools.pairwise(self._levels):
            places = np.unique(places // _CHILDREN)
            upper.reshape(-1)[places] = lower[places].sum(1)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """Return the places at these fractions of the total. Rounding may give one whose priority is 0."""
        places, each = np.zeros(len(fractions), np.int64), np.arange(len(fractions))
        rest = fractions * self._levels[-1].sum()
        for level in reversed(self._levels):
            children = level[places.clip(max=len(level) - 1)]
            ends = children.cumsum(1)
            child = (ends[:, :-1] <= rest[:, None]).sum(1)
            rest = rest - ends[each, child] + children[each, child]
            places = places * _CHILDREN + child
        return places.clip(max=len(self.priorities) - 1)
