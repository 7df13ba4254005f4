"""A replay buffer that knows which rows belong together, although those of its columns interleave."""

from __future__ import annotations

import array
import bisect
from collections.abc import Iterator
from typing import Any

import numpy as np

from parl_agents.data.replay_buffer import Cursor, NewStep, ReplayBuffer
from parl_agents.data.ring_storage import Forms
from parl_agents.settings.off_policy import OffPolicySettings


class TrajectoryBuffer(ReplayBuffer):
    """A trajectory is the rows of one column, from one that `_opens` it up to the next that does.

    Rows hold only that flag and their column's name. The index is built from them as it is needed.
    """

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        settings: OffPolicySettings,
        frame_stack: int,
        more: Forms,
    ) -> None:
        fields = {"column": ((), np.int64), "opens": ((), bool)} | more
        super().__init__(observation_space, action_space, settings, frame_stack, fields)

    def seek(self, cursor: Cursor) -> None:
        super().seek(cursor)
        self._indexed, self._latest = 0, dict[int, Any]()
        self._index: list[Any] = [None] * self._rows.capacity

    def _opens(self, step: NewStep) -> bool:
        """Of a step that does not go on from where the last one of its column led."""
        return True

    def _put(self, step: NewStep) -> None:
        super()._put(step)
        store, column = self._rows, step.column + 2  # Zero is left for the older frames of a stack.
        if step.is_fresh:
            store.put(step.row, column=column, opens=self._opens(step))
        if step.leads_to != step.row:
            store.put(step.leads_to, column=column)

    def _around(self, rows: np.ndarray) -> Iterator[tuple[Any, int]]:
        """Each row's trajectory, as row numbers of which the first may be gone, and its place there."""
        store = self._rows
        new = np.arange(max(self._indexed, store.oldest), store.count)
        columns, flags = store.get("column", new).tolist(), store.get("opens", new).tolist()
        for row, column, opens in zip(new.tolist(), columns, flags, strict=True):
            if opens or column not in self._latest:
                self._latest[column] = array.array("q")
            self._index[row % store.capacity] = self._latest[column]
            self._latest[column].append(row)
        self._indexed = store.count
        for row in rows.tolist():
            yield (trajectory := self._index[row % store.capacity]), bisect.bisect_left(trajectory, row)
