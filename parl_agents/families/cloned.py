"""Fits a policy that was learned from a dataset to an environment's spaces, and to SAC's model."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.config.config import Config
from parl_agents.config.recipes import Recipe
from parl_agents.envs.spec import NO_ENV, EnvironmentSpec
from parl_agents.errors import InputError
from parl_agents.preprocessors.rewards import RETURN

_UNSEEN = 5.0
"""By how much the logit of an option that the data lacked begins below the others."""
_FIRST_LOG_SCALE = -2.3
"""SAC's first spread, whose entropy is about its usual target. The data's own spread may be far wider."""
_OF_THE_VALUES = ("gamma", "scale_rewards", "clip_rewards")
_SETTLED = 1e15
"""Statistics of this many samples no longer move."""


def fitted(
    learned: Mapping[str, np.ndarray],
    source: Path,
    state: Mapping[str, Any],
    stored: Mapping[str, Any],
    environment: EnvironmentSpec,
) -> dict[str, np.ndarray]:
    """Return the policy in the environment's spaces. `state` is its checkpoint's, `stored` its config."""
    weights = dict(learned)
    observed, acted = (spaces.from_json(state[name]) for name in ("observation_space", "action_space"))
    for old, new in ((observed, environment.observation_space), (acted, environment.action_space)):
        paths, found = list(spaces.layout(old)), list(spaces.layout(new))
        if paths != found and sorted(paths) == sorted(found):
            raise _misfit(source, old, f"{new}, whose keys have another order")
    for old, new in _pairs(observed, environment.observation_space) if stored["env"] == NO_ENV else ():
        if _options(old) != _options(new):
            raise _misfit(source, old, new)
    if (
        isinstance(acted, Box)
        and isinstance(new := environment.action_space, Box)
        and acted.shape == new.shape
    ):
        weights |= _critics_in_other_units(weights, acted, new) if acted != new else {}
    for i, (old, new) in enumerate(_pairs(acted, environment.action_space)):
        prefix = f"actor.head.parts.{i}."
        head = {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}
        if old == new or old.shape != new.shape or stored.get("pointer"):
            continue
        if _options(old) and _options(new) and _options(old) != _options(new):
            if "logits.bias" not in head:
                raise _misfit(source, old, new)
            head = _with_other_options(head, _options(old), _options(new))
        elif isinstance(new, Box) and isinstance(old, Box):
            if stored.get("distribution") != "gaussian":
                raise _misfit(source, old, new)
            head = _in_other_units(head, old, new) if head else {}
        weights |= {prefix + name: array.astype(np.float32) for name, array in head.items()}
    return weights


def has_actor(weights: Mapping[str, np.ndarray]) -> bool:
    """Return whether these weights have the built-in actor of BC and IQL."""
    return any(name.startswith("actor.head.parts.") for name in weights)


def has_critics(weights: Mapping[str, np.ndarray]) -> bool:
    """Return whether these weights have the built-in Q-networks of IQL, or of CQL for a Box."""
    return any(name.startswith(("q_heads.", "critics.")) for name in weights)


def for_sac(learned: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the weights of BC or IQL as `SACModel` has them with `cloned_actor`. V is left out."""
    weights = {}
    for name, array in learned.items():
        if name == "actor.head.parts.0.loc.weight":
            weights["actor.head.weight"] = np.concatenate([array, np.zeros_like(array)], -1)
        elif name == "actor.head.parts.0.loc.bias":
            weights["actor.head.bias"] = np.concatenate([array, np.full_like(array, _FIRST_LOG_SCALE)])
        elif name.startswith("q_encoder."):
            weights |= {f"critics.{i}.{name.removeprefix('q_')}": array for i in range(2)}
        elif not name.startswith(("actor.head.", "critic.", "privileged.")):
            name = re.sub(r"^q_heads\.(\d+)", r"critics.\1.head", name)
            weights[re.sub(r"^trunk\.", "actor.encoder.", name)] = array
    return weights


def settings_for_replay(
    recipe: Recipe, source: Path, stored: Mapping[str, Any], weights: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    """Return the settings under which an off-policy algorithm goes on with an offline one's networks."""
    found = {key: stored[key] for key in _OF_THE_VALUES if key in stored and has_critics(weights)}
    if not has_actor(weights):
        return found
    if "cloned_actor" not in recipe.setting_names:
        raise InputError(
            f"Cannot start from {source} (init_from): the policy of BC and IQL does not fit the model "
            f"of {recipe.name}. Go on with ppo, or with sac for a Box. For dqn, learn with cql."
        )
    if stored.get("distribution") == "beta":
        raise InputError(
            f"Cannot start from {source} (init_from): it has distribution=beta, and {recipe.name} "
            "needs a Gaussian. Go on with ppo, or learn from the dataset again without that setting."
        )
    return found | {"cloned_actor": stored.get("distribution", "gaussian")}


def for_control(weights: dict[str, np.ndarray], config: Config) -> dict[str, np.ndarray]:
    """Return an offline run's weights for SAC or TD3, which then take no random actions at first."""
    weights = for_sac(weights) if getattr(config.network, "cloned_actor", None) else dict(weights)
    weights["exploration/steps"] = np.array(config.learner.learning_starts, np.int64)
    if (samples := f"preprocessing/{RETURN}/samples") in weights:  # The critics' values are in this unit.
        weights[samples] = np.array(_SETTLED)
    return weights


def _pairs(old: Any, new: Any) -> Iterator[tuple[Any, Any]]:
    return zip(nests.leaves(spaces.as_nest(old)), nests.leaves(spaces.as_nest(new)), strict=False)


def _options(space: Any) -> list[range]:
    """Return the values of each discrete action."""
    starts = np.ravel(getattr(space, "start", ()))
    return [range(start, start + n) for start, n in zip(starts, spaces.choices(space), strict=True)]


def _with_other_options(
    head: dict[str, np.ndarray], old: list[range], new: list[range]
) -> dict[str, np.ndarray]:
    """Each value keeps its logit. A new value's is the mean of the others, less a margin."""
    converted = {}
    for name, margin in (("logits.weight", 0.0), ("logits.bias", _UNSEEN)):
        choices = np.split(head[name], np.cumsum(list(map(len, old)))[:-1], -1)
        columns = [
            logits[..., known.index(value)] if value in known else logits.mean(-1) - margin
            for logits, known, values in zip(choices, old, new, strict=True)
            for value in values
        ]
        converted[name] = np.stack(columns, -1)
    return converted


def _change_of_units(old: Box, new: Box) -> tuple[np.ndarray, np.ndarray]:
    """Return the factor and the shift that bring an action from halves of one range to halves of another."""
    from parl_agents.models.heads import middle_and_radius  # It loads Paddle.

    (middle, radius), (new_middle, new_radius) = middle_and_radius(old), middle_and_radius(new)
    return radius / new_radius, (middle - new_middle) / new_radius


def _in_other_units(head: dict[str, np.ndarray], old: Box, new: Box) -> dict[str, np.ndarray]:
    """A Gaussian's head works in halves of its action range."""
    factor, shift = _change_of_units(old, new)
    return {
        "loc.weight": head["loc.weight"] * factor,
        "loc.bias": head["loc.bias"] * factor + shift,
        "log_scale": head["log_scale"] + np.log(np.maximum(factor, 0.01)),
    }


def _critics_in_other_units(weights: dict[str, np.ndarray], old: Box, new: Box) -> dict[str, np.ndarray]:
    """The last inputs of IQL's Q-networks are the action, in halves of its range."""
    factor, shift = _change_of_units(new, old)
    varies = (old.low < old.high).ravel()  # Of an action that was constant, the networks have seen only 0.
    converted = {}
    for name in filter(re.compile(r"q_heads\.\d+\.layers\.0\.weight").fullmatch, weights):
        of_obs, of_action = np.split(weights[name], [-len(factor)])
        of_action, bias = of_action * varies[:, None], name.replace("weight", "bias")
        converted[name] = np.concatenate([of_obs, of_action * factor[:, None]])
        converted[bias] = weights[bias] + shift @ of_action
    return converted


def _misfit(source: Path, old: Any, new: Any) -> InputError:
    return InputError(
        f"Cannot start from {source} (init_from): it has {old}, and this environment {new}. "
        "Learn from the dataset again, with this environment."
    )
