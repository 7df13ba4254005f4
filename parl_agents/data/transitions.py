"""What an off-policy algorithm learns from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.errors import InputError


class TransitionBatch(NamedTuple):
    """N transitions of one or more steps: arrays outside an algorithm, tensors inside it."""

    obs: Nest
    action: Any
    reward: Any
    """The discounted sum over the steps."""
    discount: Any
    """Of the value of `next_obs`: gamma to the number of steps, or 0 if the episode terminated."""
    next_obs: Nest
    """At a time limit, the episode's true last observation."""
    next_mask: Any = None
    """[N, options]: the actions that are allowed there."""
    weight: Any = None
    """Importance-sampling weights, under prioritised replay."""
    mask: Any = None
    """[N, options]: the actions that were allowed at `obs`. Only a dataset gives it."""

    def mean(self, losses: Any) -> Any:
        """Under the importance-sampling weights."""
        if list(losses.shape) != (wanted := list(self.discount.shape)):
            raise InputError(f"mean takes a loss for each transition, {wanted}, not {list(losses.shape)}.")
        return (losses if self.weight is None else self.weight * losses).mean()

    def map(self, function: Callable[[Any], Any]) -> TransitionBatch:
        return TransitionBatch(*nests.map_leaves(function, self))


class SequenceBatch(NamedTuple):
    """B sequences of T observations, and transitions within them."""

    obs: Nest
    first: Any
    state: Nest
    """[B, ...]: the memory before the first observation, as it was in acting."""
    transitions: TransitionBatch
    """Its `obs` and `next_obs` are places among the T × B observations."""
    burns_in: Any
    """[B]: false where too few earlier steps are held. Its burn-in is then padding, which is skipped."""

    def map(self, function: Callable[[Any], Any]) -> SequenceBatch:
        obs, first, state = nests.map_leaves(function, self[:3])
        return SequenceBatch(obs, first, state, self.transitions.map(function), function(self.burns_in))
