"""Reads datasets as people keep them: Minari's, and D4RL's arrays in .npz, in HDF5 or in a mapping."""

from __future__ import annotations

import contextlib
import importlib
import os
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from parl_agents import _install
from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._references import NOT_IMPORTABLE
from parl_agents.data.columns import KEYS, Columns
from parl_agents.errors import InputError

_MINARI_NAMES = {"terminations": "terminals", "truncations": "timeouts"}
_OTHER_NAMES = {
    **dict.fromkeys(("next_ob", "next_observation", "next_state", "obs_next"), "next_observations"),
    **dict.fromkeys(("done", "terminal", "terminated"), "terminals"),
    **dict.fromkeys(("timeout", "truncated"), "timeouts"),
}
"""In the singular. The optional keys could be missed without an error."""


def name_of(source: Any) -> str:
    """What stands for a dataset in a config: an absolute path, or the id of a local Minari dataset."""
    if not isinstance(source, (str, os.PathLike)):
        return NOT_IMPORTABLE
    path = Path(source).expanduser()
    return str(path.absolute()) if path.exists() else os.fspath(source)


def read(source: Any) -> Columns:
    """`source` is a path, an id, a mapping of arrays, or a `MinariDataset`. Nothing is unpickled."""
    if isinstance(source, Mapping):
        return _from_mapping(source, "The dataset")
    if hasattr(source, "iterate_episodes"):
        return _from_minari(source, "The dataset")
    if not isinstance(source, (str, os.PathLike)):
        raise InputError(
            f"dataset is a path, a mapping of arrays or a MinariDataset, not a {type(source).__name__}. "
            "A DataFrame becomes a mapping by dict(frame)."
        )
    if source == NOT_IMPORTABLE:
        raise InputError("This run's dataset was in memory. In Python, pass it again as dataset=.")
    path = Path(source).expanduser()
    with _failures_named(path):
        if path.is_file() and path.name != "main_data.hdf5":
            with _opened(path) as arrays:
                return _from_mapping(arrays, str(path))
        return _from_minari(_minari_at(path), str(path))


def imported(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{error.name} is missing. Run: {_install.command('datasets')}") from error


@contextlib.contextmanager
def _failures_named(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, ImportError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read the dataset {path}: {error}") from error


def _opened(path: Path) -> Any:
    """By its first bytes, whatever its name."""
    with path.open("rb") as file:
        start = file.read(4)
    if start.startswith(b"PK"):
        return np.load(path)
    if start == b"\x89HDF":
        return imported("h5py").File(path, "r")
    raise InputError(
        f"{path} is no .npz or HDF5 file. A pickle is never opened, since it can run code: "
        "load it yourself, and pass the arrays as a mapping."
    )


def _from_mapping(mapping: Mapping[Any, Any], name: str) -> Columns:
    """A key such as `observations/camera` is a part of a Dict."""

    def arrays(holder: Any, key: Any, path: str) -> nests.Nest:
        try:
            part = holder[key]
            if isinstance(part, Mapping):
                return {one: arrays(part, one, f"{path}/{one}") for one in part}
            if isinstance(part, tuple) and not all(map(np.isscalar, part)):
                return tuple(arrays(part, i, f"{path}/{i}") for i in range(len(part)))
            return _array(part)
        except InputError:
            raise
        except ValueError as error:
            cause = "needs pickle, which can run code" if "pickle" in str(error) else f"is no array ({error})"
            raise InputError(
                f"{name}: {path} {cause}. Store arrays of numbers, with parts under keys like {path}/PART."
            ) from None

    found: dict[str, Any] = {}
    for key in mapping:
        first, *rest = str(key).split("/")
        if (first := _MINARI_NAMES.get(first, first) if first not in KEYS else first) in KEYS:
            *branches, leaf = first, *rest
            holder = found
            for branch in branches:
                holder = holder.setdefault(branch, {})
            if leaf in holder:
                raise InputError(f"{name}: {key} stands for {leaf}, which it has already. Keep one of them.")
            holder[leaf] = arrays(mapping, key, key)
    for key in map(str, mapping):
        if (meant := _OTHER_NAMES.get(key.lower().rstrip("s"))) and meant not in found:
            warnings.warn(f"{name}: {key} is not read. If it holds the {meant}, name it so.", stacklevel=2)
    return Columns(name, found, tuple(map(str, mapping)))


def _array(part: Any) -> np.ndarray:
    """Cells that hold arrays are stacked. What is masked or None becomes NaN, whose row is named later."""
    if np.ma.is_masked(part):
        return part.astype(float).filled(np.nan)
    if (array := np.asarray(part)).dtype == object:
        array = np.array(array.tolist())
    with contextlib.suppress(TypeError, ValueError):
        return array.astype(float) if array.dtype == object else array
    return array


def _minari_at(path: Path) -> Any:
    for folder in (path / "data", path, path.parent) if path.exists() else ():
        if (folder / "metadata.json").is_file() and (folder != path.parent or path.is_file()):
            return imported("minari").MinariDataset(folder)
    if path.exists():
        raise InputError(f"{path} is no Minari dataset: it has no data/metadata.json.")
    if not (path.suffix or path.is_absolute()):
        with contextlib.suppress(FileNotFoundError, ImportError):
            return importlib.import_module("minari").load_dataset(path.as_posix())
    raise InputError(
        f"There is no dataset {path}: no such file or folder, and no local Minari dataset. "
        "If it has moved, give its place as --dataset."
    )


def _from_minari(dataset: Any, name: str) -> Columns:
    """End to end. Each episode's last observation has a row of its own, which holds no step."""
    spaces.check_supported(dataset.action_space, "action")
    size = dataset.total_steps + dataset.total_episodes
    filler, start = np.zeros(size, bool), 0
    arrays: dict[str, Any] = {}
    for episode in dataset.iterate_episodes():
        own = {key: getattr(episode, key) for key in ("observations", "actions", "rewards")}
        own = _without_text(own) | {"terminals": episode.terminations}
        arrays = arrays or nests.map_leaves(lambda one: np.zeros((size, *one.shape[1:]), one.dtype), own)
        end, whole = start + len(episode.rewards), nests.named_leaves(arrays, "")
        for path, part in nests.named_leaves(own, "").items():
            if len(part) != (expected := end - start + path.startswith("/observations")):
                raise InputError(
                    f"{name}: {path[1:]} has {len(part)} rows in episode {episode.id}, not {expected}."
                )
            whole[path][start : start + expected] = part
        for actions in nests.leaves(arrays["actions"]):
            actions[end] = actions[end - 1]
        filler[end], start = True, end + 1
    both = dataset.observation_space, dataset.action_space
    return Columns(name, arrays and arrays | {"timeouts": filler}, tuple(arrays), both, filler)


def _without_text(nest: nests.Nest) -> nests.Nest:
    if not isinstance(nest, dict):
        return nest
    return {key: _without_text(part) for key, part in nest.items() if not isinstance(part, list)}
