"""Finds the user's own code, which the cluster's hosts do not have installed."""

from __future__ import annotations

import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from parl_agents.errors import InputError

_MOST_BYTES = 100_000_000
_NOT_CODE = ("pyvenv.cfg", "metrics.jsonl")
"""These mark a virtual environment and a run folder."""


def own_files() -> dict[str, bytes]:
    """By relative path: each loaded package that is not installed, whole, and each such module.

    A lone module, and the script, bring the Python files beside them, which they may import later.
    """
    installed = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")]
    installed += [*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[2])]
    installed += [folder for folder in sys.path if Path(folder).name == "site-packages"]  # Of a `.pth` file.
    roots = [Path(folder).resolve() for folder in installed]

    def is_own(path: Path) -> bool:
        return path.exists() and not any(path.resolve().is_relative_to(root) for root in roots)

    paths: dict[str, Path] = {}
    beside: dict[str, Path] = {}
    for name, module in list(sys.modules.items()):
        attributes = getattr(module, "__dict__", {})
        if "." in name:
            continue
        if "__path__" in attributes:
            for folder in filter(is_own, map(Path, attributes["__path__"])):
                paths |= {f"{name}/{path.relative_to(folder).as_posix()}": path for path in _files_in(folder)}
        elif isinstance(file := attributes.get("__file__"), str) and is_own(path := Path(file)):
            beside |= {other.name: other for other in path.parent.glob("[!.]*.py") if other.is_file()}
            paths[path.name] = path
    # A file that the learner has not imported must not hide a module that it has.
    paths = {name: path for name, path in beside.items() if path.stem not in sys.modules} | paths
    sizes = {path: path.stat().st_size for path in paths.values()}
    if sum(sizes.values()) > _MOST_BYTES:
        raise InputError(
            f"Your own packages have more than the {_MOST_BYTES // 10**6} MB that go to each actor. The "
            f"largest file is {max(sizes, key=sizes.__getitem__)}. Move it out, or install its package "
            "on every host."
        )
    return {name: path.read_bytes() for name, path in paths.items()}


def _files_in(package: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith((".", "__pycache__"))
            and not any(Path(folder, name, mark).exists() for mark in _NOT_CODE)
        ]
        paths = (Path(folder, name) for name in names if not name.startswith("."))
        yield from (path for path in paths if path.is_file())
