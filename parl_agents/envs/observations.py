"""What an agent observes: the keys that it gets, checked copies of them, and its view within a team."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.envs.calls import WarnOnce
from parl_agents.errors import InputError, TrainingError, unknown
from parl_agents.settings.groups import EnvSettings

OWN, OTHERS, OTHERS_MASK = "own", "others", "others_mask"
STATE, ALL_OBSERVATIONS = "global_state", "all_observations"
"""A central critic sees the first, or the second where the environment has no state."""
PRIVATE = "own_critic_only"
"""The parts of an agent's own observation that `critic_only` names. `OWN` has the rest."""
_Path = tuple[Any, ...]


class Observations:
    """Copies, batches and checks the elements of one space. Messages give paths that begin with `name`."""

    def __init__(self, space: Any, name: str) -> None:
        self._selection = space if isinstance(space, Selection) else None
        nest = spaces.as_nest(space)
        self._named = nests.named_leaves(nest, name)
        self._fields = nests.refill(nest, (_Field(path, part) for path, part in self._named.items()))

    def copy(self, obs: Nest, count: int | None = None) -> Nest:
        """Copy an observation in the space's dtypes, as an environment may reuse its arrays.

        With a `count`, `obs` is a batch of that many.
        """
        copy = _Field.copy if count is None else functools.partial(_Field.copy, batch=(count,))
        if self._selection is not None:
            self._selection.check_left_out(obs)
        try:
            if type(self._fields) is _Field:  # The usual case, at each step of each environment.
                return copy(self._fields, obs)
            return nests.map_leaves(copy, self._fields, obs)
        except InputError:
            raise
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise TrainingError(
                f"The environment gave an observation that does not match {self._named}: {error!r}"
            ) from None

    def batch(self, rows: Sequence[Nest]) -> Nest:
        """Stack results of `copy`, and check their values."""
        return nests.map_leaves(_Field.batch, self._fields, *rows)

    def check(self, batch: Nest) -> None:
        """Raise if a batch has a value that is not finite, or is outside a discrete space."""
        nests.map_leaves(_Field.checked, self._fields, batch)


class _Field:
    """One simple space within an observation."""

    def __init__(self, path: str, space: Any) -> None:
        self._path, self._space = path, space
        self._shape, self._dtype, self._is_float = space.shape, space.dtype, space.dtype.kind == "f"
        self._is_discrete = bool(spaces.choices(space))

    def copy(self, value: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        array = np.array(value, self._dtype if self._is_float else None)
        if array.shape != batch + self._shape:
            raise TrainingError(
                f"The environment gave an observation of shape {array.shape} for {self._path}, "
                f"whose space is {self._space}{f', in a batch of {batch[0]}' if batch else ''}."
            )
        return array if array.dtype == self._dtype else self._as_integers(array)

    def batch(self, *rows: np.ndarray) -> np.ndarray:
        return self.checked(np.array(rows))

    def checked(self, batch: np.ndarray) -> np.ndarray:
        if self._is_float:
            self._check_finite(batch)
        elif self._is_discrete and spaces.is_outside(self._space, batch):
            raise InputError(
                f"The environment gave a value in {self._path} that is not in {self._space}. Declare a space "
                "that holds all of its values, or a Box if they are quantities."
            )
        return batch

    def _as_integers(self, given: np.ndarray) -> np.ndarray:
        if given.dtype.kind == "f":
            self._check_finite(given)
        cast = given.astype(self._dtype)
        if (cast != given).any():
            raise InputError(
                f"The space of {self._path} has the dtype {self._dtype}, which cannot hold the values that "
                "the environment gives: fractions would be cut off, and large values would wrap around. "
                "Declare the space as float32, or scale the values to fit it."
            )
        return cast

    def _check_finite(self, array: np.ndarray) -> None:
        if not _is_finite(array):
            raise TrainingError(
                f"The environment gave an observation that is not finite, in {self._path}. Check the "
                "environment for NaN and infinity."
            )


def check_rewards(rewards: np.ndarray) -> None:
    """Raise if a reward is not finite."""
    if not _is_finite(rewards):
        raise TrainingError(
            "The environment gave a reward that is not finite. Check the environment for NaN and infinity."
        )


def _is_finite(array: np.ndarray) -> bool:
    """Tell whether all values are finite as float32, in which a model gets them."""
    return float(np.abs(array).max(initial=0)) < 3.4e38


class Selection(Dict):
    """A Dict space from which keys were left out on purpose. The environment still gives them."""

    texts: Mapping[_Path, set[str]] = {}
    """Maps the path of each text that is left out as constant to the values that it has had."""

    def check_left_out(self, obs: Any) -> None:
        """Raise if a text that is left out has changed. `obs` is one observation or a batch."""
        for path, seen in self.texts.items():
            text = obs
            for key in path:
                text = text.get(key) if isinstance(text, Mapping) else None
            if text is not None:
                seen.update([text] if isinstance(text, str) else text)
            if len(seen) > 1:
                raise InputError(
                    f"obs/{_spelt(path)} is text that changes, and the agent cannot read text. Encode it "
                    "in a wrapper, or name the other keys in observation_keys if the task does not need it."
                )


class Selector:
    """Chooses the keys of Dict observations that the agents get. An action mask always stays.

    Args:
        keys: The setting `observation_keys`, where `a/b` is a key of a nested Dict. With None, all that a
            model can take is kept.
        warn: Gives the warnings about text that is left out.
        trained: As in `EnvironmentSpec`. A stored policy needs nothing that it never saw, so then the rest
            is left out without a check.
    """

    def __init__(self, keys: Collection[str] | None, warn: WarnOnce, trained: str | None) -> None:
        self._keys, self._warn, self._trained = keys, warn, trained
        self._texts: dict[int, dict[_Path, set[str]]] = {}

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
                raise InputError(f"There is nothing to learn from: no key of {space} is in observation_keys.")
            kept.texts = self._texts.get(agent, {})
        return selected

    def check_declared(self, space: Any, obs: Any, path: str) -> None:
        """Raise if an observation has a key that its space lacks, unless the user chose the keys."""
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
            entries = _entries(part, path)
            if keys is None and not any(map(spaces.has_fixed_size, entries.values())):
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
        self._texts.setdefault(agent, {}).setdefault(path, set())
        self._warn(f"{what}, and the agent does not see text. The run stops if that text ever changes.")


def _spelt(path: _Path) -> str:
    return "/".join(map(str, path))


def _paths(space: Any) -> Iterator[str]:
    for key, part in space.spaces.items() if isinstance(space, Dict) else ():
        yield str(key)
        yield from (f"{key}/{path}" for path in _paths(part))


def _entries(space: Any, path: _Path) -> dict[_Path, Any]:
    """Return the spaces in nested Dicts by their paths. An empty Dict holds itself."""
    if not (isinstance(space, Dict) and space.spaces):
        return {path: space}
    return {at: one for key, part in space.spaces.items() for at, one in _entries(part, (*path, key)).items()}


class Selected(gymnasium.ObservationWrapper[Any, Any, Any]):
    """A wrapper whose observations have only the keys that `space` has."""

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


def view_spaces(
    own: Mapping[str, Any], state_space: Any, settings: EnvSettings, critic_only: Collection[str] = ()
) -> Dict:
    """Return each agent's observation space as its model sees it, given its `own` and the global state's."""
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
        raise InputError(
            "critic_only names the whole observation, which leaves the actor nothing. Leave at least one "
            "key out of it."
        )
    return {OWN: Dict([pair for pair in pairs if pair[0] not in critic_only]), PRIVATE: Dict(private)}


def _width(space: Any) -> int:
    return sum(map(spaces.width, nests.leaves(spaces.as_nest(space))))


class Views:
    """Adds the global state and the other agents to each agent's observation.

    `space` is a result of `view_spaces`.
    """

    def __init__(self, space: Dict, settings: EnvSettings) -> None:
        self._spaces: dict[str, Any] = space.spaces
        self.is_wrapped = settings.central_critic or settings.observe_others
        self.own_spaces = {name: self.own(view) for name, view in self._spaces.items()}
        first: Any = next(iter(self._spaces.values()))
        self._keys = first.spaces if self.is_wrapped else {}
        self.state_space = self._keys.get(STATE)

    def critic_only(self, agent: str, named: Collection[str]) -> list[str]:
        """Return the keys of an agent's view that its actor must not see. `named` is the setting."""
        view = self._spaces[agent].spaces
        chosen = [key for key in named if key in (OTHERS, OTHERS_MASK)]
        return [key for key in (PRIVATE, *chosen, STATE, ALL_OBSERVATIONS) if key in view]

    def own(self, view: Any) -> Any:
        """Take an agent's own observation out of its view, or its own space out of the view's space."""
        if not self.is_wrapped:
            return view
        if PRIVATE not in view.keys():  # noqa: SIM118 (for a space, `in` asks about an element)
            return view[OWN]
        pairs = [*view[OWN].items(), *view[PRIVATE].items()]
        return Dict(pairs) if isinstance(view, Dict) else dict(pairs)

    def __call__(
        self, own: Mapping[str, Nest], present: Mapping[str, np.ndarray], state: Nest
    ) -> dict[str, Nest]:
        """Make the views from batches of all agents' observations. `state` goes with a `state_space`."""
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
    """Flatten a batch to float32 vectors, with discrete values one-hot."""
    columns: list[np.ndarray] = []

    def add(part: Any, x: np.ndarray) -> None:
        if sizes := spaces.choices(part):
            chosen = (x - part.start).reshape(len(x), -1).T
            columns.extend(one[:, None] == np.arange(size) for one, size in zip(chosen, sizes, strict=True))
        else:
            columns.append(x.reshape(len(x), -1))

    nests.map_leaves(add, spaces.as_nest(space), batch)
    return np.concatenate(columns, 1).astype(np.float32)
