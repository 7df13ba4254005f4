"""Workers in processes of this machine, and the channels that carry their messages."""

from __future__ import annotations

import contextlib
import errno
import itertools
import mmap
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import IO, Any

from parl_agents.workers.links import Deliver, Host, Link, Lost, Placed, Request, Server

HAS_SHARED_MEMORY = os.name == "posix"
_PROGRAM = "import sys; sys.path[:] = {path!r}; from {module} import serve; serve(*{passed!r})"
"""A new interpreter, unlike multiprocessing, runs no user's script, inherits no threads and can load PARL."""
_SECONDS_TO_CLOSE = 1
_WATCHDOG = f"read _; sleep {_SECONDS_TO_CLOSE}; kill -s KILL 0"
"""Ends the worker's process group once the caller is gone. No thread can, while C code holds the GIL."""


class ProcessHost(Host):
    """Starts each worker in a new process."""

    def start(self, pickled_spec: bytes, deliver: Deliver) -> Link:
        return WorkerProcess(pickled_spec, deliver)


class WorkerProcess(Link):
    """The link to a worker process. It delivers each answer, and at last `Lost`."""

    def __init__(self, pickled_spec: bytes, deliver: Deliver) -> None:
        memory = new_memory(), new_memory()
        # Nothing is written to the lifeline. The worker's watchdog acts once our end closes.
        lifeline, ours = os.pipe()
        self._lifeline = os.fdopen(ours, "wb")
        passed = (*memory, None if sys.platform == "win32" else lifeline)
        program = _PROGRAM.format(path=list(map(os.fspath, sys.path)), module=__name__, passed=passed)
        self._process = subprocess.Popen(
            [sys.executable, "-c", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[descriptor for descriptor in passed if descriptor is not None],
            # A process group of its own, on POSIX and on Windows: Ctrl-C is for the caller.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        os.close(lifeline)
        self._reaper = threading.Thread(target=self._reap, daemon=True)
        self._reaper.start()
        assert self._process.stdin and self._process.stdout
        self._requests = Channel(self._process.stdin, memory[0])
        self._answers = Channel(self._process.stdout, memory[1])
        deliver(self, Placed())
        self._listener = threading.Thread(target=self._listen, args=(deliver,), daemon=True)
        self._listener.start()
        self._send(pickled_spec)

    def request(self, request: Request) -> None:
        self._send(request)

    def stop(self) -> None:
        self._requests.close()

    def join(self, deadline: float) -> None:
        self._reaper.join(max(0.0, deadline - time.monotonic()))
        self._process.kill()
        self._reaper.join()
        self._listener.join(1.0)

    def _reap(self) -> None:
        """However the worker ends, what its environments started ends with it."""
        self._process.wait()
        if sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError, PermissionError):  # None is left.
                os.killpg(self._process.pid, signal.SIGKILL)
        self._lifeline.close()

    def _send(self, message: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # The listener reports a dead process.
            self._requests.send(message)

    def _listen(self, deliver: Deliver) -> None:
        try:
            while True:
                deliver(self, self._answers.receive())
        except EOFError:
            deliver(self, Lost(f"its process ended with status {self._process.wait()}"))
        finally:
            self._answers.close()


def serve(request_memory: int | None, answer_memory: int | None, lifeline: int | None) -> None:
    """Be a worker process, for as long as standard input is open.

    The arguments are file descriptors: the shared memory of both channels, and the watchdog's pipe.
    """
    if lifeline is not None:
        subprocess.Popen(_WATCHDOG, shell=True, stdin=lifeline, stdout=subprocess.DEVNULL)
        os.close(lifeline)
    requests = Channel(os.fdopen(os.dup(0), "rb"), request_memory)
    answers = Channel(os.fdopen(os.dup(1), "wb"), answer_memory)
    # An environment that prints, or reads, must not touch the channels.
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    if (spec := inbox.get()) is not None:
        server = Server()
        try:
            answers.send(server.start(spec))
            while (request := inbox.get()) is not None:
                answers.send(server.answer(request))
        except BrokenPipeError:
            pass  # The caller went while this request was under way.
        server.close()
    sys.stdout.flush()
    os._exit(0)


def _listen(requests: Channel, inbox: queue.SimpleQueue[Any]) -> None:
    """Receive on a thread of its own, so that the caller's end is seen even while an environment hangs."""
    try:
        while True:
            inbox.put(requests.receive())
    except EOFError:
        inbox.put(None)
        time.sleep(_SECONDS_TO_CLOSE)
    finally:
        os._exit(0)


def new_memory() -> int | None:
    """Return a file descriptor of shared memory. It has no name, so it goes when its processes go."""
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
        """Return the bytes from `start` to `stop`."""
        if stop > len(self._view):
            if os.fstat(self._descriptor).st_size < stop:
                os.ftruncate(self._descriptor, 2 * stop)
            self._view = memoryview(mmap.mmap(self._descriptor, 0))
        return self._view[start:stop]

    def close(self) -> None:
        """Close the file descriptor."""
        self._view = memoryview(bytearray())
        os.close(self._descriptor)


class Channel:
    """One end of a one-way channel: a pipe carries the pickle, and shared memory its arrays.

    The memory holds one message, so the next is sent only after an answer to the last.
    """

    def __init__(self, pipe: IO[bytes], memory: int | None) -> None:
        self._pipe, self._memory = pipe, None if memory is None else SharedMemory(memory)

    def send(self, message: Any) -> None:
        """Send `message`. Raises `BrokenPipeError` once the other process is gone."""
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
        """Wait for the next message. Raises `EOFError` once the other process is gone."""
        try:
            body, sizes = pickle.load(self._pipe)
        except pickle.UnpicklingError:
            raise EOFError from None
        return pickle.loads(body, buffers=[bytearray(slot) for slot in self._slots(sizes)])

    def close(self) -> None:
        """Close the pipe and the memory."""
        if self._memory is not None:
            self._memory.close()
        with contextlib.suppress(BrokenPipeError), _portable_errors():
            self._pipe.close()

    def _slots(self, sizes: list[int]) -> list[memoryview]:
        whole = self._memory.span(0, sum(sizes)) if self._memory else memoryview(b"")
        return [whole[end - size : end] for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]
