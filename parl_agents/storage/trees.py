"""Dicts and lists of arrays and plain values, as JSON beside named arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

_ARRAY = "$array"


def split(tree: Any, arrays: dict[str, np.ndarray]) -> Any:
    """JSON in which each array, now in `arrays`, is named. A function stands for what it gives."""
    if callable(tree):
        return split(tree(), arrays)
    if isinstance(tree, (np.ndarray, np.generic)):
        arrays[name := str(len(arrays))] = np.array(tree, order="C")
        return {_ARRAY: name}
    if isinstance(tree, Mapping):
        return {key: split(part, arrays) for key, part in tree.items()}
    return [split(part, arrays) for part in tree] if isinstance(tree, (list, tuple)) else tree


def join(tree: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(tree, dict):
        return (
            arrays[tree[_ARRAY]]
            if _ARRAY in tree
            else {key: join(part, arrays) for key, part in tree.items()}
        )
    return [join(part, arrays) for part in tree] if isinstance(tree, list) else tree
