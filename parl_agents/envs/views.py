"""What an agent among several is shown beyond its own observation: the global state, and the others."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.errors import InputError
from parl_agents.settings.groups import EnvSettings

OWN, OTHERS, OTHERS_MASK = "own", "others", "others_mask"
STATE, ALL_OBSERVATIONS = "global_state", "all_observations"
"""A central critic sees the first, or the second where the environment has no state."""


def view_spaces(own: Mapping[str, Any], state_space: Any, settings: EnvSettings) -> Dict:
    """Each agent's observation space as its model sees it."""
    if not (settings.central_critic or settings.observe_others):
        return Dict(list(own.items()))
    widths = [sum(map(spaces.width, nests.leaves(spaces.as_nest(space)))) for space in own.values()]
    added: dict[str, Any] = {}
    if settings.observe_others:
        if len(own) < 2:
            raise InputError("observe_others needs at least two agents.")
        added[OTHERS] = Box(-np.inf, np.inf, (len(own) - 1, max(widths)))
        added[OTHERS_MASK] = MultiBinary(len(own) - 1)
    if settings.central_critic and state_space is not None:
        added[STATE] = state_space
    elif settings.central_critic:
        added[ALL_OBSERVATIONS] = Box(-np.inf, np.inf, (sum(widths),))

    def view(space: Any) -> Dict:
        has_mask = isinstance(space, Dict) and spaces.MASK_KEY in space.spaces
        mask = [(spaces.MASK_KEY, space[spaces.MASK_KEY])] if has_mask else []
        return Dict([(OWN, space), *added.items(), *mask])

    return Dict([(name, view(space)) for name, space in own.items()])


class Views:
    """Makes the elements of `view_spaces`."""

    def __init__(self, space: Dict, settings: EnvSettings) -> None:
        self._spaces: dict[str, Any] = space.spaces
        self._is_wrapped = settings.central_critic or settings.observe_others
        self.own_spaces = {name: self.own(view) for name, view in self._spaces.items()}
        first: Any = next(iter(self._spaces.values()))
        self._keys = first.spaces if self._is_wrapped else {}
        self.state_space = self._keys.get(STATE)
        self.critic_only = [key for key in (STATE, ALL_OBSERVATIONS) if key in self._keys]

    def own(self, view: Any) -> Any:
        return view[OWN] if self._is_wrapped else view

    def __call__(
        self, own: Mapping[str, Nest], present: Mapping[str, np.ndarray], state: Nest
    ) -> dict[str, Nest]:
        """From batches of one size for all agents. `state` is needed if there is a `state_space`."""
        if not self._is_wrapped:
            return dict(own)
        shared = {STATE: state}
        if OTHERS in self._keys or ALL_OBSERVATIONS in self._keys:
            vectors = [
                _vectors(space, own[name]) * present[name][:, None] for name, space in self.own_spaces.items()
            ]
            shared[ALL_OBSERVATIONS] = np.concatenate(vectors, 1)
        if OTHERS in self._keys:
            width = self._keys[OTHERS].shape[1]
            everyone = np.stack([np.pad(one, [(0, 0), (0, width - one.shape[1])]) for one in vectors], 1)
            there = np.stack([present[name] for name in self._spaces], 1).astype(np.int8)
        views = {}
        for i, (name, space) in enumerate(self._spaces.items()):
            parts = shared | {OWN: own[name]}
            if OTHERS in self._keys:
                parts |= {OTHERS: np.delete(everyone, i, 1), OTHERS_MASK: np.delete(there, i, 1)}
            views[name] = {key: parts[key] if key in parts else own[name][key] for key in space.spaces}
        return views


def _vectors(space: Any, batch: Nest) -> np.ndarray:
    columns: list[np.ndarray] = []

    def add(part: Any, x: np.ndarray) -> None:
        if sizes := spaces.choices(part):
            chosen = (x - part.start).reshape(len(x), -1).T
            columns.extend(one[:, None] == np.arange(size) for one, size in zip(chosen, sizes, strict=True))
        else:
            columns.append(x.reshape(len(x), -1))

    nests.map_leaves(add, spaces.as_nest(space), batch)
    return np.concatenate(columns, 1).astype(np.float32)
