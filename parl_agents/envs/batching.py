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
from parl_agents.envs.warn_once import WarnOnce
from parl_agents.errors import TrainingError


class Observations:
    """Reads the elements of one space. Messages name their parts by paths that begin with `name`."""

    def __init__(self, space: Any, name: str, warn: WarnOnce) -> None:
        self._name, self._warn, self._may_have_more = name, warn, not isinstance(space, Selection)
        nest = spaces.as_nest(space)
        self._named = nests.named_leaves(nest, name)
        self._parts = nests.refill(nest, (_Part(path, part, warn) for path, part in self._named.items()))

    def copy(self, obs: Nest, count: int | None = None) -> Nest:
        """In the space's dtypes, as an environment may reuse its arrays. With a `count`, of a batch."""
        copy = _Part.copy if count is None else functools.partial(_Part.copy, batch=(count,))
        try:
            copied = nests.map_leaves(copy, self._parts, obs)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise TrainingError(
                f"The environment gave an observation that is not like {self._named}: {error!r}"
            ) from None
        if self._may_have_more:
            self._may_have_more = False  # The first observation speaks for all.
            self._name_undeclared(self._parts, obs, self._name)
        return copied

    def batch(self, copies: Sequence[Nest]) -> Nest:
        return nests.map_leaves(_Part.batch, self._parts, *copies)

    def check(self, batch: Nest) -> None:
        nests.map_leaves(_Part.checked, self._parts, batch)

    def _name_undeclared(self, parts: Nest, obs: Nest, path: str) -> None:
        if isinstance(parts, tuple):
            parts, obs = dict(enumerate(parts)), dict(enumerate(obs))
        for key in obs if isinstance(parts, dict) and isinstance(obs, dict) else ():
            if key in parts:
                self._name_undeclared(parts[key], obs[key], f"{path}/{key}")
            else:
                self._warn(f"The environment gives {path}/{key}, which its space lacks, so it is ignored.")


class _Part:
    """A simple space within an observation."""

    def __init__(self, path: str, space: Any, warn: WarnOnce) -> None:
        self._path, self._space, self._warn = path, space, warn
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
            self._warn(f"The environment gave a value in {self._path} that is not in {self._space}.")
        return batch

    def _as_integers(self, given: np.ndarray) -> np.ndarray:
        if given.dtype.kind == "f":
            self._check_finite(given)
        cast = given.astype(self._dtype)
        if (cast != given).any():
            self._warn(
                f"The space of {self._path} has the dtype {self._dtype}, which cannot hold the values that "
                "the environment gives: fractions are cut off, and large values wrap around. Declare the "
                "space as float32, or scale the values to fit it."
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
