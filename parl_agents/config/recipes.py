"""Recipes: for each algorithm one YAML file of tuned settings, in layers by kind of environment."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parl_agents._references import resolve
from parl_agents.config import config_file
from parl_agents.errors import InputError, unknown
from parl_agents.settings.algorithms import AlgorithmSettings
from parl_agents.settings.base import Count, Settings
from parl_agents.settings.models import NetworkSettings

_FOLDER = Path(__file__).parent.parent / "recipes"
_SHARED, _ON_POLICY, _OFF_POLICY = "_shared", "_on_policy", "_off_policy"


@dataclass(frozen=True)
class Recipe:
    name: str
    """As in a config: `ppo`, or `module:Class` for a user's algorithm."""
    source: Any
    """The algorithm's class, or its `module:name` if importing it can wait."""
    settings_class: type[AlgorithmSettings]
    model_settings: type[NetworkSettings] | None
    """None if the algorithm's `model_class` is not a built-in one."""
    layers: dict[str, dict[str, Any]]
    search: dict[str, Any]
    """The default space of `tune`."""

    @property
    def algorithm(self) -> Any:
        return resolve(self.source) if isinstance(self.source, str) else self.source

    def settings_for(self, kinds: Sequence[str]) -> dict[str, Any]:
        """The layers of these kinds, later ones over earlier ones."""
        return {key: value for kind in kinds for key, value in self.layers.get(kind, {}).items()}


def layer_names(kinds: Sequence[str], memory: object, has_own_model: bool) -> list[str]:
    """The layers of a run on an environment of these kinds, in the order in which they apply."""
    pairs = [f"{kind}+{name}" for kind in kinds for name in ("memory", memory)]
    with_memory = ["memory", *pairs] if memory else []
    if has_own_model:
        return [*kinds, *with_memory, "own-model"]
    return [kinds[0], "built-in-model", *kinds[1:], *with_memory]


class _Chosen(Settings):
    steps: Count = 1_000_000
    buffer_size: Count = 1_000_000
    scale_rewards: bool = False


def fitted(chosen: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's settings, of which some give way to those that are `given`.

    The random start and the fall of ε give way to a short run, and the start to a small buffer.
    A recipe that scales rewards in the place of clipping them clips them if they are not to be scaled.
    """
    if not chosen.keys() & {"learning_starts", "exploration_steps", "clip_rewards"}:
        return chosen
    s = _Chosen.parse({key: one for key, one in {**chosen, **given}.items() if key in _Chosen.model_fields})
    if "clip_rewards" in chosen and not s.scale_rewards:
        chosen = chosen | {"clip_rewards": True}
    most = {
        "learning_starts": max(1000, min(s.steps // 5, s.buffer_size)),
        "exploration_steps": max(1000, s.steps // 4),
    }
    return chosen | {key: min(chosen[key], most[key]) for key in most if key in chosen}


def algorithms() -> list[str]:
    """A file whose name begins with `_` is only there to be extended."""
    return sorted(path.stem for path in _FOLDER.glob("[!_]*.yaml"))


def of(algorithm: Any) -> Recipe:
    """For a built-in name, a class, or its `module:Class`."""
    if algorithm is None:
        raise InputError(f"No algorithm was given. Choose from: {', '.join(algorithms())}.")
    if not isinstance(algorithm, str):
        return _of_class(algorithm)
    if ":" in algorithm:
        return _of_class(resolve(algorithm.strip()))
    if (name := algorithm.strip().lower()) == "vdn":
        raise InputError("VDN is qmix with mixer=vdn.")
    if name not in algorithms():
        raise InputError(f"{unknown('algorithm', algorithm, algorithms())} One of your own is module:Class.")
    return _built_in(name)


@functools.cache
def _built_in(name: str) -> Recipe:
    read = _read(name)
    settings = resolve(read["settings"])
    return Recipe(name, read["algorithm"], settings, settings.model_settings, read["layers"], read["search"])


def _of_class(algorithm: Any) -> Recipe:
    """The recipe of its nearest built-in ancestor, or else of its settings', or else of its family."""
    from parl_agents.algorithms.learner import Learner
    from parl_agents.algorithms.off_policy import OffPolicy
    from parl_agents.models.built_in import BuiltIn

    if not (isinstance(algorithm, type) and issubclass(algorithm, Learner)):
        raise InputError(
            f"An algorithm is a name such as ppo, or a subclass of OnPolicy or OffPolicy, not {algorithm!r}."
        )
    # A recipe that only varies another, as ddpg does, has no class of its own.
    originals = [_built_in(name) for name in algorithms() if "algorithm" in _file(name)]
    ancestors = {one.algorithm: one for one in originals} | {one.settings_class: one for one in originals}
    if algorithm in ancestors:
        return ancestors[algorithm]
    settings, model = algorithm.settings_class, algorithm.model_class
    nearest = next((ancestors[one] for one in (*algorithm.mro(), *settings.mro()) if one in ancestors), None)
    read = _read(nearest.name if nearest else _OFF_POLICY if issubclass(algorithm, OffPolicy) else _ON_POLICY)
    network = model.settings_class if isinstance(model, type) and issubclass(model, BuiltIn) else None
    recipe = Recipe(f"{algorithm.__module__}:{algorithm.__qualname__}", algorithm, settings, network, {}, {})

    own = [one for one in settings.mro() if not one.__module__.startswith("parl_agents.settings")]
    left_out = {key for one in own for key in inspect.get_annotations(one)}  # The user's defaults win.
    if nearest:
        left_out |= nearest.settings_class.model_fields.keys() - settings.model_fields.keys()

    def kept(layer: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in layer.items() if key not in left_out}

    layers = {kind: kept(layer) for kind, layer in read["layers"].items()}
    return dataclasses.replace(recipe, layers=layers, search=kept(read["search"]))


@functools.cache
def _file(name: str) -> dict[str, Any]:
    return {"layers": {}, "search": {}} | config_file.read(_FOLDER / f"{name}.yaml")


def _read(name: str) -> dict[str, Any]:
    """A file over the one that it `extends`, setting by setting."""
    own = _file(name)
    if name == _SHARED:
        return own
    base = _read(own.get("extends", _ON_POLICY))
    kinds = own["layers"] | base["layers"]
    layers = {kind: base["layers"].get(kind, {}) | own["layers"].get(kind, {}) for kind in kinds}
    return base | own | {"layers": layers, "search": base["search"] | own["search"]}
