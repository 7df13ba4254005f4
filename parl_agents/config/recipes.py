"""Recipes: for each algorithm one YAML file of tuned settings, in sections by kind of environment."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parl_agents._references import reference_to, resolve, resolved
from parl_agents.config import config_file
from parl_agents.errors import InputError, unknown
from parl_agents.settings.base import Settings
from parl_agents.settings.groups import ActorSettings, AgentSettings, EnvSettings, RunSettings, TeamSettings
from parl_agents.settings.models import NetworkSettings

_FOLDER = Path(__file__).parent.parent / "recipes"
_SHARED, _ON_POLICY = "_shared", "_on_policy"


@dataclass(frozen=True)
class Recipe:
    """An algorithm's tuned settings, and what has to be known of it before its class is imported."""

    name: str
    """As in a config: `ppo`, or `module:Class` for a user's algorithm."""
    source: Any
    """The algorithm's class, or its `module:name` if importing it can wait."""
    settings_class: Any
    model_settings: type[NetworkSettings] | None
    """None if the algorithm's `model_class` is not a built-in one."""
    sections: dict[str, dict[str, Any]]
    search: dict[str, Any]
    """The default space of `tune`."""
    family: Any
    """The `Family` of the algorithm."""
    ancestor: str | None
    """The built-in algorithm that it is or derives from, whose presets it has."""
    own: frozenset[str] = frozenset()
    """The settings to which a user's class gives defaults. Those win over recipes and presets."""

    @property
    def groups(self) -> dict[str, type[Settings]]:
        """The classes of a run's settings, by the field of `Config` that holds each."""
        return {
            "run": RunSettings,
            "actors": ActorSettings,
            "learner": self.settings_class,
            "network": self.model_settings or NetworkSettings,
            "agent": AgentSettings,
            "environment": EnvSettings,
            "team": TeamSettings,
        }

    @functools.cached_property
    def setting_names(self) -> list[str]:
        """The names of all settings that a run of this algorithm has."""
        return [key for group in self.groups.values() for key in group.model_fields]

    @property
    def algorithm(self) -> Any:
        """The algorithm's class. Importing it loads Paddle."""
        return resolved(self.source)

    def settings_for(self, kinds: Sequence[str]) -> dict[str, Any]:
        """Merge the sections with these names, later ones over earlier ones."""
        return {key: value for kind in kinds for key, value in self.sections.get(kind, {}).items()}

    def section_names(self, kinds: Sequence[str], given: Mapping[str, Any], has_own_model: bool) -> list[str]:
        """Return the sections of a run on an environment of these kinds, in the order in which they apply."""
        memory = given.get("memory", "none")
        pairs = [f"{kind}+{name}" for kind in kinds for name in ("memory", memory)]
        with_memory = ["memory", *pairs] if memory and memory != "none" else []
        default = getattr(self.settings_class.model_fields.get("optimizer"), "default", None)
        optimizer = {**self.settings_for(kinds), **given}.get("optimizer", default)
        suffixes = ["", f"+{optimizer}", *(["+bonus"] if given.get("intrinsic_reward") else [])]
        first, *others = (kind + suffix for kind in kinds for suffix in suffixes)
        if has_own_model:
            return [first, *others, *with_memory, "own-model"]
        return [first, "built-in-model", *others, *with_memory]


def algorithms() -> list[str]:
    """Return the built-in algorithms' names.

    A file whose name begins with `_` holds what several of them share.
    """
    return sorted(path.stem for path in _FOLDER.glob("[!_]*.yaml"))


def of(algorithm: Any) -> Recipe:
    """Return the recipe for a built-in name, a class, or its `module:Class`."""
    if algorithm is None:
        raise InputError(f"No algorithm was given. Choose from: {', '.join(algorithms())}.")
    if not isinstance(algorithm, str):
        return _of_class(algorithm)
    if ":" in algorithm:
        return _of_class(resolve(algorithm.strip()))
    if (name := algorithm.strip().lower()) == "vdn":
        raise InputError("VDN is qmix with mixer=vdn.")
    if name not in algorithms():
        error = unknown("algorithm", algorithm, algorithms(), most_listed=100)
        raise InputError(f"{error} Or give your own as module:Class.")
    return _built_in(name)


@functools.cache
def _built_in(name: str) -> Recipe:
    read = _read(name)
    settings = resolve(read["settings"])
    return Recipe(
        name,
        read["algorithm"],
        settings,
        settings.model_settings,
        read["sections"],
        read["search"],
        resolve(read["family"])(),
        name,
    )


def _of_class(algorithm: Any) -> Recipe:
    """Return the recipe of its nearest built-in ancestor, or else of its settings', or else of its family."""
    from parl_agents.algorithms.learner import Learner
    from parl_agents.models.built_in import BuiltIn

    if not (isinstance(algorithm, type) and issubclass(algorithm, Learner)):
        raise InputError(
            "An algorithm must be a name such as ppo, or a subclass of OnPolicy, OffPolicy, Offline, Joint "
            f"or Learner, not {algorithm!r}."
        )
    # A recipe that only varies another, as ddpg does, has no class of its own.
    originals = [_built_in(name) for name in algorithms() if "algorithm" in _file(name)]
    ancestors = {one.algorithm: one for one in originals} | {one.settings_class: one for one in originals}
    if algorithm in ancestors:
        return ancestors[algorithm]
    settings, model = algorithm.settings_class, algorithm.model_class
    nearest = next((ancestors[one] for one in (*algorithm.mro(), *settings.mro()) if one in ancestors), None)
    family = resolved(algorithm.family)()
    read = _read(nearest.name if nearest else family.recipe)
    network = model.settings_class if isinstance(model, type) and issubclass(model, BuiltIn) else None
    name = reference_to(algorithm) or f"{algorithm.__module__}:{algorithm.__qualname__}"
    ancestor = nearest.name if nearest and issubclass(algorithm, nearest.algorithm) else None

    built_in = {kind for one in originals for kind in one.settings_class.mro()}
    own = [one for one in settings.mro() if one not in built_in]
    left_out = {key for one in own for key in inspect.get_annotations(one)}  # The user's defaults win.
    if nearest:
        left_out |= nearest.settings_class.model_fields.keys() - settings.model_fields.keys()

    def kept(section: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in section.items() if key not in left_out}

    sections = {kind: kept(section) for kind, section in read["sections"].items()}
    search = kept(read["search"])
    return Recipe(name, algorithm, settings, network, sections, search, family, ancestor, frozenset(left_out))


@functools.cache
def presets() -> dict[str, Any]:
    """Return the presets as their file has them: by name, by algorithm, and by kind of environment."""
    return config_file.read(_FOLDER / "_presets.yaml")


@functools.cache
def _file(name: str) -> dict[str, Any]:
    return {"sections": {}, "search": {}} | config_file.read(_FOLDER / f"{name}.yaml")


def _read(name: str) -> dict[str, Any]:
    """Read a file, merged setting by setting over the one that it `extends`."""
    own = _file(name)
    if name == _SHARED:
        return own
    base = _read(own.get("extends", _ON_POLICY))
    kinds = own["sections"] | base["sections"]
    sections = {kind: base["sections"].get(kind, {}) | own["sections"].get(kind, {}) for kind in kinds}
    return base | own | {"sections": sections, "search": base["search"] | own["search"]}
