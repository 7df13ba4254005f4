"""All-gather and all-reduce among the workers of a data-parallel run, over any transport."""

from __future__ import annotations

import abc
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

Span = tuple[int, int]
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
        rows = np.tile(array, (self.size, 1))
        for rank, theirs in self._swap(array, [(0, len(array))] * self.size, [len(array)] * self.size):
            rows[rank] = theirs
        return rows

    def all_reduce(self, array: np.ndarray) -> None:
        """Replace a vector by the sum of all workers' vectors.

        Each worker adds up one part and hands it to the others, so all end with the very same bits.
        """
        spans = list(itertools.pairwise(len(array) * rank // self.size for rank in range(self.size + 1)))
        parts = [array[start:stop] for start, stop in spans]
        own = parts[self.rank]
        for _, theirs in self._swap(array, spans, [len(own)] * self.size):
            own += theirs
        for rank, theirs in self._swap(array, [spans[self.rank]] * self.size, list(map(len, parts))):
            parts[rank][:] = theirs

    def _swap(self, array: np.ndarray, spans: list[Span], lengths: list[int]) -> list[tuple[int, np.ndarray]]:
        """Give worker i `spans[i]` of `array`, for `lengths[i]` numbers. Return those, sorted by rank."""
        width = array.itemsize
        with _breaking():
            received = self._exchange(array.data.cast("B"), [(width * a, width * b) for a, b in spans])
        if any(len(data) != width * lengths[rank] for rank, data in received.items()):
            raise GroupBroken("they sent arrays of different sizes")
        return [(rank, np.frombuffer(received[rank], array.dtype)) for rank in sorted(received)]

    @abc.abstractmethod
    def _connect(self, others: dict[int, Any]) -> None:
        """Connect to these addresses, which are given by rank."""

    @abc.abstractmethod
    def _exchange(self, data: memoryview, spans: list[Span]) -> dict[int, memoryview]:
        """Send each other worker its span of `data`. Return what each sent, valid until the next call."""

    @abc.abstractmethod
    def close(self) -> None:
        """Hang up, which the other workers notice at once."""
