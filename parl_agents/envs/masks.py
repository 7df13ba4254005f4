"""Action masks, from an environment's `info`, its observations or its `action_masks()` method."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.errors import InputError
from parl_agents.preprocessors.actions import allowed, flat_mask

METHOD = "action_masks"
"""As sb3-contrib's MaskablePPO names it."""
KEYS = (spaces.MASK_KEY, METHOD)
"""Either names a mask in `info`."""
MISSING = (
    "An action mask is missing at some steps, so it is not known what is allowed there. The first reset must "
    "give one, and so must every step that does not end an episode, even if it allows everything."
)


class Masks:
    """Reads and checks one agent's masks. `name` is that of an agent among several."""

    def __init__(self, action_space: Any, name: str = "") -> None:
        self._space = action_space
        self._title = f"The action mask of {name}" if name else "The action mask"
        sizes = [size for part in nests.leaves(spaces.as_nest(action_space)) for size in spaces.choices(part)]
        self._starts, self._options = np.cumsum([0, *sizes])[:-1], sum(sizes)
        self._was_missing = False
        self.given = False
        """Whether there has been a mask."""

    def copy(self, mask: Any, is_final: bool = False) -> np.ndarray | None:
        """As booleans [options]. Nothing is chosen after a final observation, so it needs no mask."""
        self.given |= mask is not None
        self._was_missing |= mask is None and not is_final
        if self.given and self._was_missing:
            raise InputError(MISSING)
        if mask is None:
            return None
        if isinstance(mask, list):
            mask = np.array(mask) if mask and np.isscalar(mask[0]) else tuple(mask)
        if isinstance(mask, np.ndarray) and mask.shape == (self._options,):
            return spaces.mask_flags(mask)
        self._check_keys(self._space, mask)
        return flat_mask(self._space, mask)

    def copy_batch(self, masks: np.ndarray) -> np.ndarray:
        """`copy` of all rows at once."""
        self.given = True
        return flat_mask(self._space, masks, masks.shape[:1])

    def batch(self, copies: Sequence[np.ndarray | None], expected: bool) -> np.ndarray | None:
        """[B, options], if masks are `expected`: a model's inputs keep one form throughout."""
        if expected:
            return np.array([np.ones(self._options, bool) if mask is None else mask for mask in copies])
        if self.given:
            raise InputError(MISSING)
        return None

    def check(self, obs: Nest, mask: np.ndarray | None, present: np.ndarray | None = None) -> None:
        """Refuse the masks of a batch, in `obs` or beside it, if they leave a discrete action no value."""
        if self._options and isinstance(obs, dict) and spaces.MASK_KEY in obs:
            self._check_keys(self._space, obs[spaces.MASK_KEY])
            mask = allowed(self._space, obs, mask)
        if mask is None:
            return
        if not np.logical_or.reduceat(mask if present is None else mask[present], self._starts, 1).all():
            raise InputError(
                f"{self._title} is all zeros for a discrete action within an episode, so whatever is chosen "
                "is forbidden. Give 1 for each allowed value and always allow one, such as a no-op, or end "
                "the episode."
            )

    def _check_keys(self, space: Any, mask: Any) -> None:
        if isinstance(mask, Mapping) and isinstance(space, gymnasium.spaces.Dict):
            for key, part in mask.items():
                if key not in space.spaces:
                    raise InputError(
                        f"{self._title} has the key {key!r}, which the action space lacks. Give it the keys "
                        f"of the actions, {list(space.spaces)}, or make it one flat array."
                    )
                self._check_keys(space[key], part)


class EnvMasks:
    """Reads the masks of Gymnasium environments: from `info`, and if it `asks`, from `action_masks()` too."""

    def __init__(self, action_space: Any, asks: bool) -> None:
        self.from_info, self._from_method = Masks(action_space), Masks(action_space) if asks else None

    @property
    def given(self) -> bool:
        return self.from_info.given or self._from_method is not None

    def read(self, env: gymnasium.Env[Any, Any], info: Any, is_final: bool = False) -> np.ndarray | None:
        """What all sources allow after a `reset` or a `step`, as booleans [options]."""
        mask = self.from_info.copy(in_info(info), is_final)
        return both(mask, self._from_method.copy(ask(env), is_final)) if self._from_method else mask


def in_info(info: Any) -> Any:
    """The mask in an `info`, or None."""
    if not isinstance(info, (dict, Mapping)):
        return None
    return info.get(METHOD) if (mask := info.get(spaces.MASK_KEY)) is None else mask


def ask(env: gymnasium.Env[Any, Any]) -> Any:
    """The mask from the method of `env`, or of the outermost of its wrappers that has one."""
    found = env.get_wrapper_attr(METHOD)
    return found() if callable(found) else found


def check_method(read: Callable[[], Any]) -> None:
    """Refuse an `action_masks()` that fails, or whose masks do not fit, when `read` reads one."""
    try:
        read()
    except Exception as error:
        raise InputError(
            f"The environment's {METHOD}() cannot be used: {error!r}. Called without arguments, it must give "
            "1 or 0 for each value of each discrete action. If it is no such mask, rename it."
        ) from error


def check_none_unread(*observation_spaces: Any) -> None:
    """Refuse what looks like a mask in the spaces of an agent for which no mask is read."""
    for space in observation_spaces:
        for path in nests.named_leaves(spaces.as_nest(space), "obs"):
            if set(KEYS) & set(path.split("/")):
                raise InputError(
                    f"{path} is not used as an action mask, so forbidden actions would be taken. Give the "
                    "mask as action_mask, in info or at the top of a Dict observation as it leaves the "
                    "wrappers. A Dict needs no flattening. If it is no mask, rename it."
                )


def both(one: np.ndarray | None, other: np.ndarray | None) -> np.ndarray | None:
    return other if one is None else one if other is None else one & other
