"""Writing so that a crash leaves either the old file or the whole new one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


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
