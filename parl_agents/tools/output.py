"""The file that a tool writes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from parl_agents.errors import InputError


def checked_path(out: str | os.PathLike[str], *endings: str) -> Path:
    path = Path(out).expanduser()
    if path.suffix.lower() not in endings:
        raise InputError(f"Cannot write {path}: its name must end in {' or '.join(endings)}.")
    if not path.absolute().parent.is_dir() or path.is_dir():
        raise InputError(
            f"Cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}."
        )
    return path.absolute()  # An environment may change the working directory.


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only once all has gone well."""
    partial = path.with_name(f".partial-{os.getpid()}{path.suffix.lower()}")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        partial.unlink(missing_ok=True)
