"""All-gather and all-reduce among the workers of a data-parallel run, over any transport."""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

SECONDS_TO_WAIT = 30
"""A worker that has kept another waiting for this long is taken to be frozen or cut off."""


class GroupBroken(ConnectionError):
    """A worker is gone, is too late, or has made another call than the rest."""


@contextlib.contextmanager
def _breaking() -> Iterator[None]:
    """Tell a transport's errors from those that a user's loss may raise."""
    try:
        yield
    except TimeoutError:
        raise GroupBroken(f"one of them kept the others waiting for {SECONDS_TO_WAIT} s") from None
    except OSError as error:
        raise GroupBroken(str(error)) from None


class Mesh(abc.ABC):
    """One worker's connections to all the others. All must make the same calls, in the same order.

    A new mesh listens at its `address`. It serves one group, and is closed once that breaks.
    """

    address: Any
    rank, size = 0, 1

    def join(self, addresses: Sequence[Any]) -> None:
        """Connect to the group. `addresses` are those of all its workers, in the order of their ranks."""
        self.rank, self.size = addresses.index(self.address), len(addresses)
        with _breaking():
            self._connect({rank: one for rank, one in enumerate(addresses) if rank != self.rank})

    def all_gather(self, array: np.ndarray) -> np.ndarray:
        """Return all workers' vectors, one in each row."""
        return np.stack(self._swap(array, [slice(0, len(array))] * self.size, [len(array)] * self.size))

    def all_reduce(self, array: np.ndarray) -> None:
        """Replace a vector by the sum of all workers' vectors.

        Each worker adds up one part and hands it to the others, so all end with the very same bits.
        """
        edges = [len(array) * rank // self.size for rank in range(self.size + 1)]
        parts = list(itertools.starmap(slice, itertools.pairwise(edges)))
        lengths = np.diff(edges).tolist()
        total = functools.reduce(np.add, self._swap(array, parts, [lengths[self.rank]] * self.size))
        np.concatenate(self._swap(total, [slice(0, len(total))] * self.size, lengths), out=array)

    def _swap(self, array: np.ndarray, parts: list[slice], lengths: list[int]) -> list[np.ndarray]:
        """Give worker i `array[parts[i]]`, and return the `lengths[i]` numbers that it gives in turn."""
        spans = [(part.start * array.itemsize, part.stop * array.itemsize) for part in parts]
        with _breaking():
            received = self._exchange(array.data.cast("B"), spans)
        if any(len(data) != lengths[rank] * array.itemsize for rank, data in received.items()):
            raise GroupBroken("they sent arrays of different sizes")
        return [
            np.frombuffer(received[rank], array.dtype) if rank in received else array[part]
            for rank, part in enumerate(parts)
        ]

    @abc.abstractmethod
    def _connect(self, others: dict[int, Any]) -> None:
        """Connect to these addresses, which are given by rank."""

    @abc.abstractmethod
    def _exchange(self, data: memoryview, spans: list[tuple[int, int]]) -> dict[int, memoryview]:
        """Send each other worker its span of `data`. Return what each sent, valid until the next call."""

    @abc.abstractmethod
    def close(self) -> None:
        """Hang up, which the other workers notice at once."""
