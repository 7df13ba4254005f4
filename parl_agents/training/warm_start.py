"""`init_from`: a new run takes an earlier one's network and normalisers, and the weights that fit."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import safetensors.numpy
from gymnasium.spaces import Box

from parl_agents import _spaces as spaces
from parl_agents.config import config_file
from parl_agents.config.config import Config
from parl_agents.config.recipes import Recipe
from parl_agents.core.weights import read_weights
from parl_agents.errors import InputError
from parl_agents.preprocessors.observations import FLOAT64
from parl_agents.preprocessors.rewards import RETURN, REWARD
from parl_agents.settings.groups import AgentSettings
from parl_agents.settings.policy import OF_THE_FRAMES, SETTINGS, check_alike, policy_settings
from parl_agents.storage import checkpoints
from parl_agents.storage.run_folder import RunFolder

_log = logging.getLogger(__name__)
_Weights = dict[str, np.ndarray]


def read(path: Path) -> _Weights:
    """`path` is a run's folder, a checkpoint's, a safetensors file, or a file of `agent.save`."""
    if path.is_dir():
        return checkpoints.read_from(path).arrays["weights"]
    if not path.exists():
        raise InputError(f"Cannot start from {path} (init_from): there is no such file or folder.")
    try:
        return safetensors.numpy.load_file(path) if path.suffix == ".safetensors" else read_weights(path)
    except (InputError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot start from {path} (init_from): {error}") from None


def inherited(recipe: Recipe, has_own_model: bool, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings under which the weights of `given["init_from"]` are the policy that they were."""
    source = Path(os.fspath(given["init_from"])).expanduser()
    stored, is_whole = _stored_settings(source)
    kind = None if has_own_model or "hidden_sizes" not in stored else recipe.model_settings
    defaults = (kind().model_dump() if kind else {}) | AgentSettings.parse({}).model_dump()
    found = policy_settings(defaults) if is_whole else {}
    found |= {key: one for key, one in policy_settings(stored).items() if key in defaults}
    check_alike(found, given, f"{source} (init_from)")
    return found | {key: stored[key] for key in OF_THE_FRAMES if stored.get(key)}


def _stored_settings(source: Path) -> tuple[dict[str, Any], bool]:
    """What is known of the source's settings, and whether that is all of them."""
    if folder := run_of(source):
        return config_file.read(folder.config, stored=True), True
    if source.is_dir() and (settings := checkpoints.read_from(source).state.get("policy_settings")):
        return settings, True
    weights = read(source)
    if SETTINGS in weights:
        return json.loads(weights[SETTINGS].tobytes()), True
    # Bare arrays show which normalisers they had.
    means = [one for name, one in weights.items() if re.search("preprocessing/obs.*/mean$", name)]
    is_frame = [bool(spaces.image_shape(Box(0, 1, one.shape))) for one in means]
    scales = [float(one) for name, one in weights.items() if "preprocessing/observation_scale=" in name]
    shown = {"normalize_observations": not all(is_frame), "observation_scale": next(iter(scales), 1.0)}
    return shown | ({"frame_normalization": "mean"} if any(is_frame) else {}), False


def run_of(source: Any) -> RunFolder | None:
    """`source` is a run's folder, or a checkpoint's folder or file within it."""
    path = Path(str(source)).expanduser()
    roots = path, *(one.parent for one in list(path.parents)[:2] if one.name == "checkpoints")
    return next((folder for folder in map(RunFolder, roots) if folder.config.is_file()), None)


def carried_over(weights: _Weights, source: Path, config: Config) -> _Weights:
    """Without the statistics of another Atari game."""
    folder = run_of(source)
    games = {_game(folder and config_file.read(folder.config, stored=True).get("env")), _game(config.env)}
    is_another = len(games) == 2 and None not in games
    return {name: weights[name] for name in weights if not (is_another and _is_normalizer(name))}


def merged(new: _Weights, given: _Weights, source: str) -> _Weights:
    """`new`, with each array of `given` that has the same name and shape. The log lists the rest."""
    misfits = [name for name in new if name in given and given[name].shape != new[name].shape]
    # A normaliser's count, mean and variance are of use only together.
    spoilt = tuple(name.rpartition("/")[0] + "/" for name in misfits if _is_normalizer(name))
    taken = [name for name in new if name in given and name not in misfits and not name.startswith(spoilt)]
    taken += [name for name in given if name.endswith(FLOAT64)]
    lists = {
        "Not loaded": [
            f"{name} has shape {list(given[name].shape)} and needs {list(new[name].shape)}"
            for name in misfits
        ],
        "Not found there, so newly initialised": [name for name in new if name not in given and _acts(name)],
        "Not used by this model": [name for name in given if name not in (*new, *taken) and _acts(name)],
    }
    rest = " ".join(f"{title}: {', '.join(names)}." for title, names in lists.items() if names)
    learned = [name for name in new if not (_is_normalizer(name) or name.startswith("fixed/"))]
    matrices = [name for name in learned if new[name].ndim > 1]
    if not set(matrices or learned) & set(taken):  # A bias that happens to fit makes no start.
        raise InputError(f"Cannot start from {source} (init_from): no layer fits this model. {rest}")
    if rest:
        _log.warning(f"{len(taken)} of {len(new)} arrays come from {source} (init_from). {rest}")
    return new | {name: given[name] for name in taken}


def _acts(name: str) -> bool:
    """Whether the policy depends on this array. The scale of rewards is measured anew where it is missing."""
    return name != SETTINGS and not re.search(f"preprocessing/({RETURN}|{REWARD})/", name)


def _is_normalizer(name: str) -> bool:
    return "preprocessing" in name.split("/")


def _game(env: Any) -> str | None:
    """The same for all of an Atari game's ids."""
    spec = gymnasium.registry.get(str(env))
    return spec.kwargs.get("game") if spec and "ale_py" in str(spec.entry_point) else None
