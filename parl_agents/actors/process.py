"""The learner's end of a worker process."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from typing import Any

from parl_agents.actors.channel import Channel, new_memory
from parl_agents.actors.links import Deliver, Host, Link, Lost, Placed, Request

# A fresh interpreter, not multiprocessing: it does not run the user's script again, PARL can be
# imported in it, and it inherits no threads.
_PROGRAM = "import sys; sys.path[:] = {path!r}; from parl_agents.actors.worker import main; main(*{passed!r})"


class ProcessHost(Host):
    def start(self, pickled_spec: bytes, deliver: Deliver) -> Link:
        return WorkerProcess(pickled_spec, deliver)


class WorkerProcess(Link):
    """Passes each answer, and at last the news of the process's end, to `deliver`."""

    def __init__(self, pickled_spec: bytes, deliver: Deliver) -> None:
        memory = new_memory(), new_memory()
        # Nothing is written to the lifeline. The worker's watchdog acts once our end closes.
        lifeline, ours = os.pipe()
        self._lifeline = os.fdopen(ours, "wb")
        passed = (*memory, None if sys.platform == "win32" else lifeline)
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM.format(path=list(map(os.fspath, sys.path)), passed=passed)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[descriptor for descriptor in passed if descriptor is not None],
            # A process group of its own, on POSIX and on Windows: Ctrl-C is for the learner.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        os.close(lifeline)
        self._reaper = threading.Thread(target=self._reap, daemon=True)
        self._reaper.start()
        assert self._process.stdin and self._process.stdout
        self._requests, self._answers = (
            Channel(self._process.stdin, memory[0]),
            Channel(self._process.stdout, memory[1]),
        )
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
