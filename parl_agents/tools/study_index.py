"""`study-index.json`, which says whose runs each folder of a study holds, and from which source."""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
from collections.abc import Iterable
from pathlib import Path

from parl_agents._files import write_atomic
from parl_agents.errors import InputError

FILE = "study-index.json"
_LONGEST_NAME = 60


@dataclasses.dataclass
class Entry:
    """One algorithm in one variant on one environment. Its runs are in `METHOD/TASK/seed-S`."""

    algorithm: str
    variant: str
    env: str
    method_folder: str
    task_folder: str
    seeds: list[int]

    @property
    def method(self) -> str:
        """The name under which a report shows these runs."""
        return f"{self.algorithm} {self.variant}".strip()

    @property
    def folder(self) -> Path:
        """The folder of the runs, relative to the study's."""
        return Path(self.method_folder, self.task_folder)


class StudyIndex:
    """The entries of the study in the folder `root`. A folder without a study has none."""

    def __init__(self, root: Path) -> None:
        self._path, self.entries = root / FILE, list[Entry]()
        self.sources: dict[str, str] = {}
        """For each `module:name` of the user's, the digest of the source that its runs were trained with."""
        try:
            if self._path.is_file():
                stored = json.loads(self._path.read_bytes())
                self.entries = [Entry(**one) for one in stored["cells"]]
                self.sources = dict(stored.get("sources", {}))
            for name in (name for one in self.entries for name in (one.method_folder, one.task_folder)):
                if not re.fullmatch(r"\w[\w.-]*", name):
                    raise ValueError(f"{name!r} is not the name of a folder")
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise InputError(f"{self._path} is not the index of a study: {error}.") from None

    def entry(self, algorithm: str, variant: str, env: str) -> Entry:
        """Return the entry with these names. A new one gets a folder that no other has."""
        of_method = [one for one in self.entries if (one.algorithm, one.variant) == (algorithm, variant)]
        if found := next((one for one in of_method if one.env == env), None):
            return found
        if of_method:
            method = of_method[0].method_folder
        else:
            method = _free_name(f"{algorithm} {variant}", (one.method_folder for one in self.entries))
        task = _free_name(env, (one.task_folder for one in of_method))
        self.entries.append(Entry(algorithm, variant, env, method, task, []))
        return self.entries[-1]

    def rename(self, algorithm: str, old: str, new: str) -> None:
        """Give the runs of the variant `old` to the variant `new`, unless that has its own."""
        entries = [one for one in self.entries if one.algorithm == algorithm]
        if all(one.variant != new for one in entries):
            for one in entries:
                one.variant = new if one.variant == old else one.variant

    def write(self) -> None:
        """Store the index."""
        content = {"cells": list(map(dataclasses.asdict, self.entries)), "sources": self.sources}
        try:
            write_atomic(self._path, json.dumps(content, indent=2) + "\n")
        except OSError as error:
            raise InputError(f"Cannot write {self._path}: {error.strerror}.") from error


def _free_name(text: str, taken: Iterable[str]) -> str:
    """Make a folder's name from `text`. It differs from those `taken` in more than letter case."""
    stem = re.sub(r"[^A-Za-z0-9_.]+", "-", text)[:_LONGEST_NAME].strip(".-") or "task"
    used = {name.lower() for name in (*taken, FILE)}
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name.lower() not in used)
