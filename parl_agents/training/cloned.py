"""Fits a policy that was learned from a dataset to an environment, whose spaces may be wider."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.envs.spec import NO_ENV, EnvironmentSpec
from parl_agents.errors import InputError

_UNSEEN = 5.0
"""By how much the logit of an option that the data lacked begins below the others."""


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
    for i, (old, new) in enumerate(_pairs(acted, environment.action_space)):
        prefix = f"actor.head.parts.{i}."
        head = {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}
        if old == new or old.shape != new.shape:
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


def _in_other_units(head: dict[str, np.ndarray], old: Box, new: Box) -> dict[str, np.ndarray]:
    """A Gaussian's head works in halves of its action range."""
    from parl_agents.models.heads import middle_and_radius  # It loads Paddle.

    (middle, radius), (new_middle, new_radius) = middle_and_radius(old), middle_and_radius(new)
    return {
        "loc.weight": head["loc.weight"] * radius / new_radius,
        "loc.bias": (middle + radius * head["loc.bias"] - new_middle) / new_radius,
        "log_scale": head["log_scale"] + np.log(np.maximum(radius / new_radius, 0.01)),
    }


def _misfit(source: Path, old: Any, new: Any) -> InputError:
    return InputError(
        f"Cannot start from {source} (init_from): it has {old}, and this environment {new}. "
        "Learn from the dataset again, with this environment."
    )
