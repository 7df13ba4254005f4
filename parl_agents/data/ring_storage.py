"""The replay buffer's storage: a ring of observations, each with the step that was taken from it."""

from __future__ import annotations

import array
import bisect
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest

NO_ROW = -1
Fields = dict[str, tuple[Any, Any]]
"""The shape and the dtype of each field of a row, by name."""
OMITTED = (0,), np.float32
"""Declares a field that is not stored, since it can be computed from the others."""
MASK = (0,), bool
"""Declares an action mask, which takes no room until some mask forbids an action."""
TRAJECTORY_FIELDS: Fields = {"column": ((), np.int64), "opens": ((), bool)}
"""A ring needs these fields for `trajectories`, since the rows of parallel environments interleave."""


def _row_fields(observation_space: Any, action_space: Any, frame_stack: int) -> Fields:
    """Return the fields that every ring has. Replay files number them in this order."""
    fields: Fields = {}
    for path, space in nests.named_leaves(spaces.as_nest(observation_space), "obs").items():
        shape = (space.shape[0] // frame_stack, *space.shape[1:]) if frame_stack > 1 else space.shape
        fields[path] = shape, np.float32 if space.dtype == np.float64 else space.dtype
    is_discrete = spaces.options(action_space)
    return fields | {
        "mask": MASK,
        "action": ((), np.int64) if is_discrete else ((spaces.size(action_space),), np.float32),
        "reward": ((), np.float32),
        "terminated": ((), bool),
        "next": ((), np.int64),
        "previous": ((), np.int64),
    }


def row_bytes(observation_space: Any, action_space: Any, frame_stack: int, more: Fields | None = None) -> int:
    """Return the size of a row without action masks. The arguments are those of `RingStorage`."""
    fields = _row_fields(observation_space, action_space, frame_stack) | (more or {})
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in fields.values())


class RingStorage:
    """A ring of rows, which are numbered as they are added. A new row overwrites the oldest.

    The field `next` is the number of the row that the step led to, or `NO_ROW` if the row holds no step.
    Of a `frame_stack`, a row holds only the newest frame. The field `previous` is the number of the row with
    the frame before it, or `NO_ROW` if that frame is blank. `more` adds fields, or replaces them.
    """

    def __init__(
        self, observation_space: Any, action_space: Any, capacity: int, frame_stack: int, more: Fields
    ) -> None:
        self.capacity, self._stack, self._spaces = capacity, frame_stack, spaces.as_nest(observation_space)
        fields = _row_fields(observation_space, action_space, frame_stack) | more
        self.arrays = {name: np.zeros((capacity, *shape), dtype) for name, (shape, dtype) in fields.items()}
        self._obs_fields = list(nests.named_leaves(self._spaces, "obs"))
        self._unallocated = {name for name, values in self.arrays.items() if not values.size}
        self._initial_values = dict.fromkeys(more.keys() - self._obs_fields, 0) | {"next": NO_ROW}
        self.undo: contextlib.ExitStack | None = None
        """During a transaction, this collects the calls that would roll it back."""
        self.seek(0, 0)

    def seek(self, oldest: int, count: int) -> None:
        """Declare that `count` rows were added in all, and that those before `oldest` are gone."""
        self._floor, self.count = oldest, count
        self._indexed = 0
        self._trajectory_by_place: list[Any] = []
        self._trajectory_by_column: dict[int, Any] = {}

    @property
    def oldest(self) -> int:
        """The number of the oldest row that is held. A restored ring may hold fewer rows than fit."""
        return max(self._floor, self.count - self.capacity)

    @property
    def row_bytes(self) -> int:
        """The current size of a row, with the action masks that have been allocated."""
        return sum(values[0].nbytes for values in self.arrays.values())

    def get(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Return one field of these rows."""
        return self.arrays[name][rows % self.capacity]

    def put(self, rows: np.ndarray, **fields: np.ndarray) -> None:
        """Set some fields of these rows. Rows that are no longer held are skipped."""
        if min(rows.tolist()) < self.oldest:
            rows, fields = nests.index((rows, fields), rows >= self.oldest)
        places = rows % self.capacity
        for name, values in fields.items():
            self._set(name, places, values)

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return a copy of every field at the places of these rows."""
        return [self.get(name, rows) for name in self.arrays]

    def write(self, rows: np.ndarray, fields: Sequence[np.ndarray]) -> None:
        """Put back what `read` returned. A mask of no width allows every action."""
        for name, values in zip(self.arrays, fields, strict=True):
            self._set(name, rows % self.capacity, values if values.size else True)

    def accepts(self, name: str, values: np.ndarray) -> bool:
        """Return whether `write` can take these values for a field."""
        is_blank_mask = values.dtype == bool and not values.size
        return name in self._unallocated or is_blank_mask or values.shape[1:] == self.arrays[name].shape[1:]

    def back_up(self, open_rows: list[int], steps: int) -> None:
        """Let the transaction restore `open_rows`, and all rows that `steps` new steps can overwrite."""
        assert self.undo
        most = min(self.capacity, 2 * self._stack * steps)  # A step brings at most two whole observations.
        rows = np.array([*open_rows, *range(max(self.count, self.capacity), self.count + most)], np.int64)
        self.undo.callback(self.write, rows, self.read(rows))

    def append(self, obs: list[np.ndarray], mask: Any, before: tuple[int, list[np.ndarray]] | None) -> int:
        """Add the leaves of an observation, and return the number of its row.

        `before` is the row and the observation of the same environment's last step. A stack that continues
        that one shares its frames.
        """
        if self._stack == 1:
            return self._append_row(obs, mask, NO_ROW)
        *older, newest = frames = obs[0].reshape(self._stack, -1, *obs[0].shape[1:])
        if before and np.array_equal(before[1][0].reshape(frames.shape)[1:], frames[:-1]):
            return self._append_row([newest], mask, before[0])
        previous = NO_ROW
        for frame in older:
            if previous != NO_ROW or frame.any():
                previous = self._append_row([frame], True, previous)
        return self._append_row([newest], mask, previous)

    def observations(self, rows: np.ndarray, key: str | None = None) -> Nest:
        """Return the observations of these rows, with frames stacked again, or one `key` of a Dict."""
        if self._stack == 1:
            obs = nests.refill(self._spaces, (self.arrays[name] for name in self._obs_fields))
            return nests.index(obs if key is None else obs[key], rows % self.capacity)
        history = self._frame_rows(rows)
        frames = self.get(self._obs_fields[0], history)
        frames[history == NO_ROW] = 0
        return frames.reshape(len(rows), -1, *frames.shape[3:])

    def has_step(self, rows: np.ndarray) -> np.ndarray:
        """Return whether each held row has a step, and all frames of its observation are still there."""
        found = self.get("next", rows) != NO_ROW
        if self._stack > 1:
            history = self._frame_rows(rows)
            found &= ((history == NO_ROW) | (history >= self.oldest)).all(1)
        return found

    def trajectories(self, rows: np.ndarray) -> Iterator[tuple[Any, int]]:
        """Yield each row's trajectory, as row numbers of which the first may be gone, and its index there.

        A trajectory is the rows of one `column`, from one that `opens` it up to the next that does.
        """
        if not self._trajectory_by_place:
            self._trajectory_by_place = [None] * self.capacity
        by_place, by_column = self._trajectory_by_place, self._trajectory_by_column
        new = np.arange(max(self._indexed, self.oldest), self.count)
        columns, flags = self.get("column", new).tolist(), self.get("opens", new).tolist()
        for row, column, opens in zip(new.tolist(), columns, flags, strict=True):
            if opens or column not in by_column:
                by_column[column] = array.array("q")
            by_column[column].append(row)
            by_place[row % self.capacity] = by_column[column]
        self._indexed = self.count
        for row in rows.tolist():
            trajectory = by_place[row % self.capacity]
            yield trajectory, bisect.bisect_left(trajectory, row)

    def _frame_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows of each stack's frames, as [N, frame_stack]."""
        history = [rows]
        for _ in range(self._stack - 1):
            history.append(np.where(history[-1] == NO_ROW, NO_ROW, self.get("previous", history[-1])))
        return np.stack(history[::-1], 1)

    def _append_row(self, obs: list[np.ndarray], mask: Any, previous: int) -> int:
        values = dict(zip(self._obs_fields, obs, strict=True), mask=mask, previous=previous)
        for name, value in (values | self._initial_values).items():
            self._set(name, self.count % self.capacity, value)
        self.count += 1
        return self.count - 1

    def _set(self, name: str, places: Any, values: Any) -> None:
        """Set a field. Omitted fields are dropped, and a mask is allocated once it forbids an action."""
        if name in self._unallocated:
            if self.arrays[name].dtype != bool or values is True or values.all():
                return
            self._unallocated.remove(name)
            self.arrays[name] = np.zeros((self.capacity, values.shape[-1]), bool)
            self.arrays[name][: self.count] = True
        self.arrays[name][places] = values
