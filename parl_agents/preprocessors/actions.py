"""Converts between an environment's actions and a policy's, which are flat, unbounded and zero-based."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.errors import InputError


def to_env(space: Any, action: nests.Nest) -> nests.Nest:
    """Convert a batch of a policy's actions to elements of `space`, with its shape, bounds and dtype."""

    def convert(part: Any, x: np.ndarray) -> np.ndarray:
        x = x.reshape(len(x), *part.shape)
        if isinstance(part, Box):
            x = (x if part.dtype.kind == "f" else np.rint(x)).clip(part.low, part.high)
        elif spaces.choices(part):
            x = x + part.start
        return x.astype(part.dtype)

    return nests.map_leaves(convert, spaces.as_nest(space), action)


def from_env(space: Any, action: nests.Nest) -> nests.Nest:
    """Convert a batch of elements of `space` to a policy's actions."""

    def convert(part: Any, given: Any) -> np.ndarray:
        x = np.asarray(given)
        if x.shape[1:] != part.shape or x.ndim == 0:
            raise InputError(f"Expected a batch of actions of shape {('batch', *part.shape)}; got {x.shape}.")
        if not (sizes := spaces.choices(part)):
            return x.astype(np.float32).reshape(len(x), -1)
        x = (x - part.start).astype(np.int64).reshape(len(x), -1)
        if ((x < 0) | (x >= sizes)).any():
            raise InputError(f"Some actions are not in {part}. Pass actions as the environment takes them.")
        return x[:, 0].copy() if isinstance(part, Discrete) else x

    return nests.map_leaves(convert, spaces.as_nest(space), action)


def flat_mask(space: Any, mask: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
    """Convert an action mask to booleans [*batch, values].

    It may be flat already, or nested like the space, with a tuple for the entries of a MultiDiscrete.
    Fields that a dict leaves out, or that are None, allow everything.
    """
    options = spaces.options(space)
    nest = spaces.as_nest(space)
    if mask is None:
        return np.ones((*batch, options), bool)
    if isinstance(mask, Mapping) and isinstance(nest, dict) and mask.keys() <= nest.keys():
        parts = [flat_mask(space[key], mask.get(key), batch) for key in nest]
    elif isinstance(mask, tuple) and isinstance(nest, tuple) and len(mask) == len(nest):
        parts = [flat_mask(part, own, batch) for part, own in zip(space, mask, strict=True)]
    else:
        parts = [
            np.asarray(leaf).reshape(*batch, -1)
            for leaf in (nests.leaves(mask) if isinstance(mask, (tuple, dict)) else [mask])
        ]
    flat = spaces.mask_flags(np.concatenate(parts, -1))
    if flat.shape[-1] != options:
        raise InputError(
            f"The action mask has {flat.shape[-1]} entries, but {space} has {options} values to mask. "
            "Give one entry for each value of each Discrete or MultiDiscrete action."
        )
    return flat


def at_random(space: Any, mask: np.ndarray, random: np.random.Generator) -> nests.Nest:
    """Sample a batch of elements of `space`, with discrete values that `mask` [B, values] allows."""
    return with_choices(
        space, nests.stack([space.sample() for _ in mask]), mask * (1 + random.random(mask.shape))
    )


def with_choices(space: Any, action: nests.Nest, preference: np.ndarray) -> nests.Nest:
    """Replace each discrete action in a batch by its value of most `preference` [B, values]."""
    sizes = [size for part in nests.leaves(spaces.as_nest(space)) for size in spaces.choices(part)]
    columns = iter(np.split(preference, np.cumsum(sizes), 1))

    def choose(part: Any, x: np.ndarray) -> np.ndarray:
        if not (count := len(spaces.choices(part))):
            return x
        offsets = np.stack([next(columns).argmax(1) for _ in range(count)], 1).reshape(x.shape)
        return (part.start + offsets).astype(part.dtype)

    return nests.map_leaves(choose, spaces.as_nest(space), action)


def allowed(space: Any, obs: nests.Nest, mask: np.ndarray | None, batch_axes: int = 1) -> np.ndarray:
    """Return what both the mask in a batch of observations and one from `info` allow, [..., values]."""
    own = obs.get(spaces.MASK_KEY) if isinstance(obs, dict) else None
    return flat_mask(space, own, nests.leaves(obs)[0].shape[:batch_axes]) & (True if mask is None else mask)
