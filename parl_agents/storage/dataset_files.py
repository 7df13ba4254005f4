"""Reads datasets (tables, Minari's, and D4RL's arrays in a file or a mapping), and writes Minari's."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Discrete, Text, Tuple

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents._references import NOT_IMPORTABLE
from parl_agents.data.columns import MASKS, Columns, meanings
from parl_agents.errors import InputError, TrainingError
from parl_agents.settings.groups import RunSettings
from parl_agents.storage import table_steps
from parl_agents.storage.tables import imported, is_table

_MINARI_FILE, _METADATA_FILE = "main_data.hdf5", "metadata.json"
_EXACT_SPACES = "parl_agents_spaces"
"""Under this key a recording's metadata have its spaces with their true keys. Minari's are all text."""
DESCRIPTION = ("columns", "observation_space", "action_space")
"""The settings that describe a dataset."""
_MAX_DEPTH = 32
_UNREADABLE = (
    *(OSError, ValueError, KeyError, IndexError, TypeError, EOFError, ImportError, MemoryError),
    *(AssertionError, AttributeError, RuntimeError, zipfile.BadZipFile, zlib.error),
)
_BYTES_FOR_AN_ARRAY, _BYTES_FOR_A_LINK, _MOST_BYTES_FOR_LINKS = 4096, 128, 256_000
"""These bound what HDF5 adds to a file for an episode, beside its values."""


def name_of(source: Any) -> str:
    """Return what stands for a dataset in a config: an absolute path, or a local Minari dataset's id."""
    if not isinstance(source, (str, os.PathLike)):
        return NOT_IMPORTABLE
    path = Path(source).expanduser()
    return str(path.absolute()) if path.exists() else os.fspath(source)


class Described(NamedTuple):
    """A dataset that has not been read yet, with what the user has said about it."""

    source: Any
    columns: dict[str, Any] | None
    spaces: tuple[Any, Any]


def described(source: Any, settings: Mapping[str, Any]) -> Any:
    """Return `source` as `read` takes it, with those of the `settings` that describe it."""
    given = {key: settings[key] for key in DESCRIPTION if settings.get(key) is not None}
    if source is None or not given:
        return source
    s = RunSettings.parse(given)
    observed, acted = (one and spaces.from_json(one) for one in (s.observation_space, s.action_space))
    return Described(source, s.columns, (observed, acted))


def holds_table(source: Any) -> bool:
    """Tell whether `source` is a data frame, or the path of a CSV or Parquet file."""
    return is_table(Path(source) if isinstance(source, (str, os.PathLike)) else source)


def read(source: Any, roles: Mapping[str, Any] | None = None) -> Columns:
    """Read a path, a local Minari id, a data frame, a mapping of arrays, or a `MinariDataset`.

    `roles` names the columns of a table. Nothing is unpickled, and nothing that a file names is imported.
    """
    if isinstance(source, Described):
        return read(source.source, source.columns)._replace(declared=source.spaces)
    if isinstance(source, Mapping) and roles:
        cells = {str(key): list(x) if np.ndim(x) > 1 else x for key, x in source.items()}
        return table_steps.read(cells, "The dataset", roles)
    if isinstance(source, Mapping):
        return _from_mapping(source, "The dataset")
    if is_table(source) and not isinstance(source, Path):
        return table_steps.read(source, "The dataset", roles or {})
    if hasattr(source, "iterate_episodes"):
        return _from_minari(source, "The dataset", (source.observation_space, source.action_space))
    if not isinstance(source, (str, os.PathLike)):
        raise InputError(
            "dataset is a path, a data frame, a mapping of arrays or a MinariDataset, "
            f"not a {type(source).__name__}."
        )
    if source == NOT_IMPORTABLE:
        raise InputError("This run's dataset was in memory. In Python, pass it again as dataset=.")
    path = Path(source).expanduser()
    try:
        if roles and (path.is_dir() or path.suffix.lower() in (".npz", ".h5", ".hdf5", ".xlsx", ".xls")):
            raise InputError(
                f"columns is for one CSV or Parquet file, or a data frame, and {path} is none. "
                "Save it as one of those, or leave columns out if it holds arrays."
            )
        if path.is_file() and (roles or is_table(path)):
            return table_steps.read(path, str(path), roles or {})
        if path.is_file() and path.name != _MINARI_FILE:
            with _opened(path) as arrays:
                return _from_mapping(arrays, str(path))
        return _from_minari_folder(_minari_folder(path), str(path))
    except InputError:
        raise
    except _UNREADABLE as error:
        raise InputError(f"Cannot read the dataset {path}: {str(error) or type(error).__name__}") from error


def _opened(path: Path) -> Any:
    """Open an .npz or HDF5 file by its content, whatever its name."""
    with path.open("rb") as file:
        if file.read(2) == b"PK":
            return np.load(path)
        # HDF5 begins at 0, or after a user block of 512 bytes, 1024, and so on.
        for start in (0, *(2**power for power in range(9, path.stat().st_size.bit_length()))):
            file.seek(start)
            if file.read(4) == b"\x89HDF":
                return imported("h5py").File(path, "r")
    raise InputError(
        f"{path} is no .npz or HDF5 file. For a table, give columns. A pickle is never opened, since it "
        "can run code: load it yourself, and pass the arrays as a mapping."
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


def _from_mapping(mapping: Mapping[Any, Any], name: str) -> Columns:
    """Read D4RL's arrays. A key such as `observations/camera` is one key of a Dict."""

    def arrays(holder: Any, key: Any, path: str) -> nests.Nest:
        if path.count("/") > _MAX_DEPTH:
            raise InputError(f"{name}: {path[:99]} is nested more than {_MAX_DEPTH} deep, or holds itself.")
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
    known = meanings(list(dict.fromkeys(first for first, *_ in paths.values())), name)
    found: dict[str, Any] = {}
    for key, (first, *rest) in paths.items():
        if first in known:
            if hasattr(mapping, "userblock_size"):  # An HDF5 file.
                _check_hdf5(mapping[key], mapping, name)
            *branches, leaf = known[first][0], *rest
            holder = found
            for branch in branches:
                holder = holder.setdefault(branch, {})
            if leaf in holder:
                raise InputError(f"{name}: {key} stands for {leaf}, which it has already. Keep one of them.")
            holder[leaf] = arrays(mapping, key, str(key))
    renamed = tuple(meant for meant, rank in known.values() if rank)
    return Columns(name, found, tuple(map(str, mapping)), renamed=renamed)


def _array(part: Any) -> np.ndarray:
    """Stack cells that hold arrays. What is masked or None becomes NaN, whose row a check names later."""
    if np.ma.is_masked(part):
        return part.astype(float).filled(np.nan)
    if (array := np.asarray(part)).dtype == object:
        array = np.array(array.tolist())
    with contextlib.suppress(TypeError, ValueError):
        return array.astype(float) if array.dtype == object else array
    return array


def _minari_folder(path: Path) -> Path:
    """Return the folder that holds the metadata of the Minari dataset with this path or id."""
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
        if (folder / _METADATA_FILE).is_file():
            return folder
    raise InputError(f"{path} is no Minari dataset: it has no data/{_METADATA_FILE}.")


def _from_minari_folder(folder: Path, name: str) -> Columns:
    """Read a folder without letting Minari make the environment, as it would for a missing space."""
    minari, metadata = imported("minari"), json.loads((folder / _METADATA_FILE).read_text())
    both, storage = None, folder
    if all(described := [metadata.get(key) for key in ("observation_space", "action_space")]):
        both = tuple(map(spaces.from_json, metadata.get(_EXACT_SPACES, ())))
        both = both or tuple(map(imported("minari.serialization").deserialize_space, described))
    if metadata["data_format"] == "hdf5":
        with imported("h5py").File(folder / _MINARI_FILE, "r") as file:
            _check_hdf5(file, file, name)
            if not (both and metadata.get("jpeg_encoding", True)):  # Minari 0.5 takes all images for JPEGs.
                forms = (_space_like(file["episode_0"][key]) for key in ("observations", "actions"))
                storage = imported("minari.dataset._storages.hdf5_storage").HDF5Storage(folder, *forms)
    elif not both:
        raise InputError(f"{name}: its metadata lack a space. Add observation_space and action_space there.")
    return _from_minari(minari.MinariDataset(storage), name, both)


def _space_like(part: Any) -> Any:
    """Return a space that is nested like an HDF5 group, by which Minari reads its arrays unchanged."""
    if not isinstance(part, Mapping):
        return Text(1) if imported("h5py").check_string_dtype(part.dtype) else Discrete(1)
    if "_index_0" in part:
        return Tuple([_space_like(part[f"_index_{i}"]) for i in range(len(part))])
    return Dict({key: _space_like(one) for key, one in part.items()})


def _from_minari(dataset: Any, name: str, both: Any) -> Columns:
    """Put the episodes end to end. Each one's last observation gets a row that holds no step."""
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


class RecordedEpisode(NamedTuple):
    """An episode of T steps. Its observations and masks have T + 1 rows."""

    observations: Nest
    actions: Nest
    rewards: np.ndarray
    masks: np.ndarray | None
    terminated: bool
    seed: int | None


class Recording:
    """Writes a Minari dataset of `env` in `folder`, whose whole episodes survive a kill or a full disk.

    An HDF5 file is unreadable while it grows, so there are two. Each episode is added to a hidden one,
    which then changes places with the dataset's. That one gets the episode along with the next.
    """

    def __init__(self, folder: Path, env: Any) -> None:
        self._folder, self._metadata = folder / "data", _metadata(folder, env)
        self._hidden, self._spare = (self._folder / f".{name}.partial" for name in (_MINARI_FILE, "spare"))
        self._last: list[tuple[int, RecordedEpisode]] = []
        try:
            self._folder.mkdir(parents=True)
        except OSError as error:
            raise InputError(f"Cannot write {folder}: {error.strerror}.") from error

    def add(self, episode: RecordedEpisode) -> None:
        """Append an episode, and update the totals in the metadata."""
        count, steps = self._metadata["total_episodes"], self._metadata["total_steps"]
        self._last = [*self._last[-1:], (count, episode)]
        try:
            for number, one in self._last:
                _append(self._hidden, number, one)
            self._swap()
            totals = {"total_episodes": count + 1, "total_steps": steps + len(episode.rewards)}
            size = round((self._folder / _MINARI_FILE).stat().st_size / 1e6, 1)
            self._spare.write_text(json.dumps(self._metadata | totals | {"dataset_size": size}))
            self._spare.replace(self._folder / _METADATA_FILE)
        except OSError as error:
            raise TrainingError(
                f"Cannot write in {self._folder}: {error.strerror}. It keeps {count:,} whole episodes."
            ) from error
        self._metadata |= totals

    def close(self) -> None:
        """Remove the hidden files. Without an episode, leave nothing that would block another try."""
        self._hidden.unlink(missing_ok=True)
        self._spare.unlink(missing_ok=True)
        if not (self._folder / _METADATA_FILE).exists():
            (self._folder / _MINARI_FILE).unlink(missing_ok=True)
            self._folder.rmdir()

    def _swap(self) -> None:
        """Swap the two files. Without hard links, the dataset's file is missing for a moment."""
        if has_older := (main := self._folder / _MINARI_FILE).exists():
            try:
                os.link(main, self._spare)
            except OSError:
                main.replace(self._spare)
        self._hidden.replace(main)
        if has_older:
            self._spare.replace(self._hidden)


def _append(path: Path, number: int, episode: RecordedEpisode) -> None:
    """Add an episode to an HDF5 file, in Minari's layout."""
    is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
    arrays = {
        "observations": _as_groups(episode.observations),
        "actions": _as_groups(episode.actions),
        "rewards": episode.rewards,
        "terminations": is_last & episode.terminated,
        "truncations": is_last & (not episode.terminated),
        "infos": {} if episode.masks is None else {spaces.MASK_KEY: episode.masks.astype(np.int8)},
    }
    named = nests.named_leaves(arrays, f"episode_{number}")
    room = sum(array.nbytes + _BYTES_FOR_AN_ARRAY for array in named.values())
    # HDF5 can crash the process when a write fails, so the room is taken first. It gives back the rest.
    with path.open("ab") as file:
        is_new = not file.tell()
        file.write(bytes(room + min(number * _BYTES_FOR_A_LINK, _MOST_BYTES_FOR_LINKS)))
    with imported("h5py").File(path, "w" if is_new else "r+", track_order=True) as file:
        group = file.create_group(f"episode_{number}")
        group.create_group("infos")
        group.attrs.update({"id": number, "total_steps": len(is_last)})
        group.attrs.update({} if episode.seed is None else {"seed": episode.seed})
        file.update(named)


def _as_groups(nest: Nest) -> Nest:
    """Turn tuples into dicts, with Minari's names for their items."""
    if isinstance(nest, tuple):
        nest = {f"_index_{i}": part for i, part in enumerate(nest)}
    return {key: _as_groups(part) for key, part in nest.items()} if isinstance(nest, dict) else nest


def _metadata(folder: Path, env: Any) -> dict[str, Any]:
    """Return the metadata of an empty dataset. Frames are not compressed, so they stay as they were seen."""
    name, both = re.sub(r"[^\w-]", "_", folder.name), (env.observation_space, env.action_space)
    observed, acted = (imported("minari.serialization").serialize_space(_with_text_keys(one)) for one in both)
    metadata = {
        "dataset_id": name if re.search(r"-v\d+$", name) else f"{name}-v0",
        "minari_version": imported("minari").__version__,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": 0,
        "total_steps": 0,
        "observation_space": observed,
        "action_space": acted,
        _EXACT_SPACES: list(map(spaces.to_json, both)),
    }
    if _is_public(env.spec):
        with contextlib.suppress(TypeError, ValueError):  # It holds a class, or arguments that JSON lacks.
            metadata["env_spec"] = env.spec.to_json()
    return metadata


def _is_public(spec: Any) -> bool:
    """Return whether the environment's spec may be stored. A user's arguments to it may be secrets."""
    if spec is None or spec.additional_wrappers:
        return False
    registered = gymnasium.registry.get(spec.id)
    return repr(spec.kwargs) == repr(registered.kwargs if registered else {})


def _with_text_keys(space: Any) -> Any:
    if isinstance(space, Tuple):
        return Tuple(list(map(_with_text_keys, space)))
    if not isinstance(space, Dict):
        return space
    parts = {str(key): _with_text_keys(part) for key, part in space.items()}
    if len(parts) < len(space) or any("/" in key or key in ("", ".") for key in parts):
        raise InputError(
            f"A dataset cannot hold the keys {list(space)}: as text they must differ, and have no slash. "
            "Rename them in a wrapper."
        )
    return Dict(list(parts.items()))
