"""Action masks, from an environment's `info`, its observations or its `action_masks()` method."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.envs.warn_once import WarnOnce
from parl_agents.errors import InputError
from parl_agents.preprocessors.actions import allowed, flat_mask

METHOD = "action_masks"
"""As sb3-contrib's MaskablePPO names it."""
ONLY_LATER = (
    "The environment gives an action_mask in info only later on, so its first reset must give one too, "
    "even if that allows everything."
)
_UNREAD = (
    "{} is not used as an action mask. A mask is read from action_mask, in info or at the top of a Dict "
    "observation as it leaves the wrappers."
)


class Masks:
    """Reads and checks one agent's masks. `name` is that of an agent among several."""

    def __init__(self, action_space: Any, warn: WarnOnce, name: str = "") -> None:
        self._space, self._warn = action_space, warn
        self._title = f"The action mask of {name}" if name else "The action mask"
        sizes = [size for part in nests.leaves(spaces.as_nest(action_space)) for size in spaces.choices(part)]
        self._starts, self._options = np.cumsum([0, *sizes])[:-1], sum(sizes)
        self.given = False
        """Whether there has been a mask."""

    def copy(self, mask: Any, is_final: bool = False) -> np.ndarray | None:
        """As booleans [options]. Nothing is chosen after a final observation, so it needs no mask."""
        if mask is None:
            if self.given and not is_final:
                self._warn(f"{self._title} is missing at some steps. At those, every action is allowed.")
            return None
        self.given = True
        if isinstance(mask, list):
            mask = np.array(mask) if mask and np.isscalar(mask[0]) else tuple(mask)
        elif isinstance(mask, dict) and isinstance(self._space, Mapping) and mask.keys() - self._space.keys():
            self._warn(f"{self._title} has keys that the action space lacks, so its parts are read in order.")
        self._check_signs(mask)
        if isinstance(mask, np.ndarray) and mask.shape == (self._options,):
            return mask.astype(bool)
        return flat_mask(self._space, mask)

    def copy_batch(self, masks: np.ndarray) -> np.ndarray:
        """`copy` of all rows at once."""
        self.given = True
        self._check_signs(masks)
        return flat_mask(self._space, masks, masks.shape[:1])

    def batch(self, copies: Sequence[np.ndarray | None], expected: bool) -> np.ndarray | None:
        """[B, options], if masks are `expected`: a model's inputs keep one form throughout."""
        if expected:
            return np.array([np.ones(self._options, bool) if mask is None else mask for mask in copies])
        if self.given:
            raise InputError(ONLY_LATER)
        return None

    def check(self, obs: Nest, mask: np.ndarray | None, present: np.ndarray | None = None) -> None:
        """Warn if the masks of a batch, in `obs` or beside it, leave some choice with no option."""
        if self._options and isinstance(obs, dict) and spaces.MASK_KEY in obs:
            self._check_signs(obs[spaces.MASK_KEY])
            mask = allowed(self._space, obs, mask)
        if mask is None:
            return
        if not np.logical_or.reduceat(mask if present is None else mask[present], self._starts, 1).all():
            self._warn(
                f"{self._title} is all zeros for a choice within an episode, so a forbidden action is "
                "taken. Always allow one action, such as a no-op, or end the episode."
            )

    def _check_signs(self, mask: Any) -> None:
        if any(np.asarray(part).min(initial=0) < 0 for part in nests.leaves(mask)):
            self._warn(
                f"{self._title} has negative entries, and any nonzero entry allows its action. "
                "Give 1 for allowed and 0 for forbidden, not a term to add to the logits."
            )


def ask(env: gymnasium.Env[Any, Any]) -> Any:
    """The mask from the method of `env`, or of the outermost of its wrappers that has one."""
    found = env.get_wrapper_attr(METHOD)
    return found() if callable(found) else found


def can_ask(env: gymnasium.Env[Any, Any], warn: WarnOnce) -> bool:
    """Whether an environment that was reset has a method whose masks fit its action space."""
    if not env.has_wrapper_attr(METHOD):
        return False
    try:
        Masks(env.action_space, warn).copy(ask(env))
    except Exception as error:
        warn(f"The environment's {METHOD}() cannot be used, so it is ignored: {error!r}")
        return False
    return spaces.options(env.action_space) > 0


def name_unread(env: gymnasium.Env[Any, Any], info: Any, warn: WarnOnce) -> None:
    """Of an environment from which no mask is read: warn if it seems to give one all the same."""
    inner = nests.named_leaves(spaces.as_nest(getattr(env.unwrapped, "observation_space", None)), "obs")
    for path in [*inner, *nests.named_leaves(spaces.as_nest(env.observation_space), "obs")]:
        if {spaces.MASK_KEY, METHOD} & set(path.split("/")):
            warn(_UNREAD.format(path))
    if METHOD in info:
        warn(_UNREAD.format(f"info/{METHOD}"))


def both(one: np.ndarray | None, other: np.ndarray | None) -> np.ndarray | None:
    return other if one is None else one if other is None else one & other
