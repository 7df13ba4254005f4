"""The parts of a Dict observation that an agent gets."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import gymnasium
from gymnasium.spaces import Dict

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.envs.warn_once import WarnOnce
from parl_agents.errors import InputError, unknown


class Selection(Dict):
    """A Dict from which parts were left out on purpose. The environment still gives them."""


def select(each: Sequence[Any], keys: Collection[str] | None, warn: WarnOnce) -> list[Any]:
    """Each agent's space with the parts that `keys` name, or else with all that have a fixed size.

    `a/b` names a part of a nested Dict. An action mask always stays.
    """
    if keys is not None:
        if not (paths := [path for space in each for path in _paths(space)]):
            raise InputError(f"observation_keys is for a Dict observation, not for {each[0]}.")
        if strange := [key for key in keys if key not in paths]:
            raise unknown("key in observation_keys:", strange[0], paths)
    selected = [_kept(space, "", keys, warn) for space in each]
    for space, kept in zip(each, selected, strict=True):
        if kept is not space and not kept.spaces.keys() - {spaces.MASK_KEY}:
            if keys is None:
                spaces.check_supported(space, "observation")
            raise InputError(f"There is nothing to learn from: no part of {space} is in observation_keys.")
    return selected


def _paths(space: Any) -> Iterator[str]:
    for key, part in space.spaces.items() if isinstance(space, Dict) else ():
        yield str(key)
        yield from (f"{key}/{path}" for path in _paths(part))


def _kept(space: Any, prefix: str, keys: Collection[str] | None, warn: WarnOnce) -> Any:
    if not isinstance(space, Dict):
        return space
    kept = {}
    for key, part in space.spaces.items():
        path = f"{prefix}{key}"
        if keys is None and not any(map(spaces.has_fixed_size, _entries(part))):
            warn(
                f"obs/{path} is a {type(part).__name__}, which has no fixed size, so the agent does not see "
                "it. Encode it in a wrapper if the task needs it, or name the others in observation_keys."
            )
        elif keys is None or path == spaces.MASK_KEY or path in keys:
            kept[key] = _kept(part, f"{path}/", None, warn)
        elif any(one.startswith(f"{path}/") for one in keys):
            kept[key] = _kept(part, f"{path}/", keys, warn)
    is_whole = all(kept.get(key) is part for key, part in space.spaces.items())
    return space if is_whole else Selection(list(kept.items()))


def _entries(space: Any) -> list[Any]:
    """What nested Dicts hold. An empty one holds itself."""
    is_branch = isinstance(space, Dict) and space.spaces
    return [entry for part in space.spaces.values() for entry in _entries(part)] if is_branch else [space]


class Selected(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Gives the parts that `space` has."""

    def __init__(self, env: gymnasium.Env[Any, Any], space: Any) -> None:
        super().__init__(env)
        self.observation_space, self._form = space, spaces.as_nest(space)

    def observation(self, observation: Any) -> Any:
        try:
            return nests.map_leaves(lambda _, part: part, self._form, observation)
        except (KeyError, IndexError, TypeError, ValueError):
            return observation  # Whoever reads it names the fault.
