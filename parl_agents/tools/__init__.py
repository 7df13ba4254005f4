"""The commands around a run, and what they share: their optional packages, and the files that they write."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from parl_agents import _install
from parl_agents._files import open_atomic
from parl_agents.errors import InputError
from parl_agents.storage.stored_run import StoredRun

_IMPORT_NAMES = {"pillow": "PIL", "pygame-ce": "pygame"}
"""The packages that are imported under another name than they are installed."""
_RUN_CONTENTS = ("checkpoints", "replay", "summary.json")
_MARKER_FILES = {"checkpoint.json": "checkpoint", "main_data.hdf5": "dataset"}
"""Maps a file to the kind of folder that it is found in."""


def require(extra: str) -> None:
    """Raise an `InputError` with the command that installs `extra`, unless all its packages are there."""
    packages = [re.split(r"[^\w.-]", line)[0] for line in _install.requirements(extra)]
    missing = [name for name in packages if not importlib.util.find_spec(_IMPORT_NAMES.get(name, name))]
    if "paddle2onnx" in missing and sys.version_info >= (3, 13):
        raise InputError(
            "ONNX needs paddle2onnx, which is for Python 3.12 and earlier. Export there, or to .json."
        )
    if missing:
        raise InputError(
            f"The package {missing[0]} is missing. To install it, run: {_install.command(extra)}"
        )


def checked_path(out: str | os.PathLike[str], *endings: str) -> Path:
    """Return `out` as an absolute path, if it has one of the `endings` and a tool may write there."""
    path = Path(out).expanduser()
    if path.suffix.lower() not in endings:
        raise InputError(f"Cannot write {path}: its name must end in {' or '.join(endings)}.")
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder.")
    if not path.absolute().parent.is_dir():
        raise InputError(f"Cannot write {path}: its folder does not exist.")
    return _unowned(path)


def checked_folder(out: str | os.PathLike[str]) -> Path:
    """Return `out` as an absolute path, if a tool may write files in it. It need not exist yet."""
    path = Path(out).expanduser()
    if (nearest := next(one for one in (path, *path.absolute().parents) if one.exists())).is_file():
        raise InputError(f"Cannot write in {path}: {nearest} is a file.")
    return _unowned(path / "*").parent


def _unowned(path: Path) -> Path:
    if owner := _owner(path.resolve()):
        raise InputError(f"Cannot write {path}: that place belongs to {owner}. Choose another.")
    return path.absolute()  # An environment may change the working directory.


@contextlib.contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is whole. A failure to write is an `InputError`."""
    try:
        with open_atomic(path) as file:
            yield file
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


def _owner(path: Path) -> str | None:
    """Describe the run, checkpoint or dataset among whose own files `path` lies."""
    for part in (path, *path.parents):
        if part.name.lower() in _RUN_CONTENTS and _has_trained(StoredRun(part.parent)):
            return f"the run {part.parent}"
    for name, kind in _MARKER_FILES.items():
        if (path.parent / name).is_file():
            return f"the {kind} in {path.parent}"
    return None


def _has_trained(run: StoredRun) -> bool:
    checkpoints = run.folder.checkpoints
    return (run.exists() and run.folder.metrics.is_file()) or checkpoints.exist() or checkpoints.exist("best")
