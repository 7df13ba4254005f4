"""Draws rows in proportion to their priorities."""

from __future__ import annotations

import itertools

import numpy as np

_FAN = 32
"""Children of a node. NumPy's cost is in the number of levels, not in their width."""


class SumTree:
    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []
        while size > 1 or not self._levels:
            size = -(-size // _FAN)
            self._levels.append(np.zeros((size, _FAN)))
        self.priorities = self._levels[0].reshape(-1)

    def set(self, rows: np.ndarray, priorities: np.ndarray | float) -> None:
        self.priorities[rows] = priorities
        for lower, upper in itertools.pairwise(self._levels):
            rows = np.unique(rows // _FAN)
            upper.reshape(-1)[rows] = lower[rows].sum(1)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The rows at these fractions of the total. Rounding may give one of no priority."""
        rows, each = np.zeros(len(fractions), np.int64), np.arange(len(fractions))
        rest = fractions * self._levels[-1].sum()
        for level in reversed(self._levels):
            children = level[rows.clip(max=len(level) - 1)]
            ends = children.cumsum(1)
            child = (ends[:, :-1] <= rest[:, None]).sum(1)
            rest = rest - ends[each, child] + children[each, child]
            rows = rows * _FAN + child
        return rows.clip(max=len(self.priorities) - 1)
