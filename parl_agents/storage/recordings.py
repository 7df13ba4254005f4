"""Writes a Minari dataset so that a kill or a full disk leaves every whole episode readable."""

from __future__ import annotations

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Tuple

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.errors import InputError, TrainingError
from parl_agents.storage.dataset_files import EXACT_SPACES, MINARI_FILE, MINARI_METADATA, imported

_BYTES_FOR_AN_ARRAY, _BYTES_FOR_A_LINK, _MOST_BYTES_FOR_LINKS = 4096, 128, 256_000
"""Upper bounds of what HDF5 adds to a file for an episode, beside its values."""


class RecordedEpisode(NamedTuple):
    """T steps. Observations and masks have T + 1 rows."""

    observations: Nest
    actions: Nest
    rewards: np.ndarray
    masks: np.ndarray | None
    terminated: bool
    seed: int | None


class Recording:
    """An HDF5 file is unreadable while it grows, so there are two.

    Each episode is added to a hidden one, which then changes places with the dataset's. That one gets it
    along with the next episode.
    """

    def __init__(self, folder: Path, env: Any) -> None:
        self._folder, self._metadata = folder / "data", _metadata(folder, env)
        self._hidden, self._spare = (self._folder / f".{name}.partial" for name in (MINARI_FILE, "spare"))
        self._last: list[tuple[int, RecordedEpisode]] = []
        try:
            self._folder.mkdir(parents=True)
        except OSError as error:
            raise InputError(f"Cannot write {folder}: {error.strerror}.") from error

    def add(self, episode: RecordedEpisode) -> None:
        count, steps = self._metadata["total_episodes"], self._metadata["total_steps"]
        self._last = [*self._last[-1:], (count, episode)]
        try:
            for number, one in self._last:
                _append(self._hidden, number, one)
            self._swap()
            totals = {"total_episodes": count + 1, "total_steps": steps + len(episode.rewards)}
            size = round((self._folder / MINARI_FILE).stat().st_size / 1e6, 1)
            self._spare.write_text(json.dumps(self._metadata | totals | {"dataset_size": size}))
            self._spare.replace(self._folder / MINARI_METADATA)
        except OSError as error:
            raise TrainingError(
                f"Cannot write in {self._folder}: {error.strerror}. It keeps {count:,} whole episodes."
            ) from error
        self._metadata |= totals

    def close(self) -> None:
        """Without an episode it leaves nothing that would stand in the way of another try."""
        self._hidden.unlink(missing_ok=True)
        self._spare.unlink(missing_ok=True)
        if not (self._folder / MINARI_METADATA).exists():
            (self._folder / MINARI_FILE).unlink(missing_ok=True)
            self._folder.rmdir()

    def _swap(self) -> None:
        """A hard link keeps the older file. Where there is none, it is moved, and is missing for a moment."""
        if has_older := (main := self._folder / MINARI_FILE).exists():
            try:
                os.link(main, self._spare)
            except OSError:
                main.replace(self._spare)
        self._hidden.replace(main)
        if has_older:
            self._spare.replace(self._hidden)


def _append(path: Path, number: int, episode: RecordedEpisode) -> None:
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
    """With Minari's names for the parts of a tuple."""
    if isinstance(nest, tuple):
        nest = {f"_index_{i}": part for i, part in enumerate(nest)}
    return {key: _as_groups(part) for key, part in nest.items()} if isinstance(nest, dict) else nest


def _metadata(folder: Path, env: Any) -> dict[str, Any]:
    """Frames are not compressed, so that they stay as the policy saw them."""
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
        EXACT_SPACES: list(map(spaces.to_json, both)),
    }
    if _is_public(env.spec):
        with contextlib.suppress(TypeError, ValueError):  # It holds a class, or arguments that JSON lacks.
            metadata["env_spec"] = env.spec.to_json()
    return metadata


def _is_public(spec: Any) -> bool:
    """Whether Minari may learn how to make the environment again. A user's arguments may be secrets."""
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
