"""A dataset's arrays as they were stored, their checks, and the spaces that they suggest."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.errors import InputError
from parl_agents.preprocessors.actions import flat_mask
from parl_agents.settings.datasets import SPELLINGS

KEYS = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations", "dones")
MASKS = ("action_masks", "next_action_masks")
_SPELLINGS = (
    {key: key for key in (*KEYS[:-1], *MASKS)} | {"terminations": "terminals", "truncations": "timeouts"},
    {pattern: key for key, pattern in SPELLINGS.items()},
    {"states?": "observations", "(next|new)_?states?": "next_observations"},
)
"""These patterns match the keys that stand for each array. An earlier table wins over a later one."""
_BYTES_IN_A_CHUNK = 500_000
_OVERSHOOT = 0.1
"""A continuous action may pass a bound by this share of its range. It is then clipped."""
_OUTLIER_RATIO = 20
"""Bounds are not taken from actions whose range is this many times that of their middle 98%."""
_DARKEST = 16
"""Images of fractions that all lie below this could be in any unit."""
_FEW_ACTIONS, _FEW_STATES = 64, 1000
_SORT = "Name its time in columns, or sort the rows with the oldest first"


def chunks(nest: Nest) -> Iterator[slice]:
    """Yield slices of the rows of `nest`, each so small that temporary copies take little memory."""
    leaves = nests.leaves(nest)
    rows = max(1, _BYTES_IN_A_CHUNK // sum(max(1, leaf[:1].nbytes) for leaf in leaves))
    return (slice(start, min(start + rows, len(leaves[0]))) for start in range(0, len(leaves[0]), rows))


def meanings(keys: list[str], name: str) -> dict[str, tuple[str, int]]:
    """Map each stored key to the array that it stands for, and to its table's number in `_SPELLINGS`."""
    found: dict[str, tuple[str, int]] = {}
    for rank, table in enumerate(_SPELLINGS):
        earlier = {meant for meant, _ in found.values()}
        for key in keys:
            text = re.sub("[ -]", "_", key.strip().lower()) if rank else key
            meant = next((meant for pattern, meant in table.items() if re.fullmatch(pattern, text)), None)
            if meant and meant not in earlier:
                if twice := [other for other, (same, _) in found.items() if same == meant]:
                    raise InputError(f"{name}: {key} stands for {meant}, and so does {twice[0]}. Keep one.")
                found[key] = meant, rank
    if any(re.fullmatch("states?", key) and key not in found for key in keys):
        # Beside observations, states are the simulator's, and so are the next states.
        return {key: pair for key, pair in found.items() if pair[1] < len(_SPELLINGS) - 1}
    return found


class Origin(NamedTuple):
    """Where a dataset's numbers stood in its table."""

    names: dict[str, list[str]]
    """The names of each array's columns, by its path."""
    place: Callable[[int], str]
    """Names the table's row from which a step came, for an error message."""
    is_sorted: bool
    """Whether a `time` column has put the rows in order."""


class Columns(NamedTuple):
    """The arrays of a dataset, with one row for each step, before they are fitted to any space."""

    name: str
    """The name by which errors call the dataset."""
    arrays: dict[str, Nest]
    """The arrays, under those of `KEYS` and `MASKS` that it has."""
    keys: tuple[str, ...]
    """All keys as they were stored, including the ignored ones."""
    spaces: tuple[Any, Any] | None = None
    """The observation and action spaces, if the dataset names them."""
    filler: np.ndarray | None = None
    """True for each row that holds only an episode's last observation, in a Minari dataset."""
    renamed: tuple[str, ...] = ()
    """The `arrays` that were stored under another usual name, such as `obs`."""
    declared: tuple[Any, Any] = (None, None)
    """The settings `observation_space` and `action_space`."""
    origin: Origin | None = None
    """None unless the dataset is a table."""
    last: np.ndarray | None = None
    """True for the last row of each episode's id, in a table that has ids."""
    ends: str | None = None
    """`terminated` or `truncated`, if the user has said how the episodes end."""

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(nests.leaves(self.arrays["actions"])[0])

    def without(self, keys: tuple[str, ...]) -> Columns:
        """Return the columns without the arrays of these keys."""
        return self._replace(arrays={key: part for key, part in self.arrays.items() if key not in keys})

    def check_form(self, needed: tuple[str, ...]) -> None:
        """Raise unless the `needed` keys are there, and all arrays hold numbers in equally many rows."""
        there = {"terminals": self.arrays.get("dones")} | self.arrays
        if self.origin:  # An id may stand for the flags, which `check_ends` sees to.
            needed = needed[:3]
        if missing := [key for key in needed if not nests.leaves(there.get(key))]:
            cure = " Name its column in columns." * bool(self.origin)
            raise self.error(f"{missing[0]} is missing.{cure} It has: {', '.join(self.keys) or 'nothing'}")
        parts: dict[str, np.ndarray] = {}
        for key in KEYS:
            parts |= nests.named_leaves(self.arrays.get(key), key)
        first = next(iter(parts))
        for path, part in parts.items():
            if part.dtype.kind not in "biuf" or not part.ndim:
                raise self.error(
                    f"{path} must be an array of numbers, not {part.dtype} of shape {part.shape}"
                )
            if len(part) != len(parts[first]):
                raise self.error(
                    f"{path} has {len(part)} rows, and {first} has {len(parts[first])}. Give every array one "
                    "row for each step"
                )
            if part.dtype.kind == "f":
                self.check(path, part, lambda x: np.abs(x) <= np.finfo(np.float32).max, "a finite float32")
        if not len(parts[first]):
            raise self.error("it has no rows, and needs one for each step")

    def column(self, key: str) -> np.ndarray:
        """Return an array of shape [N] or [N, 1] as [N]."""
        if not isinstance(part := self.arrays[key], np.ndarray) or part.size != len(part):
            raise self.error(f"{key} must have one number in each row, as [N] or [N, 1]")
        return part.reshape(len(part))

    def flags(self, key: str) -> np.ndarray:
        """Return a column as booleans, which are all false if the dataset lacks it."""
        if key not in self.arrays:
            return np.zeros(self.size, bool)
        self.check(key, part := self.column(key), _is_flag, "0 or 1")
        return part.astype(bool, copy=False)

    def endings(self, time_limit: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return which steps terminated, and which were truncated.

        Without `terminals` and `dones`, the last row of an id counts as done. A step that is done has
        terminated, unless `timeouts`, `ends` or the environment's `time_limit` say that it was truncated.
        """
        terminal, timeout, done = map(self.flags, ("terminals", "timeouts", "dones"))
        last = np.zeros(self.size, bool) if self.last is None else self.last
        if "terminals" in self.arrays:
            return terminal, timeout | ((done | last) & ~terminal)
        if "dones" not in self.arrays:
            done = last
        if self.ends == "truncated":
            timeout = timeout | done
        elif not self.ends and "timeouts" not in self.arrays:
            lengths = _lengths(ends := done | last)
            timeout[ends] = (lengths[:-1] == time_limit) & (lengths.max() == time_limit)
        return done & ~timeout, timeout | (last & ~done)

    def check_ends(self, time_limit: int | None) -> None:
        """Raise an error if the dataset does not show where its episodes end, or if they run backwards."""
        flags = self.arrays.keys() & {"terminals", "timeouts", "dones"}
        if self.origin and flags:
            self._check_flags_come_last(np.any([self.flags(key) for key in flags], 0))
        if self.last is not None:
            if flags <= {"timeouts"} and self.ends != "truncated":
                self._check_rows_follow()
            return
        if self.origin and not flags and self.ends != "truncated":
            raise self.error(
                "nothing tells where its episodes end. In columns, name an episode, terminals or dones, or "
                "add 'ends': 'truncated' if all rows are one unbroken log"
            )
        if self.arrays.keys() & {"timeouts", "next_observations", "dones"} or self.ends:
            return
        terminal, longest = self.flags("terminals"), time_limit or (self.size if self.origin else 1)
        if not (terminal.any() and _lengths(terminal).max() <= longest):
            raise self.error(
                "it has no timeouts and no next_observations, so episodes that were cut off cannot be told "
                f"apart. Add timeouts, which may be all 0 if none was. It has: {', '.join(self.keys)}"
            )

    def _check_flags_come_last(self, flagged: np.ndarray) -> None:
        """Refuse a table whose end flags are on the first rows of its episodes, as in a newest-first log."""
        assert self.origin
        if self.last is not None:
            first = np.append(True, self.last[:-1])
            flagged = flagged & ~(first & self.last)  # An episode of one step reads the same both ways.
            is_backwards = flagged.any() and first[flagged].all()
        elif self.origin.is_sorted or "next_observations" in self.arrays:
            return
        else:  # Read forwards, it would open with its only episode of one step.
            is_backwards = flagged[0] and not flagged[-1] and not (flagged[1:] & flagged[:-1]).any()
        if is_backwards:
            place = self._place(int(flagged.argmax()))
            raise self.error(
                f"its end flags stand on the first rows of episodes, as in {place}, and they are expected on "
                f"the last. It seems to list the newest step first. {_SORT}"
            )

    def _check_rows_follow(self) -> None:
        """Refuse ids whose last row is not their last step, if stored next observations show that."""
        if "next_observations" not in self.arrays:
            return
        assert self.last is not None
        inner, follows = ~self.last[:-1], np.ones(self.size - 1, bool)
        obs, following = (nests.named_leaves(self.arrays[key], "") for key in (KEYS[0], KEYS[5]))
        for path in obs.keys() & following.keys():
            now, then = (one[path].reshape(self.size, -1) for one in (obs, following))
            for rows in chunks(now[1:]) if now.shape == then.shape else ():
                follows[rows] &= (now[1:][rows] == then[rows]).all(1)
        if 2 * (follows & inner).sum() < inner.sum():
            raise self.error(
                "most of its next_observations are not the observations of the next row, so the last step of "
                f"an episode is unknown. {_SORT}, or name a column of terminals"
            )

    def masks(self, key: str, action_space: Any) -> np.ndarray | None:
        """Return action masks as booleans [N, action values], or None if the dataset lacks them."""
        if key not in self.arrays:
            return None
        for path, part in nests.named_leaves(self.arrays[key], key).items():
            if part.dtype.kind not in "biuf" or part.shape[:1] != (self.size,):
                raise self.error(f"{path} must be {self.size} rows of numbers, not {part.dtype} {part.shape}")
            self.check(path, part, _is_flag, "0 for forbidden or 1 for allowed")
        return flat_mask(action_space, self.arrays[key], (self.size,))

    def fitted(self, key: str, space: Any) -> Nest:
        """Return the checked arrays of `key`, nested and shaped like `space`.

        Observations may have further keys, which are dropped, and may pass the bounds of a Box.
        """
        nest, stored = spaces.as_nest(space), nests.named_leaves(self.arrays[key], key)
        found = []
        for path, part in nests.named_leaves(nest, key).items():
            if (array := stored.get(path)) is None:
                raise self.error(f"{path} is missing, which {space} needs. It has: {', '.join(stored)}")
            is_flat = self.origin or array[0].size == 1
            if array.shape[1:] != part.shape and not (is_flat and array[0].size == spaces.size(part)):
                raise self.error(f"{path} has rows of shape {array.shape[1:]}, and {part} has {part.shape}")
            found.append(array := array.reshape(len(array), *part.shape))
            if not isinstance(part, Box):
                self.check(path, array, is_inside(part), f"in {part}")
            elif key == "actions":
                cure = "Store actions in the environment's units, and clip them if it does"
                self.check(path, array, is_inside(part), f"in {part} or near it. {cure}")
            elif part.dtype.kind != "f" and array.dtype != part.dtype and not spaces.image_shape(part):
                is_exact = functools.partial(_survives_cast, part.dtype)
                self.check(path, array, is_exact, f"a value of {part.dtype}, which {part} needs")
        return nests.refill(nest, found)

    def frame_scale(self, path: str, space: Any, *arrays: np.ndarray) -> float:
        """Return the factor that brings stored images into their space's units, if just one is uint8."""
        if not spaces.image_shape(space) or (space.dtype == np.uint8) == (arrays[0].dtype == np.uint8):
            return 1.0
        low, high = min(one.min() for one in arrays), max(one.max() for one in arrays)
        top = space.high.max() if space.low.min() == 0 else np.nan
        is_whole = all((one[rows] % 1 == 0).all() for one in arrays for rows in chunks(one))
        if space.dtype != np.uint8 and top == 1 < high:
            return 1 / 255
        if low >= 0 and not is_whole and high <= 1.001 and top == 255:
            return 255.0
        # Zeros and ones alone, or fractions of a small range, could be in either unit.
        is_doubtful = high == 1 < top if is_whole else high < _DARKEST
        if low >= 0 and high <= top < np.inf and not is_doubtful:
            return 1.0
        raise self.error(
            f"{path} has {arrays[0].dtype} images from {low:g} to {high:g}, whose scale in {space} cannot be "
            f"told. Store them as {space.dtype}, as the environment gives them"
        )

    def own_spaces(self) -> tuple[Any, Any]:
        """Return the spaces that the user has declared, or the dataset names, or else its arrays suggest."""
        following = nests.named_leaves(self.arrays.get("next_observations", {}), "observations")
        rules: list[Any] = [functools.partial(_observation_space, following), _action_space]
        if self.origin:
            rules = [functools.partial(_table_observation_space, following), _table_action_space]

        def space(i: int) -> Any:
            if self.declared[i] is not None:
                return self.declared[i]
            return self.spaces[i] if self.spaces else _space(self.arrays[KEYS[i]], KEYS[i], rules[i])

        return space(0), space(1)

    def check(self, path: str, array: np.ndarray, is_good: Callable[[Any], Any], expected: str) -> None:
        """Raise at the first number that `is_good` rejects, with its row and what was `expected`."""
        for rows in chunks(array):
            if not (good := is_good(array[rows])).all():
                place = tuple(np.argwhere(~good)[0])
                row, value = rows.start + place[0], array[rows][place]
                value = "NaN" if np.isnan(value) else value
                if self.origin:
                    column = np.ravel_multi_index(place[1:], array.shape[1:]) if place[1:] else 0
                    path = f"the column {self.origin.names[path][column]!r}"
                raise self.error(f"{path} has {value} in {self._place(row)}, which is not {expected}")

    def error(self, cause: str) -> InputError:
        """Return an error that names the dataset."""
        return InputError(f"{self.name}: {cause}.")

    def _place(self, row: int) -> str:
        if self.origin:
            return self.origin.place(row)
        if self.filler is None:
            return f"row {row}"
        earlier = np.flatnonzero(self.filler[:row])
        return f"row {row - 1 - earlier.max(initial=-1)} of episode {len(earlier)}"


def _is_flag(x: np.ndarray) -> np.ndarray:
    return (x == 0) | (x == 1)


def _survives_cast(dtype: Any, x: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return x.astype(dtype) == x


def _lengths(ends: np.ndarray) -> np.ndarray:
    """Return the length of each episode, and then that of the rows after the last end."""
    return np.diff(np.flatnonzero(ends), prepend=-1, append=len(ends) - 1)


def is_inside(space: Any) -> Callable[[np.ndarray], np.ndarray]:
    """Return a test of which numbers fit a space that is not nested. Near a Box's bounds is enough."""
    if isinstance(space, Box):
        low, high = space.low.astype(float), space.high.astype(float)
        size = np.where(spaces.bounded(space).reshape(space.shape), high - low, 1)
        margin = _OVERSHOOT * size + 1e-5 * (1 + np.minimum(np.abs(low), np.abs(high)))
        return lambda x: (low - margin <= x) & (x <= high + margin)
    start = getattr(space, "start", 0)
    end = start + (2 if isinstance(space, MultiBinary) else np.reshape(spaces.choices(space), space.shape))
    return lambda x: (start <= x) & (x < end) & (x % 1 == 0)


def _space(nest: Nest, path: str, of_leaf: Callable[[str, np.ndarray], Any]) -> Any:
    """Return a space that is nested like `nest`, in which `of_leaf` gives the space of each array."""
    if isinstance(nest, dict):  # As pairs, since Gymnasium would sort a dict.
        return Dict([(key, _space(part, f"{path}/{key}", of_leaf)) for key, part in nest.items()])
    if isinstance(nest, tuple):
        return Tuple([_space(part, f"{path}/{i}", of_leaf) for i, part in enumerate(nest)])
    return of_leaf(path, nest)


def _discrete_space(path: str, array: np.ndarray, few: int = _FEW_ACTIONS) -> Discrete:
    start = min(0, int(array.min()))
    if _is_sparse(array, few):
        raise InputError(
            f"The dataset's {path} has integers from {array.min()} to {array.max()}, and too few of them "
            "occur for a discrete space. Store a quantity as floats, number the values from 0, or pass an "
            "environment or the space."
        )
    return Discrete(int(array.max()) + 1 - start, start=start)


def _is_sparse(array: np.ndarray, few: int) -> bool:
    """Return whether integers span more than a `few` values, of which under a tenth occur."""
    span = int(array.max()) + 1 - min(0, int(array.min()))
    return span > few and span > 10 * len(np.unique(array))


def _observation_space(following: dict[str, np.ndarray], path: str, array: np.ndarray) -> Any:
    if array.ndim == 1 and array.dtype.kind != "f":
        return _discrete_space(path, np.append(array, following.get(path, array[:0])), _FEW_STATES)
    if array.dtype == np.uint8:
        return Box(0, 255, array.shape[1:], np.uint8)
    return Box(-np.inf, np.inf, array.shape[1:] or (1,), np.float32)


def _action_space(path: str, array: np.ndarray) -> Any:
    """Integers suggest a discrete space. Floats get the narrowest Box, which lies within the true one."""
    is_single, low, high = array.size == len(array), array.min(0), array.max(0)
    if array.dtype.kind != "f" and is_single:
        return _discrete_space(path, array)
    if array.dtype.kind == "b":
        return MultiBinary(array.shape[1:] if array.ndim > 2 else array.shape[1])
    if array.dtype.kind != "f":
        sizes = [_discrete_space(path, column).n for column in array.reshape(len(array), -1).T]
        return MultiDiscrete(np.reshape(sizes, low.shape), start=np.minimum(low.astype(np.int64), 0))
    is_natural = is_single and low >= 0 and all((array[rows] % 1 == 0).all() for rows in chunks(array))
    if is_natural and not _is_sparse(array, _FEW_ACTIONS):
        return _discrete_space(path, array)
    sample = array[:: 1 + len(array) // 100_000]
    bottom, top = np.quantile(sample, [0.01, 0.99], 0, method="nearest")
    if ((top > bottom) & (high - low > _OUTLIER_RATIO * (top - bottom))).any():
        raise InputError(
            f"The dataset's {path} has values from {low.min():g} to {high.max():g}, though nearly all lie "
            f"between {bottom.min():g} and {top.max():g}, so its bounds cannot be told. Remove the bad rows, "
            "or pass an environment or action_space."
        )
    return Box(np.array(low, np.float32, ndmin=1), np.array(high, np.float32, ndmin=1))


def _whole_columns(array: np.ndarray) -> np.ndarray:
    """Tell for each column whether all its numbers are whole, and so small that float32 tells them apart."""
    return np.all(
        [((x := array[rows]) % 1 == 0).all(0) & (abs(x) < 2**24).all(0) for rows in chunks(array)], 0
    )


def _table_observation_space(following: dict[str, np.ndarray], path: str, array: np.ndarray) -> Any:
    """Take a single column of a few whole numbers for a Discrete space. A table's types tell nothing."""
    if array.ndim == 1:
        both = np.append(array, following.get(path, array[:0]))
        if _whole_columns(both) and not _is_sparse(both, _FEW_ACTIONS):
            return _discrete_space(path, both)
    return _observation_space({}, path, array)


def _table_action_space(path: str, array: np.ndarray) -> Any:
    """Take whole numbers for discrete actions, and fractions for continuous ones. Refuse a mixture."""
    if not (whole := _whole_columns(array)).any():
        return _action_space(path, array)
    if whole.all() and not any(_is_sparse(x, _FEW_ACTIONS) for x in array.reshape(len(array), -1).T):
        return _action_space(path, array.astype(np.int32))
    raise InputError(
        f"The dataset's {path} have a column of whole numbers, which may be discrete or continuous. Declare "
        "action_space, such as Discrete(3) or Box(0, 100, (2,))."
    )
