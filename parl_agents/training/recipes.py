"""Recipes: for each algorithm one YAML file of tuned settings, in layers by kind of environment."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parl_agents._references import resolve
from parl_agents.errors import unknown
from parl_agents.settings.algorithms import LearnerSettings
from parl_agents.training import config_file

_FOLDER = Path(__file__).parent.parent / "recipes"
_SHARED = "_shared"
MEMORY = "memory"
"""The layer of a run whose built-in model has a memory."""
OWN_MODEL = "own-model"
"""The last layer of a run with a user's model."""


@dataclass(frozen=True)
class Recipe:
    algorithm: str
    """`module:name` of the class, which is imported only when it is needed."""
    settings_class: type[LearnerSettings]
    layers: dict[str, dict[str, Any]]
    search: dict[str, Any]
    """The default space of `tune`."""

    def settings_for(self, kinds: Sequence[str]) -> dict[str, Any]:
        """The layers of these kinds, later ones over earlier ones."""
        return {key: value for kind in kinds for key, value in self.layers.get(kind, {}).items()}


def algorithms() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml") if path.stem != _SHARED)


@functools.cache
def of(algorithm: str) -> Recipe:
    if algorithm not in algorithms():
        raise unknown("algorithm", algorithm, algorithms())
    own, shared = (config_file.read(_FOLDER / f"{name}.yaml") for name in (algorithm, _SHARED))
    kinds = own["layers"] | shared["layers"]
    layers = {kind: shared["layers"].get(kind, {}) | own["layers"].get(kind, {}) for kind in kinds}
    return Recipe(
        own["algorithm"], resolve(own["settings"]), layers, shared["search"] | own.get("search", {})
    )
