"""`init_from`: a new run takes an earlier one's network and normalisers, and the weights that fit."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import safetensors.numpy
from gymnasium.spaces import Box

from parl_agents import _spaces as spaces
from parl_agents.config import presets
from parl_agents.config.config import Config
from parl_agents.config.recipes import Recipe
from parl_agents.envs.spec import EnvironmentSpec
from parl_agents.errors import InputError
from parl_agents.families import cloned
from parl_agents.preprocessors.observations import FLOAT64, with_deviations
from parl_agents.preprocessors.rewards import RETURN, REWARD
from parl_agents.settings.groups import AgentSettings
from parl_agents.settings.models import OF_THE_FRAMES, SETTINGS, check_alike, policy_settings
from parl_agents.storage import checkpoints, migrations
from parl_agents.storage.stored_run import StoredRun

_log = logging.getLogger(__name__)
_Weights = dict[str, np.ndarray]
_OF_REWARDS = re.compile(f"preprocessing/({RETURN}|{REWARD})/")


@dataclass(frozen=True)
class WarmStart:
    """What was found at the path of `init_from`."""

    path: Path
    weights: _Weights
    state: Mapping[str, Any] = field(default_factory=dict)
    """That of the checkpoint, unless the weights came from a bare file."""
    run_settings: Mapping[str, Any] | None = None
    """The settings of the run that the weights lie in, if any."""

    @staticmethod
    def read(path: Path) -> WarmStart:
        """Read a run's folder, a checkpoint's, a safetensors file, or a file of `agent.save`."""
        if not path.exists():
            raise InputError(f"Cannot start from {path} (init_from): there is no such file or folder.")
        run = StoredRun.around(path)
        folder = path.parent if run and path.name == "weights.safetensors" else path
        if folder.is_dir():
            checkpoint = run.checkpoint_in(folder) if run else checkpoints.read_from(folder)
            weights = checkpoint.arrays["weights"]
            if checkpoint.version < checkpoints.FORMAT_VERSION:  # It was copied out of its run.
                weights = migrations.saved_weights(weights, path)
            return WarmStart(path, weights, checkpoint.state, run.settings if run else None)
        from parl_agents.core.weights import read_weights  # It loads Paddle.

        try:
            if path.suffix == ".safetensors":
                return WarmStart(path, safetensors.numpy.load_file(path))
            return WarmStart(path, migrations.saved_weights(read_weights(path), "the file"))
        except (InputError, safetensors.SafetensorError) as error:
            raise InputError(f"Cannot start from {path} (init_from): {error}") from None

    def inherited(self, recipe: Recipe, has_own_model: bool, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings under which the weights are the policy that they were.

        After learning from a dataset, the recipe's section `cloned` comes on top, if the recipe applies.
        """
        stored, is_whole = self._stored_settings()
        kind = None if has_own_model or (is_whole and "hidden_sizes" not in stored) else recipe.model_settings
        defaults = (kind().model_dump() if kind else {}) | AgentSettings.parse({}).model_dump()
        found = policy_settings(defaults) if is_whole else {}
        found |= {key: one for key, one in policy_settings(stored).items() if key in defaults}
        if self.state.get("offline") and kind:
            found |= recipe.family.settings_from_offline(recipe, self.path, stored, self.weights)
        check_alike(found, given, f"{self.path} (init_from)")
        found |= {key: stored[key] for key in OF_THE_FRAMES if stored.get(key)}
        is_cloned = self.state.get("offline") and not presets.replaces_recipe(presets.names(given))
        return found | (recipe.sections.get("cloned", {}) if is_cloned else {})

    def weights_for(self, config: Config, environment: EnvironmentSpec) -> _Weights:
        """Return the weights that carry over: not a frozen agent's, nor another Atari game's statistics."""
        weights = {name: array for name, array in self.weights.items() if not name.startswith("fixed/")}
        if self.state.get("offline"):
            if self.run_settings is None:
                raise InputError(
                    f"Cannot start from {self.path} (init_from): it was learned from a dataset, and only its "
                    "run's folder tells how its spaces fit this environment. Give that folder as init_from."
                )
            if not environment.agents:
                weights = cloned.fitted(weights, self.path, self.state, self.run_settings, environment)
                weights = config.recipe.family.weights_from_offline(config, weights)
        if ((self.run_settings or {}).get("scale_rewards") == "std") != (config.agent.scale_rewards == "std"):
            weights = {name: weights[name] for name in weights if not _OF_REWARDS.search(name)}
        games = {_game((self.run_settings or {}).get("env")), _game(config.env)}
        is_another = len(games) == 2 and None not in games
        return {name: weights[name] for name in weights if not (is_another and _is_normalizer(name))}

    def _stored_settings(self) -> tuple[Mapping[str, Any], bool]:
        """Return what is known of the source's settings, and whether that is all of them."""
        if settings := self.run_settings or self.state.get("policy_settings"):
            return settings, True
        weights = self.weights
        if SETTINGS in weights and (settings := json.loads(weights[SETTINGS].tobytes())):
            return settings, True
        # Bare arrays show which normalisers they had.
        means = [one for name, one in weights.items() if re.search("preprocessing/obs.*/mean$", name)]
        is_frame = [bool(spaces.image_shape(Box(0, 1, one.shape))) for one in means]
        scales = [float(one) for name, one in weights.items() if "preprocessing/observation_scale=" in name]
        shown = {"normalize_observations": not all(is_frame), "observation_scale": next(iter(scales), 1.0)}
        shown["layer_norm"] = any(".norms." in name for name in weights)
        return shown | ({"frame_normalization": "mean"} if any(is_frame) else {}), False


def merged(new: _Weights, given: _Weights, source: Path) -> _Weights:
    """Return `new`, with each array of `given` that has the same name and shape. The log lists the rest."""
    given = {
        name: _for_entities(one, new[name]) if _is_normalizer(name) and name in new else one
        for name, one in with_deviations(given).items()
    }
    misfits = [name for name in new if name in given and given[name].shape != new[name].shape]
    # A normaliser's statistics are of use only together.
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


def _for_entities(statistic: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Return a statistic that all entities of a set share in the shape of `new`, and any other as it is."""
    is_shared = (
        statistic.ndim == 2 and statistic.shape[1:] == new.shape[1:] and (statistic == statistic[0]).all()
    )
    return np.resize(statistic, new.shape) if is_shared else statistic


def _acts(name: str) -> bool:
    """Return whether the policy depends on this array.

    The scale of rewards and the critics of cost limits are learned anew where they are missing.
    """
    return name != SETTINGS and not _OF_REWARDS.search(name) and "limits" not in name.split("/")[:-1]


def _is_normalizer(name: str) -> bool:
    return "preprocessing" in name.split("/")


def _game(env: Any) -> str | None:
    """Return the name of an Atari game, which is the same for all of its ids."""
    spec = gymnasium.registry.get(str(env))
    return spec.kwargs.get("game") if spec and "ale_py" in str(spec.entry_point) else None
