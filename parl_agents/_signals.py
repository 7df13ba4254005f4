"""What ends a process from outside the loop: signals, and `sys.exit` in the user's code."""

from __future__ import annotations

import contextlib
import signal
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from parl_agents.errors import TrainingError

_HANGUP = getattr(signal, "SIGHUP", None)


class Interrupts:
    """Turns Ctrl-C, SIGTERM and SIGHUP into `KeyboardInterrupt`, the last two with their name.

    A second Ctrl-C or SIGTERM is never held back. SIGHUP counts only as the first signal: a terminal
    that closes sends it twice.
    """

    def __init__(self) -> None:
        self._holding = self._pending = self._has_come = False
        self._cause: tuple[str, ...] = ()
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Interrupts:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if _HANGUP and signal.getsignal(_HANGUP) == signal.SIG_DFL:  # Not under nohup.
                numbers.append(_HANGUP)
            self._earlier = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Hold back a signal that comes in this block until its end."""
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
        if self._pending:
            self._pending = False
            raise KeyboardInterrupt(*self._cause)

    def _handle(self, number: int, _: object) -> None:
        if number == _HANGUP and self._has_come:
            return
        self._has_come, self._pending = True, self._holding and not self._pending
        self._cause = () if number == signal.SIGINT else (signal.Signals(number).name,)
        if not self._pending:
            raise KeyboardInterrupt(*self._cause)


@contextlib.contextmanager
def exit_as_error() -> Iterator[None]:
    """Turn a simulator's `sys.exit()` into an error.

    It would otherwise end the process as if all were well.
    """
    try:
        yield
    except SystemExit as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise TrainingError(
            f"The environment or the model called sys.exit({'' if error.code is None else repr(error.code)}) "
            f"at {place.filename}:{place.lineno}."
        ) from error
