"""Takes a graph's arguments and results apart, and puts them together. Each keeps its own class."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from paddle import Tensor

ARRAYS = (Tensor, np.ndarray)


def flatten(branch: Any, leaves: list[Any], form: list[Any]) -> None:
    """Collect the arrays, in the order of `builder`, and all else that a graph depends on."""
    if isinstance(branch, (tuple, list)):
        form.append(len(branch))
    else:
        form += (named := branch if isinstance(branch, dict) else vars(branch))
        branch = named.values()
    for part in branch:
        if isinstance(part, ARRAYS):
            leaves.append(part)
            form += type(part), part.dtype, part.shape
        elif part is None or isinstance(part, (int, float, str)):
            form.append(part)
        elif isinstance(part, (dict, tuple, list)) or dataclasses.is_dataclass(part):
            flatten(part, leaves, form)
        else:
            form.append(object())  # Equal to nothing, since it may hold anything.


def builder(tree: Any, kind: Any, leaves: list[Any]) -> Callable[[Sequence[Any]], Any]:
    """Collect the leaves of one kind. Gives what makes this tree with others in their places."""
    if isinstance(tree, kind):
        leaves.append(tree)
        return operator.itemgetter(len(leaves) - 1)
    if isinstance(tree, (tuple, list)):
        make, parts = getattr(tree, "_make", tuple), [builder(part, kind, leaves) for part in tree]
        return lambda new: make([part(new) for part in parts])
    if isinstance(tree, dict):
        named = [(key, builder(part, kind, leaves)) for key, part in tree.items()]
        return lambda new: {key: part(new) for key, part in named}
    if dataclasses.is_dataclass(tree):
        record: Any = type(tree)
        fields = builder(vars(tree), kind, leaves)
        return lambda new: record(**fields(new))
    return lambda new: tree
