"""Reads datasets as people keep them: Minari's, and D4RL's arrays in .npz, in HDF5 or in a mapping."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, Text, Tuple

from parl_agents import _install
from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._references import NOT_IMPORTABLE
from parl_agents.data.columns import KEYS, MASKS, Columns
from parl_agents.errors import InputError

MINARI_FILE, MINARI_METADATA = "main_data.hdf5", "metadata.json"
EXACT_SPACES = "parl_agents_spaces"
"""In a recording's metadata: its spaces with their true keys, as Minari's are all text."""
_SPELLINGS = (
    {key: key for key in (*KEYS[:-1], *MASKS)} | {"terminations": "terminals", "truncations": "timeouts"},
    {
        "obs?|observations?|obs_t": "observations",
        "(next|new)_?(obs?|observations?)|(obs?|observations?)_?(next|tp1)|obs2": "next_observations",
        "acts?|actions?": "actions",
        "rews?|rewards?": "rewards",
        "(is_)?terminals?|terminateds?|terminations?": "terminals",
        r"timeouts?|truncations?|(timelimit\.)?truncateds?": "timeouts",
        "dones?": "dones",
        "action_?masks?": MASKS[0],
        "next_?action_?masks?": MASKS[1],
    },
    {"states?": "observations", "(next|new)_?states?": "next_observations"},
)
"""Patterns of the keys that stand for each array. Those of an earlier table win over those of a later."""
_DEEPEST = 32
_UNREADABLE = (
    *(OSError, ValueError, KeyError, IndexError, TypeError, EOFError, ImportError, MemoryError),
    *(AssertionError, AttributeError, RuntimeError, zipfile.BadZipFile, zlib.error),
)


def name_of(source: Any) -> str:
    """What stands for a dataset in a config: an absolute path, or the id of a local Minari dataset."""
    if not isinstance(source, (str, os.PathLike)):
        return NOT_IMPORTABLE
    path = Path(source).expanduser()
    return str(path.absolute()) if path.exists() else os.fspath(source)


def read(source: Any) -> Columns:
    """`source` is a path, an id, a mapping of arrays, or a `MinariDataset`.

    Nothing is unpickled, and nothing that a file names is imported or called.
    """
    if isinstance(source, Mapping):
        return _from_mapping(source, "The dataset")
    if hasattr(source, "iterate_episodes"):
        return _from_minari(source, "The dataset", (source.observation_space, source.action_space))
    if not isinstance(source, (str, os.PathLike)):
        raise InputError(
            f"dataset is a path, a mapping of arrays or a MinariDataset, not a {type(source).__name__}. "
            "A DataFrame becomes a mapping by dict(frame)."
        )
    if source == NOT_IMPORTABLE:
        raise InputError("This run's dataset was in memory. In Python, pass it again as dataset=.")
    path = Path(source).expanduser()
    with _failures_named(path):
        if path.is_file() and path.name != MINARI_FILE:
            with _opened(path) as arrays:
                return _from_mapping(arrays, str(path))
        return _from_minari_folder(_minari_folder(path), str(path))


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
    except _UNREADABLE as error:
        raise InputError(f"Cannot read the dataset {path}: {str(error) or type(error).__name__}") from error


def _opened(path: Path) -> Any:
    """By its content, whatever its name."""
    with path.open("rb") as file:
        if file.read(2) == b"PK":
            return np.load(path)
        # HDF5 begins at 0, or after a user block of 512 bytes, 1024, and so on.
        for start in (0, *(2**power for power in range(9, path.stat().st_size.bit_length()))):
            file.seek(start)
            if file.read(4) == b"\x89HDF":
                return imported("h5py").File(path, "r")
    raise InputError(
        f"{path} is no .npz or HDF5 file. A pickle is never opened, since it can run code: "
        "load it yourself, and pass the arrays as a mapping."
    )


def _check_hdf5(part: Any, file: Any, name: str) -> None:
    """Refuse a group that holds itself or another twice, and arrays whose values lie in other files."""
    waiting, seen = [part], set()
    while waiting:
        if hasattr(part := waiting.pop(), "keys"):
            if part in seen:
                raise InputError(f"{name}: the group {part.name} is reached twice. Remove the link to it.")
            seen.add(part)
            waiting += [part[key] for key in part]
        elif part.id.fileno != file.id.fileno or part.external or part.is_virtual:
            raise InputError(
                f"{name}: {part.name} lies in another file, which is not read. Copy it into this one, or "
                "open the file with h5py and pass a dict of its arrays."
            )


def _meanings(keys: list[str], name: str) -> dict[str, tuple[str, int]]:
    """By stored key, the array that it stands for, and the number of its table in `_SPELLINGS`."""
    found: dict[str, tuple[str, int]] = {}
    for rank, table in enumerate(_SPELLINGS):
        earlier = {meant for meant, _ in found.values()}
        for key in keys:
            text = re.sub("[ -]", "_", key.strip().lower()) if rank else key
            meant = next((meant for pattern, meant in table.items() if re.fullmatch(pattern, text)), None)
            if meant and meant not in earlier:
                if twice := [other for other, (same, _) in found.items() if same == meant]:
                    raise InputError(f"{name}: {key} stands for {meant}, and so does {twice[0]}. Keep one.")
                found[key] = meant, rank
    if any(re.fullmatch("states?", key) and key not in found for key in keys):  # They are a simulator's.
        return {key: pair for key, pair in found.items() if pair[1] < len(_SPELLINGS) - 1}
    return found


def _from_mapping(mapping: Mapping[Any, Any], name: str) -> Columns:
    """A key such as `observations/camera` is a part of a Dict."""

    def arrays(holder: Any, key: Any, path: str) -> nests.Nest:
        if path.count("/") > _DEEPEST:
            raise InputError(f"{name}: {path[:99]} is nested more than {_DEEPEST} deep, or holds itself.")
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

    paths = {key: str(key).split("/") for key in mapping}
    meanings = _meanings(list(dict.fromkeys(first for first, *_ in paths.values())), name)
    found: dict[str, Any] = {}
    for key, (first, *rest) in paths.items():
        if first in meanings:
            if hasattr(mapping, "userblock_size"):  # An HDF5 file.
                _check_hdf5(mapping[key], mapping, name)
            *branches, leaf = meanings[first][0], *rest
            holder = found
            for branch in branches:
                holder = holder.setdefault(branch, {})
            if leaf in holder:
                raise InputError(f"{name}: {key} stands for {leaf}, which it has already. Keep one of them.")
            holder[leaf] = arrays(mapping, key, str(key))
    renamed = tuple(meant for meant, rank in meanings.values() if rank)
    return Columns(name, found, tuple(map(str, mapping)), renamed=renamed)


def _array(part: Any) -> np.ndarray:
    """Cells that hold arrays are stacked. What is masked or None becomes NaN, whose row is named later."""
    if np.ma.is_masked(part):
        return part.astype(float).filled(np.nan)
    if (array := np.asarray(part)).dtype == object:
        array = np.array(array.tolist())
    with contextlib.suppress(TypeError, ValueError):
        return array.astype(float) if array.dtype == object else array
    return array


def _minari_folder(path: Path) -> Path:
    """The one that holds the metadata."""
    if not (path.exists() or path.suffix or path.is_absolute()):
        with contextlib.suppress(ImportError):
            stored = importlib.import_module("minari.storage").get_dataset_path(path.as_posix())
            path = stored if stored.exists() else path
    if not path.exists():
        raise InputError(
            f"There is no dataset {path}: no such file or folder, and no local Minari dataset. "
            "If it has moved, give its place as --dataset."
        )
    for folder in (path.parent,) if path.is_file() else (path / "data", path):
        if (folder / MINARI_METADATA).is_file():
            return folder
    raise InputError(f"{path} is no Minari dataset: it has no data/{MINARI_METADATA}.")


def _from_minari_folder(folder: Path, name: str) -> Columns:
    """Minari itself would get a missing space by making the environment that the metadata name."""
    minari, metadata = imported("minari"), json.loads((folder / MINARI_METADATA).read_text())
    both, storage = None, folder
    if all(described := [metadata.get(key) for key in ("observation_space", "action_space")]):
        both = tuple(map(spaces.from_json, metadata.get(EXACT_SPACES, ())))
        both = both or tuple(map(imported("minari.serialization").deserialize_space, described))
    if metadata["data_format"] == "hdf5":
        with imported("h5py").File(folder / MINARI_FILE, "r") as file:
            _check_hdf5(file, file, name)
            if not (both and metadata.get("jpeg_encoding", True)):  # Minari 0.5 takes all images for JPEGs.
                forms = (_form(file["episode_0"][key]) for key in ("observations", "actions"))
                storage = imported("minari.dataset._storages.hdf5_storage").HDF5Storage(folder, *forms)
    elif not both:
        raise InputError(f"{name}: its metadata lack a space. Add observation_space and action_space there.")
    return _from_minari(minari.MinariDataset(storage), name, both)


def _form(part: Any) -> Any:
    """A space that is nested like an HDF5 group, by which Minari reads its arrays as they are."""
    if not isinstance(part, Mapping):
        return Text(1) if imported("h5py").check_string_dtype(part.dtype) else Discrete(1)
    if "_index_0" in part:
        return Tuple([_form(part[f"_index_{i}"]) for i in range(len(part))])
    return Dict({key: _form(one) for key, one in part.items()})


def _from_minari(dataset: Any, name: str, both: Any) -> Columns:
    """End to end. Each episode's last observation has a row of its own, which holds no step."""
    spaces.check_supported(dataset.action_space, "action")
    size = dataset.total_steps + dataset.total_episodes
    filler, start, has_masks = np.zeros(size, bool), 0, True
    whole: dict[str, np.ndarray] = {}
    for episode in dataset.iterate_episodes():
        own = {key: getattr(episode, key) for key in ("observations", "actions", "rewards")}
        own = _without_text(own) | {"terminals": episode.terminations}
        if (end := start + len(episode.rewards)) >= size:
            raise InputError(f"{name} has more steps than its total_steps of {dataset.total_steps:,}.")
        infos = episode.infos or {}
        masks = infos.get(spaces.MASK_KEY, infos.get(MASKS[0]))
        has_masks &= {np.shape(part)[:1] for part in nests.leaves(masks)} == {(end + 1 - start,)}
        own |= {MASKS[0]: masks} if has_masks else {}
        for path, part in nests.named_leaves(own, "").items():
            expected = end - start + path.startswith(("/observations", f"/{MASKS[0]}"))
            array = whole[path] if start else np.zeros((size, *part.shape[1:]), part.dtype)
            if part.shape != (shape := (expected, *array.shape[1:])):
                raise InputError(
                    f"{name}: {path[1:]} has shape {part.shape} in episode {episode.id}, not {shape}."
                )
            # Each episode has dtypes of its own: one that pays only 0 may have integers.
            whole[path] = array = array.astype(np.promote_types(array.dtype, part.dtype), copy=False)
            array[start : start + expected] = part
            if path.startswith("/actions"):
                array[end] = array[end - 1]
        filler[end], start = True, end + 1
    if not start:
        raise InputError(f"{name} has no episodes.")
    arrays = nests.refill(own, (whole[path][:start] for path in nests.named_leaves(own, "")))
    return Columns(name, arrays | {"timeouts": filler[:start]}, tuple(arrays), both, filler[:start])


def _without_text(nest: nests.Nest) -> nests.Nest:
    if not isinstance(nest, dict):
        return nest
    return {key: _without_text(part) for key, part in nest.items() if not isinstance(part, list)}
