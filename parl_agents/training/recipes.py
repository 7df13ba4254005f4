"""Recipes: for each algorithm one YAML file of tuned settings, in layers by kind of environment."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parl_agents._references import resolve
from parl_agents.errors import unknown
from parl_agents.settings.algorithms import AlgorithmSettings
from parl_agents.training import config_file

_FOLDER = Path(__file__).parent.parent / "recipes"
_SHARED, _ON_POLICY = "_shared", "_on_policy"


@dataclass(frozen=True)
class Recipe:
    algorithm: str
    """`module:name` of the class, which is imported only when it is needed."""
    model: str
    """The same, of the built-in model."""
    settings_class: type[AlgorithmSettings]
    layers: dict[str, dict[str, Any]]
    search: dict[str, Any]
    """The default space of `tune`."""

    def settings_for(self, kinds: Sequence[str]) -> dict[str, Any]:
        """The layers of these kinds, later ones over earlier ones."""
        return {key: value for kind in kinds for key, value in self.layers.get(kind, {}).items()}


def layer_names(kinds: Sequence[str], memory: object, has_own_model: bool) -> list[str]:
    """The layers of a run on an environment of these kinds, in the order in which they apply."""
    pairs = [f"{kind}+{name}" for kind in kinds for name in ("memory", memory)]
    with_memory = ["memory", *pairs] if memory else []
    return [*kinds, *with_memory, *(["own-model"] if has_own_model else [])]


def algorithms() -> list[str]:
    """A file whose name begins with `_` is only there to be extended."""
    return sorted(path.stem for path in _FOLDER.glob("[!_]*.yaml"))


@functools.cache
def of(algorithm: str) -> Recipe:
    if algorithm not in algorithms():
        raise unknown("algorithm", algorithm, algorithms())
    read = _read(algorithm)
    return Recipe(read["algorithm"], read["model"], resolve(read["settings"]), read["layers"], read["search"])


def _read(name: str) -> dict[str, Any]:
    """A file over the one that it `extends`, setting by setting."""
    own: dict[str, Any] = {"layers": {}, "search": {}} | config_file.read(_FOLDER / f"{name}.yaml")
    if name == _SHARED:
        return own
    base = _read(own.get("extends", _ON_POLICY))
    kinds = own["layers"] | base["layers"]
    layers = {kind: base["layers"].get(kind, {}) | own["layers"].get(kind, {}) for kind in kinds}
    return base | own | {"layers": layers, "search": base["search"] | own["search"]}
