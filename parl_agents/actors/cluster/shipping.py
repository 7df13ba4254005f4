"""Chooses what goes to the cluster's hosts: the user's own Python source, and the files that they name."""

from __future__ import annotations

import glob
import itertools
import os
import re
import shlex
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from parl_agents.errors import InputError

_MOST_BYTES = 100_000_000
_NOT_CODE = ("pyvenv.cfg", "metrics.jsonl")
"""These mark a virtual environment and a run folder."""
_IS_MISSING = re.compile(r"FileNotFoundError|No such file|not exist|not found|open(ing)? file", re.IGNORECASE)
"""How Python, NumPy, MuJoCo and Gymnasium say that a file is missing."""


class Shipment:
    """The files for each job, by their path in its working directory, which is also on its `sys.path`.

    `patterns` are paths or globs, and `setting` is the name under which the user gives them.
    """

    def __init__(self, patterns: Iterable[str] = (), setting: str = "cluster_files") -> None:
        self._setting = setting
        self._places = {(Path.cwd(), "")}
        """Each folder here whose files can go along, with its path in a job."""
        source = self._find_source()
        paths = self._find_named(patterns) | source
        sizes = {path: path.stat().st_size for path in paths.values()}
        if sum(sizes.values()) > _MOST_BYTES:
            raise InputError(
                f"Your code and {setting} have more than the {_MOST_BYTES // 10**6} MB that go to each job. "
                f"The largest file is {max(sizes, key=sizes.__getitem__)}. Put it on every host instead."
            )
        try:
            contents = {path: path.read_bytes() for path in sizes}
        except OSError as error:
            raise InputError(f"Cannot send {error.filename} to the cluster: {error.strerror}.") from None
        self.files = {name: contents[path] for name, path in paths.items()}

    def advice(self, error: str) -> str | None:
        """How to get a file to the jobs, if `error` from one of them is about a file that is only here."""
        message = "\n".join(line for line in error.splitlines() if not line.startswith(" "))  # No frames.
        if not _IS_MISSING.search(message):
            return None
        words = re.findall(r"'(.+?)'", message) + re.findall(r"[^\s'\"]*[./][^\s'\"]*\w", message)
        for path in map(Path, words):
            if path.is_absolute() and os.path.isfile(path):
                return (
                    f"{path} is not on that host. Put it at the same path there, or open it by a relative "
                    f"path and name it in {self._setting}."
                )
            for start, (folder, prefix) in itertools.product(range(len(path.parts)), sorted(self._places)):
                name = Path(*path.parts[start:])
                was_sent = any(Path(sent).is_relative_to(name) for sent in self.files)
                if name.is_absolute() or was_sent or not name.is_relative_to(prefix):
                    continue
                if os.path.exists(here := folder / name.relative_to(prefix)):
                    shown = os.path.relpath(here)
                    flag = f", or --files {shlex.quote(shown)}" * (self._setting == "cluster_files")
                    return f"{shown} was not sent to that host. Name it: {self._setting}=[{shown!r}]{flag}."
        return None

    def _find_source(self) -> dict[str, Path]:
        """Each imported module that is not installed, and the source near it, which it may import later."""
        installed = _installed_folders()

        def is_own(path: Path) -> bool:
            return path.exists() and not any(path.resolve().is_relative_to(root) for root in installed)

        imported: dict[str, Path] = {}
        near: dict[str, Path] = {}
        modules = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items())}
        files = {
            name: Path(file) for name, one in modules.items() if isinstance(file := one.get("__file__"), str)
        }
        for name in (name for name in modules if "." not in name):
            if "__path__" in modules[name]:
                for folder in filter(is_own, map(Path, modules[name]["__path__"])):
                    self._places.add((folder.absolute(), name))
                    inside = [file for key, file in files.items() if key.partition(".")[0] == name]
                    inside = [file for file in inside if file.is_relative_to(folder) and file.is_file()]
                    for path in (*source_in(folder), *inside):
                        imported[f"{name}/{path.relative_to(folder).as_posix()}"] = path
            elif name in files and is_own(path := files[name]):
                self._places.add((path.parent.absolute(), ""))
                beside = _source_among(path.parent.glob("[!.]*.py"), path.parent)
                # A file that the learner has not imported must not hide a module that it has.
                near |= {other.name: other for other in beside if other.stem not in modules}
                imported[path.name] = path
        return near | imported

    def _find_named(self, patterns: Iterable[str]) -> dict[str, Path]:
        """A file keeps its path from the working directory, and from the package or script near it."""
        named: dict[str, Path] = {}
        for pattern in patterns:
            if not (paths := _matches(pattern)):
                raise InputError(f"{self._setting} has {pattern!r}, which matches no file from {Path.cwd()}.")
            for path in paths:
                names = [
                    Path(prefix, path.relative_to(folder)).as_posix()
                    for folder, prefix in self._places
                    if path.is_relative_to(folder)
                ]
                if not names:
                    raise InputError(
                        f"{self._setting} has {path}, which lies neither in the working directory nor beside "
                        "your code. Move it there, or leave it out and put it at that path on every host."
                    )
                for name in names:
                    if named.setdefault(name, path) != path:
                        raise InputError(f"{named[name]} and {path} would both arrive as {name}. Rename one.")
        return named


def source_in(folder: Path) -> Iterator[Path]:
    """The Python files in `folder` and below it."""
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith(".") and not any(Path(parent, name, mark).exists() for mark in _NOT_CODE)
        ]
        yield from _source_among((Path(parent, name) for name in names if not name.startswith(".")), folder)


def _source_among(paths: Iterable[Path], folder: Path) -> Iterator[Path]:
    return (path for path in paths if path.suffix == ".py" == path.resolve().suffix and _is_in(path, folder))


def _is_in(path: Path, folder: Path) -> bool:
    """Whether it is a file, and no symbolic link leads out of `folder` on the way to it."""
    return path.is_file() and path.resolve().is_relative_to(folder.resolve())


def _matches(pattern: str) -> list[Path]:
    """A folder stands for all that it holds. As in a shell, a wildcard passes over hidden files."""
    base = Path(pattern := os.path.expanduser(pattern))
    if not os.path.exists(pattern):
        base = Path(*itertools.takewhile(lambda part: glob.escape(part) == part, base.parts))
    found = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    found += [one for name in found for one in glob.glob(f"{glob.escape(name)}/**/*", recursive=True)]
    return [Path(os.path.abspath(name)) for name in found if _is_in(Path(name), base)]


def _installed_folders() -> list[Path]:
    """Where Python, pip and this library keep modules. The script's own folder is never one of pip's."""
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[2])]
    folders += [
        folder
        for folder in sys.path[1:]
        if Path(folder).name == "site-packages" or any(Path(folder).glob("*.dist-info"))
    ]
    return [Path(folder).resolve() for folder in folders]
