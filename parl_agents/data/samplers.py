"""Which rows of a ring are replayed."""

from __future__ import annotations

import numpy as np

from parl_agents.data.ring_storage import RingStorage
from parl_agents.data.sum_tree import SumTree


def uniform(storage: RingStorage, size: int) -> np.ndarray:
    """Some more than `size`, as not every row holds a step."""
    return np.random.randint(storage.oldest, storage.count, size + size // 4)


def by_priority(storage: RingStorage, tree: SumTree, size: int) -> np.ndarray:
    """At most `size` rows, each in proportion to its priority."""
    places = tree.find(np.random.random(size))
    places = places[tree.priorities[places] > 0]
    return storage.oldest + (places - storage.oldest) % storage.capacity


def importance_weights(priorities: np.ndarray, beta: float) -> np.ndarray:
    """(N P(i))^-β over the largest in the batch (Schaul et al., 2016)."""
    return ((priorities.min() / priorities) ** beta).astype(np.float32)
