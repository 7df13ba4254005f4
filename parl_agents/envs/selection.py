"""The keys of a Dict observation that an agent gets."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.spaces import Dict

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.envs.warn_once import WarnOnce
from parl_agents.errors import InputError, unknown

_Path = tuple[Any, ...]


class Selection(Dict):
    """A Dict from which keys were left out on purpose. The environment still gives them."""

    texts: Sequence[_ConstantText] = ()

    def check_left_out(self, obs: Any) -> None:
        for text in self.texts:
            text.check(obs)


class _ConstantText:
    """Text that never changes tells an agent nothing, so nothing is lost without it."""

    def __init__(self, path: _Path) -> None:
        self._path, self._seen = path, set[str]()

    def check(self, obs: Any) -> None:
        """Take one observation, or a batch."""
        for key in self._path:
            if not isinstance(obs, Mapping) or key not in obs:
                return
            obs = obs[key]
        self._seen.update([obs] if isinstance(obs, str) else obs)
        if len(self._seen) > 1:
            raise InputError(
                f"obs/{_spelt(self._path)} is text that changes, and the agent cannot read text. Encode it "
                "in a wrapper, or name the other keys in observation_keys if the task does not need it."
            )


class Selector:
    """Keeps what `keys` name, where `a/b` is a key of a nested Dict, or else all that a model can take.

    An action mask always stays. A policy that is `trained` already, as `Environment` has it, needs
    nothing that it never saw, so then the rest is left out without a check.
    """

    def __init__(self, keys: Collection[str] | None, warn: WarnOnce, trained: str | None) -> None:
        self._keys, self._warn, self._trained = keys, warn, trained
        self._texts: dict[tuple[int, _Path], _ConstantText] = {}

    def __call__(self, each: Sequence[Any]) -> list[Any]:
        """Select from each agent's observation space."""
        if self._keys is not None:
            if not (paths := [path for space in each for path in _paths(space)]):
                raise InputError(f"observation_keys is for a Dict observation, not for {each[0]}.")
            if strange := [key for key in self._keys if key not in paths]:
                raise unknown("key in observation_keys:", strange[0], paths)
        selected = [self._kept(agent, space, (), self._keys) for agent, space in enumerate(each)]
        for agent, (space, kept) in enumerate(zip(each, selected, strict=True)):
            if kept is space:
                continue
            if not kept.spaces.keys() - {spaces.MASK_KEY}:
                if self._keys is None:
                    spaces.check_supported(space, "observation")
                raise InputError(
                    f"There is nothing to learn from: no part of {space} is in observation_keys."
                )
            kept.texts = [text for (owner, _), text in self._texts.items() if owner == agent]
        return selected

    def check_declared(self, space: Any, obs: Any, path: str) -> None:
        """Refuse an observation with a key that its space lacks, unless the user chose the keys."""
        if self._trained == "here":
            return
        if isinstance(space, gymnasium.spaces.Tuple) and isinstance(obs, (tuple, list)):
            for k, pair in enumerate(zip(space, obs, strict=False)):
                self.check_declared(*pair, f"{path}/{k}")
        for key in obs if isinstance(space, Dict) and isinstance(obs, Mapping) else ():
            if key in space.spaces:
                self.check_declared(space[key], obs[key], f"{path}/{key}")
            elif (self._keys is None and not self._trained) or key == spaces.MASK_KEY:
                raise InputError(
                    f"The environment gives {path}/{key}, which its observation space lacks, so the agent "
                    "would not get it. Add it to the space"
                    f"{'' if key == spaces.MASK_KEY else ', or name the keys to use in observation_keys'}."
                )

    def _kept(self, agent: int, space: Any, outer: _Path, keys: Collection[str] | None) -> Any:
        if not isinstance(space, Dict):
            return space
        kept = {}
        for key, part in space.spaces.items():
            name = _spelt(path := (*outer, key))
            if keys is None and not any(
                map(spaces.has_fixed_size, (entries := _entries(part, path)).values())
            ):
                for entry in entries.items():
                    self._leave_out(agent, *entry)
            elif keys is None or name == spaces.MASK_KEY or name in keys:
                kept[key] = self._kept(agent, part, path, None)
            elif any(one.startswith(f"{name}/") for one in keys):
                kept[key] = self._kept(agent, part, path, keys)
        is_whole = all(kept.get(key) is part for key, part in space.spaces.items())
        return space if is_whole else Selection(list(kept.items()))

    def _leave_out(self, agent: int, path: _Path, space: Any) -> None:
        if self._trained:
            return
        what = f"obs/{_spelt(path)} is a {type(space).__name__}"
        if getattr(space.dtype, "kind", None) != "U":
            raise InputError(
                f"{what}, which has no fixed size, so the agent cannot see it. Pad or encode it in a "
                "wrapper, or name the other keys in observation_keys if the task does not need it."
            )
        self._texts.setdefault((agent, path), _ConstantText(path))
        self._warn(f"{what}, and the agent does not see text. The run stops if that text ever changes.")


def _spelt(path: _Path) -> str:
    return "/".join(map(str, path))


def _paths(space: Any) -> Iterator[str]:
    for key, part in space.spaces.items() if isinstance(space, Dict) else ():
        yield str(key)
        yield from (f"{key}/{path}" for path in _paths(part))


def _entries(space: Any, path: _Path) -> dict[_Path, Any]:
    """What nested Dicts hold. An empty one holds itself."""
    if not (isinstance(space, Dict) and space.spaces):
        return {path: space}
    return {at: one for key, part in space.spaces.items() for at, one in _entries(part, (*path, key)).items()}


class Selected(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Gives the keys that `space` has."""

    def __init__(self, env: gymnasium.Env[Any, Any], space: Selection) -> None:
        super().__init__(env)
        self.observation_space = self._selection = space
        self._form = spaces.as_nest(space)

    def observation(self, observation: Any) -> Any:
        self._selection.check_left_out(observation)
        try:
            return nests.map_leaves(lambda _, part: part, self._form, observation)
        except (KeyError, IndexError, TypeError, ValueError):
            return observation  # Whoever reads it names the fault.
