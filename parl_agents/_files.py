"""Files that survive a crash whole, files that only their owner can read, and the lock of a folder."""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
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
    """Write a file, and wait until it is on the disk."""
    with _synced(path) as file:
        file.write(data)


def rename_synced(source: Path, target: Path) -> None:
    """Rename a file or a folder, and wait until that is on the disk."""
    source.replace(target)
    if os.name == "posix":
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def open_atomic(path: Path, private: bool = False) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is whole. A `private` one is for its owner alone."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with _synced(partial, private) as file:
            yield file
        rename_synced(partial, path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def write_atomic(path: Path, text: str, private: bool = False) -> None:
    """Replace the file at `path` by `text`, whole or not at all."""
    with open_atomic(path, private) as file:
        file.write(text.encode())


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. It is released when the process ends, however that happens."""
    import filelock

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / ".lock", blocking=False))
        except filelock.Timeout:
            raise InputError(
                f"{folder} is in use: another process is training in it. Wait for it to end, or choose "
                "another folder."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):  # A file system may have no locks.
                raise InputError(f"Cannot write in {folder}: {error.strerror}.") from error
        yield


def in_config_folder(name: str) -> Path:
    """Return a path in the user's config folder.

    It is relative, and must not be used, if the user has no home folder.
    """
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "parl-agents", name)


def create(path: Path, content: bytes) -> None:
    """Write a file that only its owner can read. One that exists stays, so processes begun together agree."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file:
        file.write(content)
        with contextlib.suppress(FileExistsError):
            os.link(file.name, path)
