"""Keeps a second process out of a run folder. The system drops the lock with its process."""

from __future__ import annotations

import contextlib
import errno
import sys
from collections.abc import Iterator
from pathlib import Path

from parl_agents.errors import InputError

_held: set[Path] = set()
"""The system does not refuse the process that has the lock."""


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    path = folder.resolve() / ".lock"
    busy = InputError(f"{folder} is in use: another process is training in it.")
    if path in _held:
        raise busy
    with contextlib.ExitStack() as stack:
        try:
            _lock(stack.enter_context(path.open("ab")).fileno(), busy)
        except OSError as error:
            raise InputError(f"Cannot write in {folder}: {error.strerror}.") from error
        _held.add(path)
        stack.callback(_held.discard, path)
        yield


def _lock(descriptor: int, busy: InputError) -> None:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # Not flock, which an environment's forked helpers would keep after we were killed.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise busy from None
        # Otherwise the file system has no locks, which is no reason not to train.
