"""The file that a tool writes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from parl_agents.errors import InputError
from parl_agents.storage.run_folder import RunFolder

_OF_A_RUN = ("checkpoints", "replay", "summary.json")
_MARKS = (("checkpoint.json", "checkpoint"), ("main_data.hdf5", "dataset"))
"""Files that show whose a folder is."""


def checked_path(out: str | os.PathLike[str], *endings: str) -> Path:
    path = Path(out).expanduser()
    if path.suffix.lower() not in endings:
        raise InputError(f"Cannot write {path}: its name must end in {' or '.join(endings)}.")
    if not path.absolute().parent.is_dir() or path.is_dir():
        raise InputError(
            f"Cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}."
        )
    if owner := _owner(path.resolve()):
        raise InputError(f"Cannot write {path}: that place belongs to {owner}. Choose another.")
    return path.absolute()  # An environment may change the working directory.


def _owner(path: Path) -> str | None:
    """The run, checkpoint or dataset among whose own files `path` lies."""
    for part in (path, *path.parents):
        if part.name.lower() in _OF_A_RUN and _is_run(part.parent):
            return f"the run {part.parent}"
    return next(
        (f"the {kind} in {path.parent}" for name, kind in _MARKS if (path.parent / name).is_file()), None
    )


def _is_run(folder: Path) -> bool:
    run = RunFolder(folder)
    return (
        (run.config.is_file() and run.metrics.is_file())
        or run.checkpoints.exist()
        or run.checkpoints.exist("best")
    )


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
