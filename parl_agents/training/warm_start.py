"""`init_from`: a new run takes those weights of an earlier one that fit its model."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import safetensors.numpy

from parl_agents.config import config_file
from parl_agents.config.config import Config
from parl_agents.errors import InputError
from parl_agents.storage import checkpoints
from parl_agents.storage.run_folder import RunFolder

_log = logging.getLogger(__name__)
_Weights = dict[str, np.ndarray]


def read(path: Path) -> _Weights:
    """`path` is a run's folder, a checkpoint's, a safetensors file, or a file of `agent.save`."""
    if path.is_dir():
        return checkpoints.read_weights(path)
    if not path.exists():
        raise InputError(f"Cannot start from {path} (init_from): there is no such file or folder.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.numpy.load_file(path)
        import paddle

        found = paddle.load(str(path), return_numpy=True)
    except Exception as error:  # Unpickling can fail in any way.
        raise InputError(f"Cannot start from {path} (init_from): it is no file of weights.") from error
    if not (isinstance(found, Mapping) and all(isinstance(one, np.ndarray) for one in found.values())):
        raise InputError(f"Cannot start from {path} (init_from): it holds other things than arrays by name.")
    return dict(found)


def run_of(source: Any) -> RunFolder | None:
    """`source` is a run's folder, or a checkpoint's folder or file within it."""
    path = Path(str(source)).expanduser()
    roots = path, *(one.parent for one in list(path.parents)[:2] if one.name == "checkpoints")
    return next((folder for folder in map(RunFolder, roots) if folder.config.is_file()), None)


def carried_over(weights: _Weights, source: Path, config: Config) -> _Weights:
    """Without the statistics of another game. A warning names inputs that are scaled otherwise than there."""
    if not (folder := run_of(source)):
        return weights
    stored, ours = config_file.read(folder.config, stored=True), config.agent
    games = {_game(stored.get("env")), _game(config.env)}
    if len(games) == 2 and None not in games:
        weights = {name: array for name, array in weights.items() if not _is_normalizer(name)}
    for key in ["frame_normalization"] + ["observation_scale"] * ours.normalize_observations:
        if (old := stored.get(key, type(ours).model_fields[key].default)) != getattr(ours, key):
            _log.warning(
                f"{source} (init_from) learned with {key}={old}, and this run has {getattr(ours, key)}, "
                f"so the policy may act otherwise. Set {key}={old} to keep it."
            )
    return weights


def merged(new: _Weights, given: _Weights, source: str) -> _Weights:
    """`new`, with each array of `given` that has the same name and shape. A warning lists the rest."""
    misfits = [name for name in new if name in given and given[name].shape != new[name].shape]
    # A normaliser's count, mean and variance are of use only together.
    spoilt = tuple(name.rpartition("/")[0] + "/" for name in misfits if _is_normalizer(name))
    taken = [name for name in new if name in given and name not in misfits and not name.startswith(spoilt)]
    lists = {  # A missing scale of rewards is no loss: it is measured anew.
        "Not loaded": [
            f"{name} has shape {list(given[name].shape)} and needs {list(new[name].shape)}"
            for name in misfits
        ],
        "Not found there, so newly initialised": [
            name for name in new if name not in given and "preprocessing/return/" not in name
        ],
        "Not used by this model": [name for name in given if name not in new],
    }
    rest = " ".join(f"{title}: {', '.join(names)}." for title, names in lists.items() if names)
    learned = [name for name in new if not (_is_normalizer(name) or name.startswith("fixed/"))]
    matrices = [name for name in learned if new[name].ndim > 1]
    if not set(matrices or learned) & set(taken):  # A bias that happens to fit makes no start.
        raise InputError(f"Cannot start from {source} (init_from): no layer fits this model. {rest}")
    if rest:
        _log.warning(f"{len(taken)} of {len(new)} arrays come from {source} (init_from). {rest}")
    return new | {name: given[name] for name in taken}


def _is_normalizer(name: str) -> bool:
    return "preprocessing" in name.split("/")


def _game(env: Any) -> str | None:
    """The same for all of an Atari game's ids."""
    spec = gymnasium.registry.get(str(env))
    return spec.kwargs.get("game") if spec and "ale_py" in str(spec.entry_point) else None
