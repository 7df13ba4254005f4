"""Turns what earlier releases stored into what this one stores. The rest of the package knows only that.

Migrations work on what has been read. They never change a stored checkpoint.
"""

from __future__ import annotations

import collections
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from parl_agents._files import write_atomic
from parl_agents.errors import InputError
from parl_agents.settings.models import SETTINGS
from parl_agents.settings.other_names import RETIRED
from parl_agents.storage.checkpoints import FORMAT_VERSION, Checkpoint
from parl_agents.storage.run_folder import RunFolder

_RETIRED_FILE = "retired-settings.json"
_Arrays = dict[str, np.ndarray]

# Configs.


def settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a config file under today's names."""
    flat = {key: value for key, value in stored.items() if key not in RETIRED}
    for key in ("algorithm", "model"):
        if isinstance(flat.get(key), str):  # A built-in class may have moved to another file of its package.
            flat[key] = re.sub(r"^(parl_agents\.(?:algorithms|models))\.[\w.]+:", r"\1:", flat[key])
    return flat


def keep_retired(folder: RunFolder, stored: Mapping[str, Any]) -> None:
    """Save the retired settings of a config that is about to be rewritten. Its checkpoints need them."""
    if retired := {key: stored[key] for key in RETIRED if key in stored}:
        write_atomic(folder.root / _RETIRED_FILE, json.dumps(retired))


def _with_retired(folder: RunFolder, stored: Mapping[str, Any]) -> dict[str, Any]:
    path = folder.root / _RETIRED_FILE
    return (json.loads(path.read_bytes()) if path.exists() else {}) | dict(stored)


def ignored_critic_only(flat: Mapping[str, Any], folder: RunFolder) -> bool:
    """Return whether the run is from a release that ignored `critic_only` beside `central_critic`."""
    if not (flat.get("critic_only") and flat.get("central_critic") and folder.checkpoints.exist()):
        return False
    if "critic_only" in folder.checkpoints.read().state:
        return False
    warnings.warn(
        f"{folder.path} is from a release that ignored critic_only together with central_critic, so its "
        f"actors see {', '.join(flat['critic_only'])}. Train it again to hide that from them.",
        stacklevel=2,
    )
    return True


# Checkpoints, and files of weights.


def checkpoint(old: Checkpoint, folder: RunFolder, stored: Mapping[str, Any]) -> Checkpoint:
    """Return a checkpoint in today's format. `stored` is its run's config, as that stands in the file."""
    if old.version == FORMAT_VERSION:
        return old
    stored = _with_retired(folder, stored)
    state: dict[str, Any] = {"masked_agents": [], "offline": "held_out" in stored} | old.state
    state = {"eval_episodes": stored.get("eval_episodes", 10), "eval_on": ""} | state
    if old.version < 3:  # Only the logs tell how the best checkpoint was chosen.
        evaluated = folder.metrics.exists() and b'"eval_return"' in folder.metrics.read_bytes()
        state.setdefault("best_by", "eval_return" if evaluated else "mean_return")
    state["frozen"] = {name: {"masked_agents": []} | one for name, one in state.get("frozen", {}).items()}
    configs = {f"fixed/{name}/": one["config"] for name, one in state["frozen"].items()}
    arrays = {
        file: _with_new_normalizers(content, stored, configs) if file in ("weights", "optimizer") else content
        for file, content in old.arrays.items()
    }
    return Checkpoint(arrays, state)


def saved_weights(weights: _Arrays, source: object, unit_invariant: bool | None = None) -> _Arrays:
    """Return the weights of a file of `agent.save`, which up to 0.4.0 did not say how it normalised.

    Without `unit_invariant`, refuse such a file if the two ways would give different policies.
    """
    if SETTINGS in weights:
        return weights
    if unit_invariant is not None:
        return _with_new_normalizers(weights, {"unit_invariant": unit_invariant}, {})
    for name, variance in weights.items():
        if re.search("preprocessing/obs.*/variance$", name):
            resolved = (np.finfo(np.float32).eps * weights[name.removesuffix("variance") + "mean"]) ** 2
            if ((variance > resolved) & (variance < 1e-5)).any():
                raise InputError(
                    f"{source} is from an earlier release, and does not say how it scaled observations that "
                    "hardly vary. Use its run's folder. Or convert a file once, with the unit_invariant that "
                    "it had: parl_agents.storage.migrations.upgrade_file(OLD, NEW, unit_invariant)."
                )
    return weights


def upgrade_file(old: str | os.PathLike[str], new: str | os.PathLike[str], unit_invariant: bool) -> None:
    """Write an earlier release's file of `agent.save` anew, given the setting that it was trained with."""
    import paddle

    from parl_agents.core.weights import read_weights

    weights = saved_weights(read_weights(old), old, unit_invariant)
    paddle.save({SETTINGS: np.frombuffer(b"{}", np.uint8)} | weights, os.fspath(new))


def _with_new_normalizers(
    arrays: _Arrays, own: Mapping[str, Any], frozen: Mapping[str, Mapping[str, Any]]
) -> _Arrays:
    """Restate the statistics, so that today's normalisers compute from them what the old ones did.

    `own` is the run's config, and `frozen` has that of each frozen agent under the prefix of its arrays.
    """
    arrays = dict(arrays)
    for found in filter(None, map(re.compile(r"(.*preprocessing/)(obs.*|return)/mean").fullmatch, [*arrays])):
        prefix, path = found.groups()
        names = [f"{prefix}{path}/{field}" for field in ("samples", "mean", "variance")]
        config = next((one for start, one in frozen.items() if prefix.startswith(start)), own)
        if not config.get("unit_invariant"):
            restate = _return_moments if path == "return" else _observation_moments
            arrays.update(zip(names, map(np.array, restate(*(arrays[name] for name in names))), strict=True))
        if path == "return":
            arrays.setdefault(f"{prefix}reward/largest", np.zeros(3))
    return arrays


def _observation_moments(samples: Any, mean: Any, variance: Any) -> tuple[Any, Any, Any]:
    """Observations were divided by √(variance + 1e-8), also where they had never varied."""
    resolved = (2 * np.finfo(np.float32).eps * mean) ** 2
    return np.maximum(samples, 1e-9), mean, np.maximum(variance + 1e-8, resolved)


def _return_moments(samples: Any, mean: Any, variance: Any) -> tuple[Any, Any, Any]:
    """Rewards were divided by the returns' standard deviation. Returns of three times that do the same."""
    unit = max(np.sqrt(variance), np.sqrt(mean**2 + variance) / 10)
    return samples, 3 * unit * bool(samples), 0.0


# Replay files.


def replay_from_format_2(saved: Any) -> Mapping[str, Any]:
    """Return the arrays of a replay file of format 2 or later in the current format.

    Early files lack the buffer's statistics. They also have all masks at full width, which a ring accepts.
    """
    return collections.ChainMap(saved, {"notes": np.zeros(0)})


def replay_from_format_1(saved: Any, number: int, field_count: int) -> tuple[int, Mapping[str, Any]]:
    """Return the run's steps, and the arrays of one buffer of a `replay.npz` in the current format.

    That file has the rings of all buffers, each in the order of its places. After a ring's `field_count`
    fields may come its priorities, which are returned as `priorities`.
    """
    own = _Subfolder(saved, f"{number}/")
    starts = sorted(int(key.removeprefix("0/")) for key in own if key.startswith("0/"))
    size = starts[-1] + len(own[f"0/{starts[-1]}"]) if starts else 0
    end, steps = own["counts"].tolist()
    oldest = end - size
    header = {"oldest": oldest, "start": oldest, "end": end, "steps": steps, "notes": np.zeros(0)}
    header["rows"] = np.roll(np.arange(oldest, end), oldest)
    header["piece"] = starts[1] if len(starts) > 1 else max(1, size)
    if f"{field_count}/0" in own:
        by_place = np.concatenate([own[f"{field_count}/{start}"] for start in starts])
        header["priorities"] = np.roll(by_place, -oldest)
    return int(saved["steps"]), collections.ChainMap(header, own)  # type: ignore[arg-type]


class _Subfolder(Mapping[str, Any]):
    """The arrays of an open `.npz` whose names start with `prefix`. Each is read when it is asked for."""

    def __init__(self, saved: Any, prefix: str) -> None:
        self._saved = saved
        self._names = {name.removeprefix(prefix): name for name in saved if name.startswith(prefix)}

    def __getitem__(self, key: str) -> Any:
        return self._saved[self._names[key]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
