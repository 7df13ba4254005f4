"""Writing so that a crash leaves either the old file or the whole new one."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from parl_agents.errors import InputError


@contextlib.contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_synced(path: Path, data: bytes) -> None:
    with _synced(path) as file:
        file.write(data)


def rename_synced(source: Path, target: Path) -> None:
    source.replace(target)
    if os.name == "posix":
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """What is written takes the place of `path` once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with _synced(partial) as file:
            yield file
        rename_synced(partial, path)
    except OSError:
        partial.unlink(missing_ok=True)
        raise


def write_atomic(path: Path, text: str) -> None:
    with open_atomic(path) as file:
        file.write(text.encode())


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
