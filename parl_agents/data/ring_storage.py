"""A ring of observations, each with the step that was taken from it, if one was."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest

NONE = -1
Forms = dict[str, tuple[Any, Any]]
"""By name, the shape and the dtype of each field of a row."""
OMITTED = (0,), np.float32
"""The form of a field that is not stored, since it can be computed from the others."""
MASK = (0,), bool
"""The form of an action mask. It takes no room until a mask forbids an action."""


def row_forms(observation_space: Any, action_space: Any, frame_stack: int) -> Forms:
    """The fields that every buffer has. Stored buffers go by their order."""
    forms: Forms = {}
    for path, part in nests.named_leaves(spaces.as_nest(observation_space), "obs").items():
        shape = (part.shape[0] // frame_stack, *part.shape[1:]) if frame_stack > 1 else part.shape
        forms[path] = shape, np.float32 if part.dtype == np.float64 else part.dtype
    return forms | {
        "mask": MASK,
        "action": ((), np.int64)
        if spaces.options(action_space)
        else ((spaces.size(action_space),), np.float32),
        "reward": ((), np.float32),
        "terminated": ((), bool),
        "next": ((), np.int64),
        "previous": ((), np.int64),
    }


def row_bytes(observation_space: Any, action_space: Any, frame_stack: int, more: Forms | None = None) -> int:
    """The size of a row without action masks."""
    forms = (row_forms(observation_space, action_space, frame_stack) | (more or {})).values()
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in forms)


class RingStorage:
    """Rows are numbered as they come, and a new one takes the place of the oldest.

    `next` numbers the row that the step led to, so a row without one holds no step. Of a stack of
    frames a row has only the newest; `previous` numbers the row of the one before, unless that is blank.
    """

    def __init__(
        self, observation_space: Any, action_space: Any, capacity: int, frame_stack: int, more: Forms
    ) -> None:
        self.capacity, self._stack, self._nest = capacity, frame_stack, spaces.as_nest(observation_space)
        forms = row_forms(observation_space, action_space, frame_stack) | more
        self.arrays = {name: np.zeros((capacity, *shape), dtype) for name, (shape, dtype) in forms.items()}
        self._paths = list(nests.named_leaves(self._nest, "obs"))
        self._empty = {name for name, array in self.arrays.items() if not array.size}
        self._blank = dict.fromkeys(more.keys() - self._paths, 0)
        self.count = 0
        """Of all that ever came."""
        self.floor = 0
        """No row before this is held, even if there is room: a restored ring may lack them."""

    @property
    def oldest(self) -> int:
        return max(self.floor, self.count - self.capacity)

    @property
    def row_bytes(self) -> int:
        return sum(array[0].nbytes for array in self.arrays.values())

    def get(self, name: str, rows: Any) -> Any:
        return self.arrays[name][rows % self.capacity]

    def put(self, row: int, **values: Any) -> None:
        if row >= self.oldest:
            for name, value in values.items():
                self._set(name, row % self.capacity, value)

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        """A copy of each field at the places of these rows."""
        return [self.get(name, rows) for name in self.arrays]

    def write(self, rows: np.ndarray, fields: Sequence[np.ndarray]) -> None:
        """Take what `read` gave."""
        for name, values in zip(self.arrays, fields, strict=True):
            self._set(name, rows % self.capacity, values if values.size else True)

    def takes(self, name: str, values: np.ndarray) -> bool:
        """Whether `write` can take these values for a field."""
        is_blank_mask = values.dtype == bool and not values.size
        return name in self._empty or is_blank_mask or values.shape[1:] == self.arrays[name].shape[1:]

    def most_rows(self, steps: int) -> int:
        """How many places `steps` new steps can take: each brings at most two whole observations."""
        return min(self.capacity, 2 * self._stack * steps)

    def append(self, obs: list[np.ndarray], mask: Any, before: tuple[int, list[np.ndarray]] | None) -> int:
        """`obs` are the leaves. `before` is the row and the observation of the same column's last step."""
        if self._stack == 1:
            return self._append(obs, mask, NONE)
        *older, newest = frames = obs[0].reshape(self._stack, -1, *obs[0].shape[1:])
        if before and np.array_equal(before[1][0].reshape(frames.shape)[1:], frames[:-1]):
            return self._append([newest], mask, before[0])
        previous = NONE
        for frame in older:
            if previous != NONE or frame.any():
                previous = self._append([frame], True, previous)
        return self._append([newest], mask, previous)

    def observations(self, rows: np.ndarray) -> Nest:
        if self._stack == 1:
            return nests.refill(self._nest, (array[rows % self.capacity] for array in self._obs))
        history = self._history(rows)
        frames = self._obs[0][history % self.capacity]
        frames[history == NONE] = 0
        return frames.reshape(len(rows), -1, *frames.shape[3:])

    def part(self, key: str, rows: np.ndarray) -> Nest:
        """Of observations that are Dicts."""
        return nests.index(nests.refill(self._nest, self._obs)[key], rows % self.capacity)

    def hold_steps(self, rows: np.ndarray) -> np.ndarray:
        """Whether each has a step, and all frames of its observation are still there."""
        history = self._history(rows)
        return (self.get("next", rows) != NONE) & ((history == NONE) | (history >= self.oldest)).all(1)

    def _history(self, rows: np.ndarray) -> np.ndarray:
        """[N, frame_stack]: the rows of each stack's frames."""
        history = [rows]
        for _ in range(self._stack - 1):
            history.append(np.where(history[-1] == NONE, NONE, self.get("previous", history[-1])))
        return np.stack(history[::-1], 1)

    @property
    def _obs(self) -> list[np.ndarray]:
        return [self.arrays[path] for path in self._paths]

    def _append(self, obs: list[np.ndarray], mask: Any, previous: int) -> int:
        row, self.count = self.count, self.count + 1
        for path, part in zip(self._paths, obs, strict=True):
            self._set(path, row % self.capacity, part)
        self.put(row, mask=mask, previous=previous, next=NONE, **self._blank)
        return row

    def _set(self, name: str, places: Any, values: Any) -> None:
        if name in self._empty:
            if self.arrays[name].dtype != bool or values is True or values.all():
                return
            self._empty.remove(name)
            self.arrays[name] = np.zeros((self.capacity, values.shape[-1]), bool)
            self.arrays[name][: self.count] = True
        self.arrays[name][places] = values
