"""Sets of entities in an observation, and the spaces of a policy for other numbers of them."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.errors import InputError

ALLOWED = f"obs/{spaces.MASK_KEY}"
"""The path of an action mask within the observation."""


def find_sets(space: Any) -> dict[str, str | None]:
    """Map the path of each set, a Box [entities, features], to the path of its mask or to None."""
    fields = nests.named_leaves(spaces.as_nest(space), "obs")
    sets = {
        path: f"{path}_mask" if f"{path}_mask" in fields else None
        for path, field in fields.items()
        if isinstance(field, Box) and len(field.shape) == 2 and not spaces.image_shape(field)
    }
    if not sets:
        raise InputError(
            f"encoder=attention needs entities, a Box of shape (entities, features), and {space} has "
            "none. With several agents, observe_others=true adds them."
        )
    for path, mask in sets.items():
        if mask and fields[mask].shape != (expected := fields[path].shape[:1]):
            raise InputError(f"The mask {mask} has shape {fields[mask].shape}; expected {expected}.")
    return sets


def pointed_set(sets: Mapping[str, Any], key: str) -> str:
    """Return the path of the set that `pointer=key` names. In a team's view, it lies under `own`."""
    for root in ("obs", "obs/own"):
        for path in (f"{root}/{key}", *([root] if key == "obs" else [])):
            if path in sets:
                return path
    names = ", ".join(path.removeprefix("obs/") for path in sets)
    raise InputError(
        f"pointer={key} is not a set that the actor sees. A set is a Box of shape (entities, features), and "
        f"these are: {names}."
    )


@dataclass(frozen=True)
class EntitySets:
    """The sets that a policy attends to. It can act on any number of entities in each.

    `masks` is as `find_sets` gives it, and `pointed` is the path of the set that the action picks from.
    """

    observation_space: Any
    action_space: Any
    masks: Mapping[str, str | None]
    pointed: str | None

    @property
    def growing(self) -> dict[str, str]:
        """Map the path of each field whose first axis grows with a set to the path of that set."""
        paths = {one: path for path, mask in self.masks.items() for one in (path, mask) if one}
        return paths | ({ALLOWED: self.pointed} if self.pointed else {})

    def spaces_for(self, given: Any, batch_axes: int = 1) -> tuple[Any, Any]:
        """Return the policy's two spaces for as many entities as `given` has.

        That is observations, or with no `batch_axes` a nest of spaces. A malformed set keeps its trained
        size, so that the check against these spaces reports it.
        """
        sizes = {}
        for path, part in _fields(spaces.as_nest(self.observation_space), given) if self.masks else ():
            with contextlib.suppress(ValueError):  # Lists may be ragged.
                if path in self.masks and len(shape := np.shape(part)[batch_axes:]) == 2 and shape[0]:
                    sizes[path] = shape[0]
        return self.spaces_with(sizes)

    def spaces_with(self, sizes: Mapping[str, int]) -> tuple[Any, Any]:
        """Return the policy's two spaces for these numbers of entities, by the path of each set."""
        fields = nests.named_leaves(spaces.as_nest(self.observation_space), "obs") if sizes else {}
        added = {path: size - fields[path].shape[0] for path, size in sizes.items()}
        if not any(added.values()):
            return self.observation_space, self.action_space
        by_field = {path: added.get(of_set, 0) for path, of_set in self.growing.items()}
        acted = self.action_space
        if self.pointed:
            acted = Discrete(acted.n + added.get(self.pointed, 0), start=acted.start)
        return _grown(self.observation_space, "obs", by_field), acted

    def among_present(self, obs: Nest, mask: np.ndarray | None) -> np.ndarray | None:
        """Return the action mask for raw observations, in which absent entities are forbidden too."""
        if not (self.pointed and (path := self.masks[self.pointed])):
            return mask
        present = nests.named_leaves(obs, "obs")[path] != 0
        others = np.ones((*present.shape[:-1], self.other_actions), bool)
        allowed = np.concatenate([present, others], -1)
        return allowed if mask is None else allowed & mask

    @property
    def other_actions(self) -> int:
        """The number of the action's values, after those of the entities, that pick none."""
        assert self.pointed
        entities = nests.named_leaves(spaces.as_nest(self.observation_space), "obs")[self.pointed].shape[0]
        return int(self.action_space.n) - entities


def _fields(nest: Nest, given: Any, path: str = "obs") -> list[tuple[str, Any]]:
    """Return the parts of `given` that lie where `nest` has a field, with their paths."""
    if not isinstance(nest, (dict, tuple)):
        return [(path, given)]
    keys = nest if isinstance(nest, dict) else range(len(nest))
    parts = dict(enumerate(given)) if isinstance(given, (tuple, list)) else given
    if not isinstance(parts, Mapping):
        return []
    return [one for key in keys if key in parts for one in _fields(nest[key], parts[key], f"{path}/{key}")]


def _grown(space: Any, path: str, added: Mapping[str, int]) -> Any:
    """Return `space`, with so many more entries along the first axis of each field in `added`."""
    if isinstance(space, Dict):
        return Dict([(key, _grown(part, f"{path}/{key}", added)) for key, part in space.items()])
    if isinstance(space, Tuple):
        return Tuple([_grown(part, f"{path}/{i}", added) for i, part in enumerate(space)])
    if not added.get(path):
        return space
    shape = (space.shape[0] + added[path], *space.shape[1:])
    if isinstance(space, Box):
        return Box(np.resize(space.low, shape), np.resize(space.high, shape), shape, space.dtype.type)
    if isinstance(space, MultiDiscrete):
        return MultiDiscrete(np.resize(space.nvec, shape))
    return MultiBinary(shape[0])
