"""A dataset's arrays as they were stored, the spaces that they suggest, and their checks."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.errors import InputError

KEYS = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations")
_BYTES_IN_A_CHUNK = 500_000
_ROUNDING = 1e-5
_FEW_OPTIONS = 64


def chunks(nest: Nest) -> Iterator[slice]:
    """Of the rows: so few at a time that no temporary array counts."""
    leaves = nests.leaves(nest)
    rows = max(1, _BYTES_IN_A_CHUNK // sum(max(1, leaf[:1].nbytes) for leaf in leaves))
    return (slice(start, min(start + rows, len(leaves[0]))) for start in range(0, len(leaves[0]), rows))


class Columns(NamedTuple):
    name: str
    """For errors."""
    arrays: dict[str, Nest]
    """By those of `KEYS` that it has."""
    keys: tuple[str, ...]
    """All that it has."""
    spaces: tuple[Any, Any] | None = None
    """Of the observations and the actions, if it says."""
    filler: np.ndarray | None = None
    """The rows that hold only an episode's last observation."""

    def check_form(self, needed: tuple[str, ...]) -> None:
        """That the `needed` keys are there, and that all arrays hold numbers in equally many rows."""
        if missing := [key for key in needed if not nests.leaves(self.arrays.get(key))]:
            raise self.error(f"{missing[0]} is missing. It has: {', '.join(self.keys) or 'nothing'}")
        parts = {path[1:]: one for path, one in nests.named_leaves(self.arrays, "").items()}
        parts = dict(sorted(parts.items(), key=lambda pair: KEYS.index(pair[0].partition("/")[0])))
        first = next(iter(parts))
        for path, part in parts.items():
            if part.dtype.kind not in "biuf" or not part.ndim:
                raise self.error(
                    f"{path} must be an array of numbers, not {part.dtype} of shape {part.shape}"
                )
            if len(part) != len(parts[first]):
                raise self.error(f"{path} has {len(part)} rows, and {first} has {len(parts[first])}")
            if part.dtype.kind == "f":
                self.check(path, part, lambda x: np.abs(x) <= np.finfo(np.float32).max, "a finite float32")
        if not len(parts[first]):
            raise self.error("it has no rows")

    def column(self, key: str) -> np.ndarray:
        """As [N], from [N] or [N, 1]."""
        if not isinstance(part := self.arrays[key], np.ndarray) or part.size != len(part):
            raise self.error(f"{key} must have one number in each row, as [N] or [N, 1]")
        return part.reshape(len(part))

    def flags(self, key: str) -> np.ndarray:
        """False throughout if there are none."""
        if key not in self.arrays:
            return np.zeros(len(nests.leaves(self.arrays["actions"])[0]), bool)
        self.check(key, part := self.column(key), lambda x: (x == 0) | (x == 1), "0 or 1")
        return part.astype(bool, copy=False)

    def fitted(self, key: str, space: Any) -> Nest:
        """As a nest of the form of `space`. Observations may have further parts, and pass their bounds."""
        nest, stored = spaces.as_nest(space), nests.named_leaves(self.arrays[key], key)
        found = []
        for path, part in nests.named_leaves(nest, key).items():
            if (array := stored.get(path)) is None:
                raise self.error(f"{path} is missing, which {space} needs. It has: {', '.join(stored)}")
            if array.shape[1:] != part.shape and not array[0].size == spaces.size(part) == 1:
                raise self.error(f"{path} has rows of shape {array.shape[1:]}, and {part} has {part.shape}")
            found.append(array := array.reshape(len(array), *part.shape))
            if key == "actions" or not isinstance(part, Box):
                self.check(path, array, _is_inside(part), f"in {part}")
            elif spaces.image_shape(part) and (part.dtype == np.uint8) != (array.dtype == np.uint8):
                warnings.warn(
                    f"Of {path} and {part}, only one is uint8, so their scales may differ.", stacklevel=2
                )
        return nests.refill(nest, found)

    def own_spaces(self) -> tuple[Any, Any]:
        """Those that it names, or else the ones that its arrays suggest."""
        if self.spaces:
            return self.spaces
        following = nests.named_leaves(self.arrays.get("next_observations", {}), "observations")
        return (
            _space(self.arrays["observations"], "observations", functools.partial(_observed, following)),
            _space(self.arrays["actions"], "actions", _acted),
        )

    def check(self, path: str, array: np.ndarray, is_good: Callable[[Any], Any], expected: str) -> None:
        for rows in chunks(array):
            if not (good := is_good(array[rows])).all():
                place = tuple(np.argwhere(~good)[0])
                row, value = rows.start + place[0], array[rows][place]
                value = "NaN" if np.isnan(value) else value
                raise self.error(f"{path} has {value} in {self._place(row)}, which is not {expected}")

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.name}: {cause}.")

    def _place(self, row: int) -> str:
        if self.filler is None:
            return f"row {row}"
        earlier = np.flatnonzero(self.filler[:row])
        return f"row {row - 1 - earlier.max(initial=-1)} of episode {len(earlier)}"


def _is_inside(space: Any) -> Callable[[np.ndarray], np.ndarray]:
    if isinstance(space, Box):
        low, high = (
            bound + sign * _ROUNDING * (1 + np.abs(bound.astype(float)))
            for bound, sign in ((space.low, -1), (space.high, 1))
        )
        return lambda x: (low <= x) & (x <= high)
    start = getattr(space, "start", 0)
    end = start + (2 if isinstance(space, MultiBinary) else np.reshape(spaces.choices(space), space.shape))
    return lambda x: (start <= x) & (x < end) & (x % 1 == 0)


def _space(nest: Nest, path: str, of_part: Callable[[str, np.ndarray], Any]) -> Any:
    if isinstance(nest, dict):  # As pairs, since Gymnasium would sort a dict.
        return Dict([(key, _space(part, f"{path}/{key}", of_part)) for key, part in nest.items()])
    if isinstance(nest, tuple):
        return Tuple([_space(part, f"{path}/{i}", of_part) for i, part in enumerate(nest)])
    return of_part(path, nest)


def _choice(path: str, array: np.ndarray) -> Discrete:
    start = min(0, int(array.min()))
    options = int(array.max()) + 1 - start
    if options > _FEW_OPTIONS and options > 10 * (seen := len(np.unique(array))):
        warnings.warn(
            f"{path} has integers, so it is taken for a choice among {options:,} options, of which only "
            f"{seen:,} occur. Store a quantity as floats, or pass an environment.",
            stacklevel=2,
        )
    return Discrete(options, start=start)


def _observed(following: dict[str, np.ndarray], path: str, array: np.ndarray) -> Any:
    if array.ndim == 1 and array.dtype.kind != "f":
        return _choice(path, np.append(array, following.get(path, array[:0])))
    if array.dtype == np.uint8:
        return Box(0, 255, array.shape[1:], np.uint8)
    return Box(-np.inf, np.inf, array.shape[1:] or (1,), np.float32)


def _acted(path: str, array: np.ndarray) -> Any:
    """Integers are choices. Floats get the narrowest Box, which lies within the true one."""
    is_single, low, high = array.size == len(array), array.min(0), array.max(0)
    if array.dtype.kind != "f" and is_single:
        return _choice(path, array)
    if array.dtype.kind == "b":
        return MultiBinary(array.shape[1:] if array.ndim > 2 else array.shape[1])
    if array.dtype.kind != "f":
        each = [_choice(path, column) for column in array.reshape(len(array), -1).T]
        sizes, starts = np.reshape([[one.n for one in each], [one.start for one in each]], (2, *low.shape))
        return MultiDiscrete(sizes, start=starts)
    if is_single and low >= 0 and all((array[rows] % 1 == 0).all() for rows in chunks(array)):
        warnings.warn(
            "The dataset's actions are whole numbers, so they are taken as discrete. "
            "For other spaces, pass an environment.",
            stacklevel=2,
        )
        return _choice(path, array)
    return Box(np.array(low, np.float32, ndmin=1), np.array(high, np.float32, ndmin=1))
