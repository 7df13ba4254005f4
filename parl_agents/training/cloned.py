"""An on-policy run whose `init_from` is a policy that was learned from a dataset."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from parl_agents.config import config_file, recipes
from parl_agents.settings.algorithms import OnPolicySettings

_OF_THE_INPUTS = ("normalize_observations", "unit_invariant", "frame_normalization")


def settings(algorithm: Any, model: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Under the `given` ones: that run's network and normalisers, and the recipe's layer `cloned`."""
    recipe, source = recipes.of(algorithm), given.get("init_from")
    stored = _config_at(Path(str(source)).expanduser()) if source else {}
    if not (stored.get("dataset") and issubclass(recipe.settings_class, OnPolicySettings)):
        return dict(given)
    network = recipe.model_settings.model_fields if recipe.model_settings and model is None else ()
    inherited = {key: stored[key] for key in (*network, *_OF_THE_INPUTS) if key in stored}
    return inherited | recipe.layers.get("cloned", {}) | dict(given)


def _config_at(path: Path) -> dict[str, Any]:
    """Of a run's folder, or of the run that a checkpoint's folder or file lies in."""
    folders = [path, *(one.parent for one in list(path.parents)[:2] if one.name == "checkpoints")]
    found = [config for one in folders if (config := one / "config.yaml").is_file()]
    return config_file.read(found[0], stored=True) if found else {}
