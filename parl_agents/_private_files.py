"""The user's config folder, and the keys in it that nobody else may read."""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path


def in_config_folder(name: str) -> Path:
    """The path is relative if the user has no home folder. Do not use it then."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "parl-agents", name)


def create(path: Path, content: bytes) -> None:
    """Write a file that only its owner can read. One that exists stays, so processes begun together agree."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file:
        file.write(content)
        with contextlib.suppress(FileExistsError):
            os.link(file.name, path)
