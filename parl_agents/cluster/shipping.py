"""What crosses the network: the user's source and named files go to the jobs, and rollouts come back."""

from __future__ import annotations

import dataclasses
import glob
import itertools
import os
import pickle
import re
import shlex
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents.data.rollout import Experience, Rollout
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
                f"Your code and {setting} exceed the {_MOST_BYTES // 10**6} MB that can be sent to each "
                f"job. The largest file is {max(sizes, key=sizes.__getitem__)}. Put it on every host "
                "instead."
            )
        try:
            contents = {path: path.read_bytes() for path in sizes}
        except OSError as error:
            raise InputError(f"Cannot send {error.filename} to the cluster: {error.strerror}.") from None
        self.files = {name: contents[path] for name, path in paths.items()}

    def advice(self, error: str) -> str | None:
        """If `error`, from a job, is about a module or a file that the job lacks, return it with the cure."""
        message = "\n".join(line for line in error.splitlines() if not line.startswith(" "))  # No frames.
        if module := re.search(r"No module named '(.+?)'", _last_exception(error)):
            cure = (
                f"That host lacks the module {module[1]!r}. Install it on every host. If it is your own "
                f"code, import it at the top of your script, or name its file in {self._setting}."
            )
            return f"{cure}\n{_shortened(error)}"
        if _IS_MISSING.search(message) and (found := self._cure_for_file(message)):
            return f"{found}\n{_shortened(error)}"
        return None

    def _cure_for_file(self, message: str) -> str | None:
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
        """Find each imported module that is not installed, and the source near it, for later imports."""
        installed = installed_folders()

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
                        f"{self._setting} has {path}, which is neither in the working directory nor beside "
                        "your code. Move it there, or leave it out and put it at that path on every host."
                    )
                for name in names:
                    if named.setdefault(name, path) != path:
                        raise InputError(f"{named[name]} and {path} would both arrive as {name}. Rename one.")
        return named


def _last_exception(error: str) -> str:
    """Return the text of the exception with which the traceback `error` ends."""
    lines = error.rpartition("Traceback (most recent call last):\n")[2].splitlines()
    return "\n".join(itertools.dropwhile(lambda line: line.startswith(" "), lines))


def _shortened(error: str) -> str:
    """Cut a traceback down to its exception and its innermost frame outside the libraries."""
    frames = re.findall(r'^  File ".*\n', error, re.MULTILINE)
    own = [frame for frame in frames if not re.search(r"site-packages|/lib/python|<frozen", frame)]
    return "".join(own[-1:]) + _last_exception(error)


def source_in(folder: Path) -> Iterator[Path]:
    """Yield the Python files in `folder` and below it."""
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


def installed_folders() -> list[Path]:
    """Return where Python, pip and this library keep modules. The script's folder is never pip's."""
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[1])]
    folders += [
        folder
        for folder in sys.path[1:]
        if Path(folder).name == "site-packages" or any(Path(folder).glob("*.dist-info"))
    ]
    return [Path(folder).resolve() for folder in folders]


class Wire:
    """One end of one job's connection. It pickles answers, and sends each frame of a rollout only once.

    Both ends keep the last stacks of frames, which open the next rollout.
    """

    def __init__(self, frame_stack: int) -> None:
        self._stack = frame_stack
        self._last: dict[int, np.ndarray] = {}
        """By the place of an array of observations in an answer, its last row."""

    def encode(self, answer: Any) -> bytes:
        """Pickle `answer`, with the observations of each `Rollout` in it packed."""
        return pickle.dumps(_map_observations(answer, self._pack, itertools.count()), protocol=5)

    def decode(self, data: bytes) -> Any:
        """Return the answer that the other end has encoded."""
        return _map_observations(pickle.loads(data), self._unpack, itertools.count())

    def _pack(self, key: int, obs: np.ndarray) -> Any:
        if obs.dtype != np.uint8 or obs.ndim < 5 or obs.shape[2] < 2:
            return obs
        # A stack from a user's own wrapper moves on by one along its first axis.
        planes = obs.shape[2] // self._stack if self._stack > 1 else 1
        opening = None if np.array_equal(obs[0], self._last.get(key, ())) else obs[0]
        self._last[key] = obs[-1].copy()
        older, within = obs[1:, :, :-planes], tuple(range(2, obs.ndim))
        broken = (older != obs[:-1, :, planes:]).any(within)
        sent = broken.copy()
        sent[broken] = older[broken].any(tuple(range(1, obs.ndim - 1)))
        return _Stacks(opening, np.ascontiguousarray(obs[1:, :, -planes:]), broken, sent, older[sent])

    def _unpack(self, key: int, stacks: Any) -> np.ndarray:
        if not isinstance(stacks, _Stacks):
            return stacks
        opening = self._last[key] if stacks.opening is None else stacks.opening
        steps, _, planes = stacks.newest.shape[:3]
        obs = np.zeros((steps + 1, *opening.shape), np.uint8)
        obs[0], obs[1:, :, -planes:] = opening, stacks.newest
        obs[1:, :, :-planes][stacks.sent] = stacks.older
        for t in range(steps):
            moved = ~stacks.broken[t] if stacks.broken[t].any() else slice(None)
            obs[t + 1, moved, :-planes] = obs[t, moved, planes:]
        self._last[key] = obs[-1].copy()
        return obs


def _map_observations(value: Any, function: Callable[[int, Any], Any], places: Iterator[int]) -> Any:
    """Apply `function(place, array)` to the observations of the rollouts in `value`, wherever they stand."""
    if isinstance(value, Rollout):
        obs = nests.map_leaves(lambda leaf: function(next(places), leaf), value.obs)
        return dataclasses.replace(value, obs=obs)
    if isinstance(value, Experience):
        return dataclasses.replace(value, **_map_observations(vars(value), function, places))
    if type(value) is dict:
        return {key: _map_observations(one, function, places) for key, one in value.items()}
    if type(value) is list:
        return [_map_observations(one, function, places) for one in value]
    return value


@dataclasses.dataclass(frozen=True)
class _Stacks:
    """The stacked frames of a rollout, in which each frame stands once."""

    opening: np.ndarray | None
    """The first row, unless it is the last one of the rollout before."""
    newest: np.ndarray
    """[T, B, planes, ...]: the frame that each step added."""
    broken: np.ndarray
    """[T, B]: the older frames are not those of the step before, as after a reset."""
    sent: np.ndarray
    """[T, B]: nor are they blank, so they stand in `older`."""
    older: np.ndarray
