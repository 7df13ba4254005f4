"""One-way messages between two processes: a pipe for the small part, shared memory for the arrays."""

from __future__ import annotations

import contextlib
import errno
import itertools
import mmap
import os
import pickle
import tempfile
from collections.abc import Iterator
from typing import IO, Any

HAS_SHARED_MEMORY = os.name == "posix"


def new_memory() -> int | None:
    """A file descriptor of shared memory. It has no name, so it goes when its processes go."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("parl-agents")
    if not HAS_SHARED_MEMORY:
        return None
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


@contextlib.contextmanager
def _portable_errors() -> Iterator[None]:
    """Windows reports a write to a pipe without a reader as EINVAL."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.EINVAL:
            raise BrokenPipeError from error
        raise


class SharedMemory:
    """The bytes behind a file descriptor that several processes hold. They grow as needed."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._view = descriptor, memoryview(bytearray())

    def span(self, start: int, stop: int) -> memoryview:
        if stop > len(self._view):
            if os.fstat(self._descriptor).st_size < stop:
                os.ftruncate(self._descriptor, 2 * stop)
            self._view = memoryview(mmap.mmap(self._descriptor, 0))
        return self._view[start:stop]

    def close(self) -> None:
        self._view = memoryview(bytearray())
        os.close(self._descriptor)


class Channel:
    """One end. The memory holds one message, so the next is sent only after an answer to the last."""

    def __init__(self, pipe: IO[bytes], memory: int | None) -> None:
        self._pipe, self._memory = pipe, None if memory is None else SharedMemory(memory)

    def send(self, message: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        body = pickle.dumps(
            message, protocol=5, buffer_callback=None if self._memory is None else buffers.append
        )
        arrays = [buffer.raw() for buffer in buffers]
        sizes = [len(array) for array in arrays]
        for slot, array in zip(self._slots(sizes), arrays, strict=True):
            slot[:] = array
        with _portable_errors():
            pickle.dump((body, sizes), self._pipe)
            self._pipe.flush()

    def receive(self) -> Any:
        """The next message. Raises `EOFError` once the other process is gone."""
        try:
            body, sizes = pickle.load(self._pipe)
        except pickle.UnpicklingError:
            raise EOFError from None
        return pickle.loads(body, buffers=[bytearray(slot) for slot in self._slots(sizes)])

    def close(self) -> None:
        if self._memory is not None:
            self._memory.close()
        with contextlib.suppress(BrokenPipeError), _portable_errors():
            self._pipe.close()

    def _slots(self, sizes: list[int]) -> list[memoryview]:
        whole = self._memory.span(0, sum(sizes)) if self._memory else memoryview(b"")
        return [whole[end - size : end] for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]
