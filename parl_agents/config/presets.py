"""Presets: published configurations, which replace a recipe, and evaluation protocols, which go on top."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from parl_agents.config import recipes
from parl_agents.config.recipes import Recipe
from parl_agents.errors import InputError
from parl_agents.settings.groups import RunSettings

_ANY = "any"
_TASKS = {
    "pixels": "Atari and other images",
    "continuous": "MuJoCo and other continuous actions without images",
    "discrete": "discrete actions without images",
}
"""A run takes the section of the first of these kinds that its environment is of."""


def names(settings: Mapping[str, Any]) -> list[str]:
    """Return the presets that the user's settings ask for, in the order in which they apply."""
    preset = RunSettings.parse({"preset": settings.get("preset")}).preset
    return preset.split(",") if preset else []


def replaces_recipe(chosen: Sequence[str]) -> bool:
    """Return whether one of these presets is a whole configuration, rather than a protocol."""
    return any(map(_algorithms, chosen))


def check(chosen: Sequence[str], recipe: Recipe) -> None:
    """Refuse two configurations at once, and one that has nothing for this algorithm."""
    whole = [name for name in chosen if _algorithms(name)]
    if len(whole) > 1:
        raise InputError(f"The presets {' and '.join(whole)} are each a whole configuration. Choose one.")
    if whole and recipe.ancestor not in _algorithms(whole[0]):
        raise InputError(f"The preset {whole[0]} has no settings for {recipe.name}. {_offer()}")


def settings_for(
    chosen: Sequence[str], recipe: Recipe, kinds: Sequence[str], has_own_model: bool
) -> dict[str, Any]:
    """Return what the presets set for this algorithm, on an environment of these kinds."""
    task = next((kind for kind in _TASKS if kind in kinds), "discrete")
    sections = [task, *(["atari"] if "atari" in kinds else [])]
    found: dict[str, Any] = {}
    for name in chosen:
        shared, own = (recipes.presets()[name].get(key, {}) for key in (_ANY, recipe.ancestor))
        if own and task not in own:
            raise InputError(
                f"The preset {name} has no settings for {recipe.name} on this environment. {_offer()}"
            )
        if not own and "atari" not in kinds:
            raise InputError(
                f"The preset {name} is a protocol for Atari games with raw screens, such as ALE/Pong-v5, "
                "and this environment is not one. Leave it out."
            )
        for kind in sections:
            found |= shared.get(kind, {}) | own.get(kind, {})
    if has_own_model and replaces_recipe(chosen):  # A user's model gets the same frames as without a preset.
        found = {key: one for key, one in found.items() if key not in recipe.groups["network"].model_fields}
        found |= recipe.sections.get("own-model", {})
    return {key: one for key, one in found.items() if key in recipe.setting_names and key not in recipe.own}


def _algorithms(name: str) -> list[str]:
    return [key for key in recipes.presets()[name] if key != _ANY]


def _offer() -> str:
    """Say which configurations there are, for a message."""
    lines = [
        f"{name} on {tasks}: {', '.join(able)}."
        for name, preset in recipes.presets().items()
        for kind, tasks in _TASKS.items()
        if (able := [algorithm for algorithm in _algorithms(name) if kind in preset[algorithm]])
    ]
    return "\n  ".join(
        ["Leave it out, or choose one of these, which also apply to subclasses of the algorithms:", *lines]
    )
