"""From the observations that environments give, one at a time, to checked batches."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.envs.selection import Selection
from parl_agents.errors import InputError, TrainingError


class Observations:
    """Reads the elements of one space. Messages name their parts by paths that begin with `name`."""

    def __init__(self, space: Any, name: str) -> None:
        self._selection = space if isinstance(space, Selection) else None
        nest = spaces.as_nest(space)
        self._named = nests.named_leaves(nest, name)
        self._parts = nests.refill(nest, (_Part(path, part) for path, part in self._named.items()))

    def copy(self, obs: Nest, count: int | None = None) -> Nest:
        """In the space's dtypes, as an environment may reuse its arrays. With a `count`, of a batch."""
        copy = _Part.copy if count is None else functools.partial(_Part.copy, batch=(count,))
        if self._selection:
            self._selection.check_left_out(obs)
        try:
            return nests.map_leaves(copy, self._parts, obs)
        except InputError:
            raise
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise TrainingError(
                f"The environment gave an observation that is not like {self._named}: {error!r}"
            ) from None

    def batch(self, copies: Sequence[Nest]) -> Nest:
        return nests.map_leaves(_Part.batch, self._parts, *copies)

    def check(self, batch: Nest) -> None:
        nests.map_leaves(_Part.checked, self._parts, batch)


class _Part:
    """A simple space within an observation."""

    def __init__(self, path: str, space: Any) -> None:
        self._path, self._space = path, space
        self._shape, self._dtype, self._is_float = space.shape, space.dtype, space.dtype.kind == "f"
        self._is_choice = bool(spaces.choices(space))

    def copy(self, value: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        array = np.array(value, self._dtype if self._is_float else None)
        if array.shape != batch + self._shape:
            raise TrainingError(
                f"The environment gave an observation of shape {array.shape} for {self._path}, "
                f"whose space is {self._space}{f', in a batch of {batch[0]}' if batch else ''}."
            )
        return array if array.dtype == self._dtype else self._as_integers(array)

    def batch(self, *copies: np.ndarray) -> np.ndarray:
        return self.checked(np.array(copies))

    def checked(self, batch: np.ndarray) -> np.ndarray:
        if self._is_float:
            self._check_finite(batch)
        elif self._is_choice and spaces.is_outside(self._space, batch):
            raise InputError(
                f"The environment gave a value in {self._path} that is not in {self._space}. Declare a space "
                "that holds all of its values, or a Box if they are quantities."
            )
        return batch

    def _as_integers(self, given: np.ndarray) -> np.ndarray:
        if given.dtype.kind == "f":
            self._check_finite(given)
        cast = given.astype(self._dtype)
        if (cast != given).any():
            raise InputError(
                f"The space of {self._path} has the dtype {self._dtype}, which cannot hold the values that "
                "the environment gives: fractions would be cut off, and large values would wrap around. "
                "Declare the space as float32, or scale the values to fit it."
            )
        return cast

    def _check_finite(self, array: np.ndarray) -> None:
        if not _is_finite(array):
            raise TrainingError(f"The environment gave an observation that is not finite, in {self._path}.")


def check_rewards(rewards: np.ndarray) -> None:
    if not _is_finite(rewards):
        raise TrainingError("The environment gave a reward that is not finite.")


def _is_finite(array: np.ndarray) -> bool:
    """As float32, in which a model gets it."""
    return float(np.abs(array).max(initial=0)) < 3.4e38
