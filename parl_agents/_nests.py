"""Nests: dicts and tuples of arrays or tensors, to any depth. `None` is an empty nest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

Nest = Any
_LISTS = (tuple, list)
_BRANCHES = (dict, *_LISTS)


def map_leaves(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Apply `function` to the leaves of `nest` and to those at the same place in `others`."""
    if not isinstance(nest, _BRANCHES):
        return None if nest is None else function(nest, *others)
    if isinstance(nest, dict):
        if not others:
            return {key: map_leaves(function, part) for key, part in nest.items()}
        return {
            key: map_leaves(function, part, *(other[key] for other in others)) for key, part in nest.items()
        }
    return tuple([map_leaves(function, *parts) for parts in zip(nest, *others, strict=True)])


def leaves(nest: Nest) -> list[Any]:
    """Return the leaves, in order."""
    found: list[Any] = []
    for part in nest.values() if isinstance(nest, dict) else nest if isinstance(nest, _LISTS) else (nest,):
        if isinstance(part, _BRANCHES):
            found += leaves(part)
        elif part is not None:
            found.append(part)
    return found


def refill(form: Nest, new_leaves: Iterable[Any]) -> Nest:
    """Return a nest of this form with other leaves, in order."""
    supply = iter(new_leaves)
    return map_leaves(lambda _: next(supply), form)


def named_leaves(nest: Nest, name: str) -> dict[str, Any]:
    """Return the leaves by their paths, such as `obs/camera/0`, which begin with `name`.

    Where paths are spelt alike, as for the keys 1 and "1", each later one gets another `_` at its end.
    """
    if nest is None:
        return {}
    if not isinstance(nest, (Mapping, tuple, list)):
        return {name: nest}
    parts = nest.items() if isinstance(nest, Mapping) else enumerate(nest)
    named: dict[str, Any] = {}
    for key, part in parts:
        for path, leaf in named_leaves(part, f"{name}/{key}").items():
            while path in named:
                path += "_"
            named[path] = leaf
    return named


def index(nest: Nest, where: Any) -> Nest:
    """Index every leaf alike."""
    if isinstance(nest, np.ndarray):  # The usual case.
        return nest[where]
    return map_leaves(lambda leaf: leaf[where], nest)


def stack(nests: Sequence[Nest]) -> Nest:
    """Join nests of arrays along a new first axis."""
    return map_leaves(lambda *parts: np.array(parts), *nests)


def unstack(nest: Nest) -> list[Nest]:
    """Undo `stack`."""
    if isinstance(nest, np.ndarray):  # The usual case.
        return list(nest)
    return [refill(nest, row) for row in zip(*leaves(nest), strict=True)]


def concatenate(nests: Sequence[Nest], axis: int = 0) -> Nest:
    """Join nests of arrays along an axis that they have."""
    return map_leaves(lambda *parts: np.concatenate(parts, axis), *nests)
