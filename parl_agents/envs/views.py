"""What an agent among several is shown beyond its own observation: the global state, and the others."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.errors import InputError, unknown
from parl_agents.settings.groups import EnvSettings

OWN, OTHERS, OTHERS_MASK = "own", "others", "others_mask"
STATE, ALL_OBSERVATIONS = "global_state", "all_observations"
"""A central critic sees the first, or the second where the environment has no state."""
PRIVATE = "own_critic_only"
"""The parts of an agent's own observation that `critic_only` names. `OWN` has the rest."""


def view_spaces(
    own: Mapping[str, Any], state_space: Any, settings: EnvSettings, critic_only: Collection[str] = ()
) -> Dict:
    """Each agent's observation space as its model sees it."""
    if not (settings.central_critic or settings.observe_others):
        return Dict(list(own.items()))
    parts = {name: _divided(space, critic_only) for name, space in own.items()}
    added: dict[str, Any] = {}
    if settings.observe_others:
        if len(own) < 2:
            raise InputError("observe_others needs at least two agents.")
        added[OTHERS] = Box(-np.inf, np.inf, (len(own) - 1, max(_width(one[OWN]) for one in parts.values())))
        added[OTHERS_MASK] = MultiBinary(len(own) - 1)
    if settings.central_critic and state_space is not None:
        added[STATE] = state_space
    elif settings.central_critic:
        added[ALL_OBSERVATIONS] = Box(-np.inf, np.inf, (sum(map(_width, own.values())),))
    keys = [key for space in own.values() if isinstance(space, Dict) for key in space.spaces] + [*added]
    for key in critic_only:
        if key not in keys:
            raise unknown("key of a Dict observation in critic_only:", key, map(str, keys))

    def view(name: str, space: Any) -> Dict:
        has_mask = isinstance(space, Dict) and spaces.MASK_KEY in space.spaces
        mask = [(spaces.MASK_KEY, space[spaces.MASK_KEY])] if has_mask else []
        return Dict([*parts[name].items(), *added.items(), *mask])

    return Dict([(name, view(name, space)) for name, space in own.items()])


def _divided(space: Any, critic_only: Collection[str]) -> dict[str, Any]:
    pairs = list(space.spaces.items()) if isinstance(space, Dict) else []
    if not (private := [pair for pair in pairs if pair[0] in critic_only]):
        return {OWN: space}
    if len(private) == len(pairs):
        raise InputError("critic_only names the whole observation, which leaves the actor nothing.")
    return {OWN: Dict([pair for pair in pairs if pair[0] not in critic_only]), PRIVATE: Dict(private)}


def _width(space: Any) -> int:
    return sum(map(spaces.width, nests.leaves(spaces.as_nest(space))))


class Views:
    """Makes the elements of `view_spaces`."""

    def __init__(self, space: Dict, settings: EnvSettings) -> None:
        self._spaces: dict[str, Any] = space.spaces
        self.is_wrapped = settings.central_critic or settings.observe_others
        self.own_spaces = {name: self.own(view) for name, view in self._spaces.items()}
        first: Any = next(iter(self._spaces.values()))
        self._keys = first.spaces if self.is_wrapped else {}
        self.state_space = self._keys.get(STATE)

    def critic_only(self, agent: str, named: Collection[str]) -> list[str]:
        """The keys of an agent's view that its actor must not see. `named` is the setting."""
        view = self._spaces[agent].spaces
        chosen = [key for key in named if key in (OTHERS, OTHERS_MASK)]
        return [key for key in (PRIVATE, *chosen, STATE, ALL_OBSERVATIONS) if key in view]

    def own(self, view: Any) -> Any:
        """An agent's whole observation, out of its view; or the same of their spaces."""
        if not self.is_wrapped:
            return view
        if PRIVATE not in view.keys():  # noqa: SIM118 (for a space, `in` asks about an element)
            return view[OWN]
        pairs = [*view[OWN].items(), *view[PRIVATE].items()]
        return Dict(pairs) if isinstance(view, Dict) else dict(pairs)

    def __call__(
        self, own: Mapping[str, Nest], present: Mapping[str, np.ndarray], state: Nest
    ) -> dict[str, Nest]:
        """From batches of one size for all agents. `state` is needed if there is a `state_space`."""
        if not self.is_wrapped:
            return dict(own)
        shared = {STATE: state}

        def vectors(of: Mapping[str, Any]) -> list[np.ndarray]:
            return [_vectors(space, own[name]) * present[name][:, None] for name, space in of.items()]

        if ALL_OBSERVATIONS in self._keys:
            shared[ALL_OBSERVATIONS] = np.concatenate(vectors(self.own_spaces), 1)
        if OTHERS in self._keys:
            public = vectors({name: view[OWN] for name, view in self._spaces.items()})
            width = self._keys[OTHERS].shape[1]
            everyone = np.stack([np.pad(one, [(0, 0), (0, width - one.shape[1])]) for one in public], 1)
            there = np.stack([present[name] for name in self._spaces], 1).astype(np.int8)
        views = {}
        for i, (name, space) in enumerate(self._spaces.items()):
            parts = shared | {OWN: own[name]}
            if PRIVATE in space.spaces:
                parts |= {part: {key: own[name][key] for key in space[part]} for part in (OWN, PRIVATE)}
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
