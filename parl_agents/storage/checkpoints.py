"""Checkpoints: a folder of safetensors files and one JSON file, which appears whole or not at all."""

from __future__ import annotations

import hashlib
import json
import math
import re
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy

from parl_agents import _spaces as spaces
from parl_agents._files import rename_synced, write_synced
from parl_agents.errors import InputError, TrainingError

FORMAT_VERSION = 4
_INDEX = "checkpoint.json"
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError)
Kind = Literal["step", "best"]


@dataclass(frozen=True)
class Checkpoint:
    """The content of one checkpoint's folder."""

    arrays: dict[str, dict[str, np.ndarray]]
    """By file: `weights`; and in all but the best checkpoint `optimizer`, `position` and so on."""
    state: dict[str, Any]
    """The spaces and the counters."""
    version: int = FORMAT_VERSION

    @property
    def spaces(self) -> tuple[Any, Any]:
        """The observation space and the action space."""
        return spaces.from_json(self.state["observation_space"]), spaces.from_json(self.state["action_space"])


class Checkpoints:
    """The checkpoints of one run. Of the `best` kind there is one; of `step`, the newest few."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, kind: Kind, steps: int, checkpoint: Checkpoint, keep: int) -> None:
        """Add a checkpoint, and only then remove those beyond `keep` (0 keeps all)."""
        partial, target = self._folder / ".partial", self._folder / f"{kind}-{steps:012d}"
        # An algorithm's own attribute may well be infinite.
        if not all(
            np.isfinite(one).all() or "algorithm/" in name
            for name, one in checkpoint.arrays["weights"].items()
        ):
            raise TrainingError(
                "The weights are not finite, so they were not saved. Earlier checkpoints are intact."
            )
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            checksums = {}
            for name, arrays in checkpoint.arrays.items():
                # safetensors writes an array's memory as it lies, whatever its strides.
                data = safetensors.numpy.save({key: np.asarray(arrays[key], order="C") for key in arrays})
                checksums[name] = hashlib.sha256(data).hexdigest()
                write_synced(partial / f"{name}.safetensors", data)
            index = {"format_version": FORMAT_VERSION, "sha256": checksums, "state": checkpoint.state}
            index["state_sha256"] = _checksum(checkpoint.state)
            write_synced(partial / _INDEX, json.dumps(index, indent=1, allow_nan=False).encode())
            shutil.rmtree(target, ignore_errors=True)  # A best one from before a kill, now outdone.
            rename_synced(partial, target)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise TrainingError(
                f"Cannot write {target}: {error.strerror}. Earlier checkpoints are intact."
            ) from error
        others = [path for path in self._newest_first(kind) if path != target]
        for old in others[keep - 1 :] if keep else ():
            old.rename(partial)  # Gone at once, so that nobody finds half of it.
            shutil.rmtree(partial)

    def exist(self, kind: Kind = "step") -> bool:
        """Return whether there is a checkpoint of this kind, whole or not."""
        return bool(self._newest_first(kind))

    def set_aside_after(self, steps: int) -> None:
        """Rename those beyond the one that a run goes on from. They are damaged."""
        for path in self._newest_first("step"):
            if int(path.name.partition("-")[2]) > steps:
                shutil.rmtree(aside := path.with_name(f"damaged-{path.name}"), ignore_errors=True)
                path.rename(aside)

    def best(self) -> Checkpoint | None:
        """Read the best checkpoint, if there is a whole one."""
        for path in self._newest_first("best"):
            try:
                return _read(path)
            except InputError:
                raise
            except _DAMAGE:
                continue
        return None

    def copy_best(self) -> None:
        """Keep a copy of the best checkpoint as `former-best-N`, which nothing replaces."""
        for path in self._newest_first("best"):
            try:
                shutil.copytree(path, path.with_name(f"former-{path.name}"), dirs_exist_ok=True)
            except OSError as error:
                raise TrainingError(f"Cannot copy {path}: {error}") from error

    def read(self, best: bool = False) -> Checkpoint:
        """Read the newest whole checkpoint, or the `best` one if the run was long enough to have one."""
        if best and self.exist("best"):
            if found := self.best():
                return found
            raise InputError(
                f"The best checkpoint of {self._folder.parent} is damaged. Leave out --best to use the "
                "latest."
            )
        paths = self._newest_first("step")
        for path in paths:
            try:
                return _read(path)
            except InputError:
                raise
            except _DAMAGE as error:
                warnings.warn(f"Skipping the damaged checkpoint {path}: {error}", stacklevel=2)
        if self.exist("best"):
            raise InputError(
                f"{self._folder.parent} has no intact checkpoint except its best one. Load that with "
                f"--best, or start a new run from it with --init-from {self._newest_first('best')[0]}."
            )
        raise InputError(
            f"{self._folder.parent} has no {'intact checkpoint' if paths else 'checkpoint yet'}."
        )

    def _newest_first(self, kind: Kind) -> list[Path]:
        return sorted(
            (path for path in self._folder.glob(f"{kind}-*") if re.fullmatch(r"\w+-\d{12}", path.name)),
            reverse=True,
        )


def read_from(path: Path) -> Checkpoint:
    """Read the checkpoint in this folder. Of a run's folder, read the latest, or else the best."""
    if not (path / _INDEX).exists():
        of_run = Checkpoints(path / "checkpoints")
        return of_run.read(best=not of_run.exist())
    try:
        return _read(path)
    except _DAMAGE as error:
        raise InputError(f"Cannot read the checkpoint {path}: {error}") from None


def _read(path: Path) -> Checkpoint:
    index = json.loads((path / _INDEX).read_bytes())
    if index["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {index['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade parl-agents."
        )
    if index["format_version"] >= 2 and index["state_sha256"] != _checksum(index["state"]):
        raise ValueError(f"the checksum of {_INDEX} is wrong")
    arrays = {}
    for name, checksum in index["sha256"].items():
        data = (path / f"{Path(name).name}.safetensors").read_bytes()
        if hashlib.sha256(data).hexdigest() != checksum:
            raise ValueError(f"the checksum of {name}.safetensors is wrong")
        arrays[name] = safetensors.numpy.load(data)
    if "weights" not in arrays:
        raise ValueError("it has no weights")
    return Checkpoint(arrays, index["state"], index["format_version"])


def _checksum(state: Any) -> str:
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()


_ARRAY, _FLOAT = "$array", "$float"


def split_arrays(tree: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Move the arrays of nested dicts and lists into `arrays`, and return JSON that names them.

    A function stands for what it returns.
    """
    if callable(tree):
        return split_arrays(tree(), arrays)
    if isinstance(tree, (np.ndarray, np.generic)):
        arrays[name := str(len(arrays))] = np.array(tree, order="C")
        return {_ARRAY: name}
    if isinstance(tree, float) and not math.isfinite(tree):
        return {_FLOAT: str(tree)}
    if isinstance(tree, Mapping) and all(isinstance(key, str) for key in tree):
        return {key: split_arrays(part, arrays) for key, part in tree.items()}
    if isinstance(tree, (list, tuple)):
        return [split_arrays(part, arrays) for part in tree]
    if tree is None or isinstance(tree, (int, float, str)):
        return tree
    raise InputError(
        f"A checkpoint cannot keep the {type(tree).__name__} in a snapshot. Use arrays, numbers, text, None, "
        "lists, and dicts whose keys are text."
    )


def join_arrays(tree: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """Undo `split_arrays`."""
    if isinstance(tree, dict) and _ARRAY in tree:
        return arrays[tree[_ARRAY]]
    if isinstance(tree, dict) and _FLOAT in tree:
        return float(tree[_FLOAT])
    if isinstance(tree, dict):
        return {key: join_arrays(part, arrays) for key, part in tree.items()}
    return [join_arrays(part, arrays) for part in tree] if isinstance(tree, list) else tree
