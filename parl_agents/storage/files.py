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
def _synced(path: Path, private: bool = False) -> Iterator[BinaryIO]:
    path.unlink(missing_ok=True)  # A leftover would keep its permissions.
    path.touch(0o600 if private else 0o666)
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
def open_atomic(path: Path, private: bool = False) -> Iterator[BinaryIO]:
    """What is written takes the place of `path` once it is whole. A `private` one is for its owner alone."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with _synced(partial, private) as file:
            yield file
        rename_synced(partial, path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def write_atomic(path: Path, text: str, private: bool = False) -> None:
    with open_atomic(path, private) as file:
        file.write(text.encode())


_locks: set[BinaryIO] = set()


def _close_locks() -> None:
    """In a forked child, such as a simulator's helper, which would keep the lock after we were killed."""
    for file in _locks:
        file.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_locks)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock belongs to one open file, so it holds whoever else opens or copies `.lock`."""
    try:
        file = (folder / ".lock").open("ab")
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}.") from error
    with file:
        try:
            _set_lock(file, True)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise InputError(f"{folder} is in use: another process is training in it.") from None
            # Otherwise the file system has no locks, which is no reason not to train.
        _locks.add(file)
        try:
            yield
        finally:
            _locks.discard(file)
            with contextlib.suppress(OSError, ValueError):  # There was no lock, or this is a forked child.
                _set_lock(file, False)


def _set_lock(file: BinaryIO, held: bool) -> None:
    if sys.platform == "win32":
        import msvcrt

        file.seek(1 << 30)  # Nobody can read a locked byte there, so take one that no copy reads.
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK if held else msvcrt.LK_UNLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if held else fcntl.LOCK_UN)
